"""Run by torchrun. Each rank writes what it saw to the folder that it is given."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import dask_torch_data as dtd


def make_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 3))


def evaluate(ddp_model, dataset):
    """The pattern in docs/guides/evaluate.md."""
    sampler = dtd.DaskDistributedSampler(dataset, shuffle=False, pad=False)
    model = ddp_model.module.eval()
    totals, steps = torch.zeros(2, dtype=torch.int64), 0
    with torch.no_grad():
        for batch, labels, _ in DataLoader(dataset, batch_size=10, sampler=sampler):
            totals[0] += (model(batch).argmax(1) == labels).sum()
            totals[1] += len(labels)
            steps += 1
    dist.all_reduce(totals)
    return {"totals": totals.tolist(), "steps": steps}


def main():
    with dtd.DaskDataset("data", "labels", "ids") as dataset:
        early = dtd.DaskDistributedSampler(dataset, weights="weights", epoch_size=50)
        dist.init_process_group("gloo")
        ddp_model = DistributedDataParallel(make_model())
        seen = {
            "all": evaluate(ddp_model, dataset),
            "one row": evaluate(ddp_model, dataset.subset([0])),
            "weighted": next(iter(DataLoader(dataset, 50, sampler=early)))[2].tolist(),
        }
    Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(seen))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
