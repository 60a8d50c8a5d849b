"""Run by torchrun on two ranks. Each writes what every case told it to the given folder."""

import json
import os
import sys
import warnings
from pathlib import Path

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import torch
import torch.distributed as dist
from torch.utils.data import random_split

import dask_torch_data as dtd

RANK = int(os.environ["RANK"])
FOLDER = Path(sys.argv[1])


def start(dataset, epoch=0, **options):
    sampler = dtd.DaskDistributedSampler(dataset, **options)
    sampler.set_epoch(epoch)
    next(iter(sampler))


def numbers():
    return dtd.DaskDataset(np.arange(100))


def frame():
    return dd.from_pandas(pd.DataFrame({"v": range(100)}), npartitions=2)


def overwritten():
    dtd.publish("t", np.arange(100) + RANK, overwrite=True)
    start(dtd.DaskDataset("t"))


def one_rank_looks_first():
    if RANK == 0:
        start(numbers(), shuffle=False)
    start(numbers())


CASES = {
    "seed": lambda: start(numbers(), seed=RANK),
    "mode": lambda: start(numbers(), shuffle=[True, "stateless"][RANK]),
    "overwritten": overwritten,
    "sample": lambda: start(dtd.DaskDataset(frame().sample(frac=0.5))),
    "in memory": lambda: start(dtd.DaskDataset(np.arange(100) + RANK)),
    "on demand": lambda: start(dtd.DaskDataset(da.random.random(100), persist=False)),
    "split": lambda: start(random_split(numbers(), [50, 50], torch.manual_seed(RANK))[0]),
    "epoch": lambda: start(numbers(), epoch=RANK),
    "groups": lambda: start(numbers(), num_replicas=4, rank=RANK, seed=RANK),
    "equal values": lambda: start(dtd.DaskDataset(da.from_array(np.arange(100), name=False))),
    "seeded sample": lambda: start(dtd.DaskDataset(frame().sample(frac=0.5, random_state=0))),
    "own data": lambda: start(dtd.DaskDataset(np.arange(100) + RANK), num_replicas=1),
    "own draws": lambda: start(numbers(), weights=np.ones(100), seed=RANK),
    "in order": lambda: start(numbers(), shuffle=False, seed=RANK),
    "one rank looks first": one_rank_looks_first,
}


def outcome(case):
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            case()
        except ValueError as error:
            return f"error: {error}"
    return "".join(f"warning: {one.message}" for one in caught if "Ranks" in str(one.message))


def main():
    told = {"no process group": outcome(CASES["seed"])}
    dist.init_process_group("gloo")
    if RANK == 1:  # so rank 0 finishes every case while rank 1 has not begun
        dist.barrier()
    told |= {name: outcome(case) for name, case in CASES.items()}
    if RANK == 0:
        dist.barrier()
    (FOLDER / f"{RANK}.json").write_text(json.dumps(told))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
