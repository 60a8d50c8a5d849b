"""One rank of a job that trains two epochs, and saves in the second or resumes there."""

import json
import sys
from pathlib import Path

import torch.distributed as dist

import dask_torch_data as dtd


def train(folder):
    def with_noise(row, rng):
        return *row, rng.integers(2**62)

    dataset = dtd.DaskDataset("rows", transform=with_noise)
    loader = dtd.DaskDataLoader(dataset, 4, shuffle=True, num_workers=dist.get_rank() % 2)
    checkpoint = folder / "checkpoint.json"
    if resumes := checkpoint.exists():
        loader.load_state_dict(json.loads(checkpoint.read_text()))
    dist.barrier()
    epochs = []
    for epoch in range(loader.sampler.epoch, 2):
        epochs.append([])
        for step, (rows, noise) in enumerate(loader, start=1):
            shares = [None] * dist.get_world_size()
            dist.all_gather_object(shares, list(zip(rows.tolist(), noise.tolist(), strict=True)))
            epochs[-1] += [list(row) for turn in zip(*shares, strict=True) for row in turn]
            if (epoch, step, dist.get_rank()) == (1, 3, 0) and not resumes:
                checkpoint.write_text(json.dumps(loader.state_dict()))
    return epochs


if __name__ == "__main__":
    dist.init_process_group("gloo")
    result = train(Path(sys.argv[1]))
    if dist.get_rank() == 0:
        print(json.dumps(result))
    dist.destroy_process_group()
