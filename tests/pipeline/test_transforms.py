from collections import namedtuple

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_array_equal
from torch.utils.data import DataLoader, default_collate

import dask_torch_data as dtd
from tests.support.pairs import X, Y

Pair = namedtuple("Pair", "x y")

BATCH_TRANSFORMS = {
    "none": None,
    "array": lambda batch: batch[0][:, ::-1].copy(),
    "list": lambda batch: [batch[1], batch[0].astype("float16")],
    "named": lambda batch: Pair(*batch),
    "nested": lambda batch: {"in": (torch.from_numpy(batch[0]), batch[1] > 2), "y": batch[1]},
    "lists": lambda batch: {"text": list(map(str, batch[1])), "number": batch[1].tolist()},
}


def plain(value):
    """Return a structure that compares by types and values."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value), list(map(plain, value))
    return value


def as_builtins(row):
    if isinstance(row, dict):
        return {key: as_builtins(value) for key, value in row.items()}
    if isinstance(row, tuple) and not isinstance(row, Pair):
        return tuple(map(as_builtins, row))
    return row


@pytest.mark.parametrize("transform", [None, lambda row: {"row": row, "weight": 0.5}])
@pytest.mark.parametrize("kind", BATCH_TRANSFORMS)
def test_a_loaders_batch_is_what_default_collate_gives(kind, transform):
    dataset = dtd.DaskDataset(X, Y, batch_transform=BATCH_TRANSFORMS[kind], transform=transform)
    expected = plain(default_collate([as_builtins(dataset[row]) for row in range(5)]))
    assert plain(next(iter(DataLoader(dataset, batch_size=5)))) == expected
    assert plain(default_collate(dataset.__getitems__(range(5)))) == expected


def test_the_batch_transform_runs_first_and_once_per_batch():
    sizes = []

    def double(batch):
        sizes.append(len(batch[0]))
        return (batch[0] * 2,)

    dataset = dtd.DaskDataset(Y[:10], batch_transform=double, transform=lambda row: row[0] + 1)
    batches = [batch.tolist() for batch in DataLoader(dataset, batch_size=6)]
    assert batches == [[1, 3, 5, 7, 9, 11], [13, 15, 17, 19]]
    assert dataset[4] == 9
    assert sizes == [6, 4, 1]


def test_a_transform_runs_on_every_read_of_a_prefetched_row():
    def add_one_in_place(row):
        row[0][:] += 1
        return row

    dataset = dtd.DaskDataset(X, transform=add_one_in_place)
    dataset.prefetch([0])
    for _ in range(2):
        assert_array_equal(dataset[0][0], X[0] + 1)


def test_many_indices_stack_the_transformed_rows():
    dataset = dtd.DaskDataset(
        X, Y, transform=lambda row: {"x": torch.tensor(row[0]), "y": int(row[1]), "s": str(row[1])}
    )
    batch = dataset[[3, 1]]
    assert torch.equal(batch["x"], torch.tensor(X[[3, 1]]))
    assert (batch["y"].tolist(), batch["s"].tolist()) == ([3, 1], ["3", "1"])


def test_a_subset_inherits_transforms_unless_given():
    dataset = dtd.DaskDataset(
        Y, transform=lambda row: -row[0], batch_transform=lambda b: (b[0] + 1,)
    )
    assert dataset.subset([7])[0] == -8
    assert dataset.subset([7], transform=None)[0] == (8,)
    assert dataset.subset([7], batch_transform=lambda batch: (batch[0] * 2,))[0] == -14
    assert dataset[7] == -8


def test_a_subset_keeps_its_rows_when_the_index_array_changes():
    rows = np.array([1, 2])
    subset = dtd.DaskDataset(Y).subset(rows)
    rows[:] = 0
    assert subset[:][0].tolist() == [1, 2]


@pytest.mark.parametrize(
    "transform", [lambda b: (b[0][1:], b[1]), lambda b: b[1].sum(), lambda b: None, lambda b: ()]
)
def test_a_batch_transform_must_keep_the_length(transform):
    with pytest.raises(ValueError, match="keep a batch's length, but it turned 4 rows into"):
        dtd.DaskDataset(X, Y, batch_transform=transform)[:4]


@pytest.mark.parametrize(
    "transform",
    [
        lambda batch: (batch[0], batch[0]),
        lambda batch: (batch[0][:, :3], batch[0]),
        lambda batch: (batch[0], torch.from_numpy(batch[0])),
        lambda batch: (doubled := batch[0] + 0, doubled),
        lambda batch: (tensor := torch.tensor(batch[0]), tensor.view(tensor.shape)),
    ],
)
def test_fields_of_a_batch_share_no_memory(transform):
    dataset = dtd.DaskDataset(X[:4], batch_transform=transform)
    for noisy, target in (next(iter(DataLoader(dataset, 4))), dataset[:]):
        noisy += 1
        assert_array_equal(target, X[:4])


def test_a_transform_may_fill_the_same_buffer_for_every_batch():
    buffer = np.empty(4, np.int64)
    dataset = dtd.DaskDataset(
        Y[:8], batch_transform=lambda batch: np.negative(batch[0], out=buffer)
    )
    assert torch.cat(list(DataLoader(dataset, 4))).tolist() == (-Y[:8]).tolist()


def test_rows_of_a_batch_share_no_memory():
    dataset = dtd.DaskDataset(Y[:4], batch_transform=lambda _: torch.zeros(1).expand(4))
    batch = next(iter(DataLoader(dataset, 4)))
    batch[0] = 1
    assert batch.tolist() == [1, 0, 0, 0]


def test_ragged_rows_stay_ragged_through_a_transform_even_when_they_are_alike():
    tokens = pd.Series([np.arange(2), np.arange(2), np.arange(3)])
    dataset = dtd.DaskDataset(tokens, transform=lambda row: row)
    (batch,) = dataset[[0, 1]]
    assert (batch.dtype, batch.shape) == (object, (2,))
