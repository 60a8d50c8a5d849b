"""A job that writes twice: from a padded sampler's loader workers, and then under a name."""

import os
import sys

import torch

import dask_torch_data as dtd


def predict():
    with dtd.DaskDataset("numbers", with_index=True) as dataset:
        sampler = dtd.DaskDistributedSampler(dataset)
        loader = torch.utils.data.DataLoader(dataset, 4, sampler=sampler, num_workers=1)
        with dtd.Writer(like=dataset) as doubled:
            for batch, index in loader:
                doubled.write(index, 2 * batch)
        with dtd.Writer("ranks", like=dataset) as ranks:
            for _, index in dtd.DaskDataLoader(dataset, 4, sampler=sampler):
                ranks.write(index, torch.full_like(index, int(os.environ["RANK"])))
    return doubled.result.compute().tolist()


if __name__ == "__main__":
    torch.save(predict(), os.path.join(sys.argv[1], os.environ["RANK"]))
