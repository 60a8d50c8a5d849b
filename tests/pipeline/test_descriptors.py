"""A batch from a loader worker takes no descriptor for each of its rows or tensors."""

import collections
import functools
import itertools

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import torch
from torch.multiprocessing import reductions
from torch.utils.data import ConcatDataset, DataLoader, Subset

import dask_torch_data as dtd
from dask_torch_data._read import handover
from tests.support.processes import descriptors, in_a_fork, limit_descriptors

ROWS = COLUMNS = 100
RAGGED = pd.Series([np.arange(row % 5 + 1) for row in range(ROWS)])
MIXED = pd.Series([one.astype("if"[row % 2]) for row, one in enumerate(RAGGED)])
TABLE = pd.DataFrame(np.arange(ROWS * COLUMNS).reshape(ROWS, COLUMNS)).rename(columns=str)
Pair = collections.namedtuple("Pair", "first second")

DATASETS = {
    "ragged": lambda: dtd.DaskDataset(RAGGED),
    "ragged of two dtypes": lambda: dtd.DaskDataset(MIXED),
    "ragged in a dict": lambda: dtd.DaskDataset({"tokens": RAGGED}),
    "ragged in a table": lambda: dtd.DaskDataset(pd.DataFrame({"tokens": RAGGED, "id": 1})),
    "a wide table": lambda: dtd.DaskDataset(TABLE),
    "many sources": lambda: dtd.DaskDataset(*TABLE.to_numpy().T),
    "a named tuple": lambda: dtd.DaskDataset(RAGGED, TABLE, batch_transform=lambda b: Pair(*b)),
    "a transform": lambda: dtd.DaskDataset(TABLE, transform=lambda row: [*row[0].values()]),
}
WRAPPERS = {
    "alone": lambda dataset: dataset,
    "Subset": lambda dataset: Subset(dataset, range(ROWS)),
    "added": lambda dataset: dataset.subset(slice(50)) + dataset.subset(slice(50, None)),
    "ConcatDataset": lambda dataset: ConcatDataset([dataset, dataset]),
}


def as_lists(value):
    if isinstance(value, dict):
        return {key: as_lists(one) for key, one in value.items()}
    return value.tolist() if torch.is_tensor(value) else list(map(as_lists, value))


# Torch's ConcatDataset reads row by row, so torch alone collates rows of the user's own types.
LEFT_TO_TORCH = [("a named tuple", "ConcatDataset"), ("a transform", "ConcatDataset")]


@pytest.mark.parametrize(
    ("kind", "wrapper"),
    [pair for pair in itertools.product(DATASETS, WRAPPERS) if pair not in LEFT_TO_TORCH],
)
def test_in_any_container(kind, wrapper):
    dataset, options = WRAPPERS[wrapper](DATASETS[kind]()), {"batch_sampler": [[*range(ROWS)]]}
    before = descriptors()
    (batch,) = DataLoader(dataset, num_workers=1, timeout=60, **options)
    assert descriptors() - before < 20
    assert as_lists(batch) == as_lists(*DataLoader(dataset, **options))


@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_more_batches_may_be_kept_than_there_are_descriptors(anywhere, strategy):
    def keep_all():
        limit_descriptors(descriptors() + 100)
        torch.multiprocessing.set_sharing_strategy(strategy)
        sampler = dtd.PrefetchSampler(range(600), dataset)
        kept = list(DataLoader(dataset, 2, sampler=sampler, num_workers=1, timeout=60))
        assert torch.cat([batch[:, -1] for (batch,) in kept]).tolist() == list(range(600))

    with dtd.DaskDataset(np.arange(600)[:, None] + da.zeros(1024, dtype=int)) as dataset:
        in_a_fork(keep_all)


@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_torchs_strategy_is_used_where_the_parent_cannot_open_its_workers_files(strategy):
    def read():
        torch.multiprocessing.set_sharing_strategy(strategy)
        handover._parent_can_open_files = lambda pid: False
        for name in ("rebuild_storage_fd", "rebuild_storage_filename"):
            note_calls(name)
        dataset = dtd.DaskDataset(TABLE)
        batches = list(DataLoader(dataset, 50, num_workers=1, timeout=60))
        assert as_lists(batches) == as_lists(list(DataLoader(dataset, 50)))
        way = {"file_descriptor": "fd", "file_system": "filename"}[strategy]
        assert calls == [f"rebuild_storage_{way}"] * 2

    def note_calls(name):
        rebuild = getattr(reductions, name)
        noting = functools.wraps(rebuild)(lambda *args: calls.append(name) or rebuild(*args))
        setattr(reductions, name, noting)

    calls = []
    in_a_fork(read)
