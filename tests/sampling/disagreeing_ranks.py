"""Run by torchrun on two ranks. Each writes what every case told it to the given folder."""

import datetime
import json
import os
import sys
import warnings
from itertools import islice
from pathlib import Path

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, random_split

import dask_torch_data as dtd
from dask_torch_data._order import ranks
from tests.support import wait_until

RANK = int(os.environ["RANK"])
FOLDER = Path(sys.argv[1])


def run(dataset, epoch=0, start=0, **options):
    loader = dtd.DaskDataLoader(dataset, 10, **{"shuffle": True, **options})
    loader.set_epoch(epoch)
    loader.load_state_dict(loader.sampler.state_dict(consumed=start))
    return list(loader)


def numbers(count=100):
    return dtd.DaskDataset(np.arange(count))


def frame():
    return dd.from_pandas(pd.DataFrame({"v": range(100)}), npartitions=2)


def overwritten():
    for turn in range(2):
        if turn == RANK:
            dtd.publish("t", np.arange(100) + RANK, overwrite=True)
            dataset = dtd.DaskDataset("t")
        dist.barrier()
    run(dataset)


def stock_loader():
    sampler = dtd.DaskDistributedSampler(dataset := numbers(), seed=10 + RANK)
    list(DataLoader(dataset, 10, sampler=sampler))


def one_rank_looks():
    loader = dtd.DaskDataLoader(numbers(), 10, shuffle=True, seed=5)
    wrapped = dtd.PrefetchSampler(dtd.DaskDistributedSampler(numbers(), seed=6), numbers())
    for _ in range(3):
        if RANK == 0:
            next(iter(loader))
            list(islice(dtd.DaskDataLoader(numbers(), 10), 3))
            next(iter(wrapped))
        dist.barrier()
        list(loader)
        run(numbers(), shuffle=False)


def one_rank_breaks_off():
    for _ in range(3):
        list(islice(dtd.DaskDataLoader(numbers(60), 10), [None, 3][RANK]))


def one_rank_takes_a_longer_look(seed, first=None):
    """Only the rank that is second to end an epoch can tell."""
    loader = dtd.DaskDataLoader(numbers(), 10, shuffle=True, seed=seed)
    if first is not None:
        loader.set_epoch(first)
    if RANK == 0:
        list(islice(loader, 3))
    dist.barrier()
    if RANK == 1:
        list(loader)
    dist.barrier()
    if RANK == 0:
        list(loader)


def numbered_epochs_after_a_look_or_a_break():
    loader = dtd.DaskDataLoader(numbers(), 10, shuffle=True, seed=42)
    if RANK == 0:
        list(islice(loader, 3))
    for epoch in range(3):
        loader.set_epoch(epoch)
        list(islice(loader, 2 if (RANK, epoch) == (1, 1) else None))


def all_ranks_break_off():
    loader = dtd.DaskDataLoader(numbers(), 10, shuffle=True, seed=43)
    for steps in (3, None, 2, None):
        list(islice(loader, steps))


def a_slow_rank():
    """Rank 1 begins only once rank 0, at the end of the epoch, has warned of it."""
    if RANK == 0:
        show = warnings.showwarning
        warnings.showwarning = lambda *text: (show(*text), (FOLDER / "warned").touch())
    else:
        wait_until((FOLDER / "warned").exists)
    run(numbers(), seed=77)


def a_long_epoch():
    """A rank is warned in mid-epoch, where no step waits."""
    batches = iter(dtd.DaskDataLoader(numbers(10**6), 100, shuffle="stateless", seed=RANK))
    next(batches)
    dist.barrier()
    ranks._WARNING_SECONDS, usual = 0, ranks._WARNING_SECONDS
    list(islice(batches, 500))
    ranks._WARNING_SECONDS = usual


def alone():
    if RANK == 0:
        run(numbers(33), shuffle=False)


CASES = {
    "seed": lambda: run(numbers(), seed=20 + RANK),
    "mode": lambda: run(numbers(101), shuffle=[True, "stateless"][RANK]),
    "overwritten": overwritten,
    "sample": lambda: run(dtd.DaskDataset(frame().sample(frac=0.5))),
    "in memory": lambda: run(dtd.DaskDataset(np.arange(102) + RANK)),
    "on demand": lambda: run(dtd.DaskDataset(da.random.random(100), persist=False), shuffle=False),
    "other chunks": lambda: run(dtd.DaskDataset(da.arange(105, chunks=10 + RANK))),
    "split": lambda: run(random_split(numbers(), [50, 50], torch.manual_seed(RANK))[0]),
    "epoch": lambda: run(numbers(103), epoch=RANK),
    "start": lambda: run(numbers(104), start=5 * RANK),
    "stock loader": stock_loader,
    "slow": a_slow_rank,
    "long epoch": a_long_epoch,
    "equal values": lambda: run(dtd.DaskDataset(da.from_array(np.arange(100), name=False))),
    "seeded sample": lambda: run(dtd.DaskDataset(frame().sample(frac=0.5, random_state=0))),
    "own data": lambda: run(dtd.DaskDataset(np.arange(100) + RANK), num_replicas=1),
    "own draws": lambda: run(numbers(), weights=np.ones(100), seed=RANK),
    "in order": lambda: run(numbers(), shuffle=False, seed=RANK, epoch=RANK),
    "one rank looks": one_rank_looks,
    "one rank breaks off": one_rank_breaks_off,
    "all ranks break off": all_ranks_break_off,
    "numbered epochs": numbered_epochs_after_a_look_or_a_break,
    "longer look": lambda: one_rank_takes_a_longer_look(seed=40),
    "longer look after set_epoch": lambda: one_rank_takes_a_longer_look(seed=41, first=0),
}


def outcome(case):
    shown = []
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda message, *_: shown.append(str(message))
        try:
            case()
        except ValueError as error:
            return f"error: {error}"
    return "".join(f"warning: {one}" for one in shown if one.startswith("Every rank"))


def main():
    told = {"no process group": outcome(lambda: run(numbers(), seed=30 + RANK))}
    dist.init_process_group("gloo")
    for name, case in CASES.items():
        dist.barrier()
        told[name] = outcome(case)
    dist.barrier()
    dist.group.WORLD.set_timeout(datetime.timedelta(seconds=2))
    told["time-out"] = outcome(alone)
    (FOLDER / f"{RANK} timed out").touch()
    wait_until((FOLDER / "0 timed out").exists)
    dist.destroy_process_group()
    told["left"] = outcome(alone)
    (FOLDER / f"{RANK}.json").write_text(json.dumps(told))


if __name__ == "__main__":
    main()
