"""For every kind of source and order, the batches are those of the stock loader."""

import functools

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

import dask_torch_data as dtd
from tests.loader.support import ROWS, X, Y, labels_of, plain

pytestmark = pytest.mark.filterwarnings("ignore:This order takes rows from all chunks")


class WithIndex(dtd.DaskDataset):
    def __getitem__(self, index):
        return *super().__getitem__(index), index


class Negated(data.Subset):
    def __getitem__(self, index):
        return tuple(-value for value in super().__getitem__(index))

    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Decorated(dtd.DaskDataset):
    @functools.wraps(dtd.DaskDataset.__getitem__)
    def __getitem__(self, index):
        return tuple(value + 1 for value in super().__getitem__(index))


class Reversing(dtd.DaskDataset):
    def __getitems__(self, indices):
        return super().__getitems__(indices)[::-1]


class Wrapper(data.Dataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.dataset[len(self) - 1 - index]


def arrays(kind=dtd.DaskDataset, **options):
    return kind(da.from_array(X, (70, 3)), da.from_array(Y, 110), **options)


def table():
    return pd.DataFrame(
        {
            "number": Y,
            "text": [f"row {row}" for row in Y],
            "ragged": [np.arange(row % 4) for row in Y],
            "time": Y.astype("M8[s]"),
        }
    )


DATASETS = {
    "arrays": arrays,
    "on demand": lambda: arrays(persist=False),
    "mapping": lambda: dtd.DaskDataset({"x": X, "y": da.from_array(Y, 50)}),
    "table": lambda: dtd.DaskDataset(table()),
    "numeric table": lambda: dtd.DaskDataset(pd.DataFrame({"a": Y, "b": X[:, 0]}), Y),
    "sparse": lambda: dtd.DaskDataset(scipy.sparse.csr_array(X % 4), Y),
    "windows": lambda: dtd.DaskDataset(dtd.windows(da.from_array(X, (70, 3)), 40)),
    "wide": lambda: dtd.DaskDataset(da.from_array(Y[:40, None].repeat(1100, 1), (9, -1))),
    "transform": lambda: arrays(transform=lambda row: {"sum": row[0].sum(), "y": int(row[1])}),
    "batch_transform": lambda: arrays(batch_transform=lambda batch: (batch[0][:, 1:], batch[1])),
    "subset": lambda: arrays().subset(Y[::-3]),
    "Subset": lambda: data.random_split(arrays(), [0.7, 0.3], torch.Generator())[0],
    "joined": lambda: arrays() + data.Subset(arrays(), range(5, 90)),
    "ConcatDataset": lambda: data.ConcatDataset([one := arrays(), one.subset(slice(50)), one]),
    "mixed": lambda: arrays() + data.TensorDataset(torch.tensor(X), torch.tensor(Y)),
    "subclass": lambda: arrays(WithIndex),
    "decorated subclass": lambda: arrays(Decorated),
    "subclass by batches": lambda: arrays(Reversing),
    "wrapper": lambda: Wrapper(arrays().subset(slice(90))),
    "mask": lambda: arrays().subset(Y % 3 == 0),
    "Subset subclass": lambda: Negated(arrays(), range(100, 400)) + arrays(),
    "foreign": lambda: data.TensorDataset(torch.tensor(X), torch.tensor(Y)),
    "empty": lambda: arrays().subset([]),
}
ORDERS = [False, True, "stateless", "block"]


def assert_same(ours, stock):
    assert len(ours) == len(stock)
    assert plain(list(ours)) == plain(list(stock))


def check_against_stock(dataset, drawn):
    shuffle, seed = drawn.draw(st.sampled_from(ORDERS)), drawn.draw(st.integers(0, 9))
    options = {
        "batch_size": drawn.draw(st.sampled_from([1, 7, 32, 1000])),
        "drop_last": drawn.draw(st.booleans()),
        "collate_fn": drawn.draw(st.sampled_from([None, lambda rows: data.default_collate(rows)])),
    }
    threads = drawn.draw(st.sampled_from([None, 0, 1, 3]))
    ours = dtd.DaskDataLoader(dataset, shuffle=shuffle, seed=seed, threads=threads, **options)
    sampler = dtd.DaskDistributedSampler(dataset, shuffle=shuffle, seed=seed)
    with dask.config.set({"torch-data.read-ahead": drawn.draw(st.sampled_from(["4kB", "1MB"]))}):
        for epoch in range(2):
            sampler.set_epoch(epoch)
            assert_same(ours, data.DataLoader(dataset, sampler=sampler, **options))


@pytest.mark.parametrize(
    "kind",
    [kind if kind == "arrays" else pytest.param(kind, marks=pytest.mark.slow) for kind in DATASETS],
)
@settings(max_examples=6)
@given(drawn=st.data())
def test_with_no_cluster(kind, drawn):
    check_against_stock(DATASETS[kind](), drawn)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["arrays", "on demand", "windows", "wide", "joined"])
@settings(max_examples=3)
@given(drawn=st.data())
def test_on_a_cluster(client, kind, drawn):
    check_against_stock(DATASETS[kind](), drawn)


@pytest.mark.parametrize("kind", [kind for kind in DATASETS if kind not in ("windows", "mapping")])
def test_in_loader_workers(kind):
    dataset = DATASETS[kind]()
    ours = dtd.DaskDataLoader(dataset, 50, True, num_workers=2, multiprocessing_context="fork")
    assert_same(ours, data.DataLoader(dataset, 50, sampler=dtd.DaskDistributedSampler(dataset)))


SAMPLERS = {
    "random": lambda: {"sampler": data.RandomSampler(range(ROWS)), "batch_size": 16},
    "torch's": lambda: {"sampler": data.DistributedSampler(range(ROWS), 3, 1), "batch_size": 16},
    "ranks": lambda: {"sampler": dtd.DaskDistributedSampler(range(ROWS), 7, 6), "batch_size": 16},
    "negative tensors": lambda: {
        "sampler": torch.arange(-99, 0),
        "batch_size": 10,
        "drop_last": True,
    },
    "generator": lambda: {"sampler": iter(range(0, ROWS, 7)), "batch_size": 5},
    "batches": lambda: {"batch_sampler": [list(range(n, 2 * n)) for n in range(1, 40)]},
    "BatchSampler": lambda: {"batch_sampler": data.BatchSampler(range(ROWS), 64, True)},
    "masks as batches": lambda: {"batch_sampler": [Y < 3, (Y % 99 == 0).tolist()]},
    "masks as indices": lambda: {"sampler": [Y < 3, (Y > 590).tolist()], "batch_size": None},
    "no batching": lambda: {"sampler": range(9, 40), "batch_size": None},
    "batches as indices": lambda: {"sampler": [[3, 1], slice(9), Y[:5]], "batch_size": None},
}


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("kind", SAMPLERS)
def test_any_sampler(kind, num_workers):
    epochs = []
    for loader in (dtd.DaskDataLoader, data.DataLoader):
        torch.manual_seed(0)
        epochs.append(plain([*iter(loader(arrays(), num_workers=num_workers, **SAMPLERS[kind]()))]))
    assert epochs[0] == epochs[1] != plain([])


def test_another_sampler_is_read_ahead(client):
    with arrays() as dataset:
        loader = dtd.DaskDataLoader(dataset, 2, sampler=data.RandomSampler(dataset))
        assert sorted(labels_of(loader)) == Y.tolist()
        assert dataset.stats().requests < len(loader) / 4
        assert dataset.stats().slow_batches == 0


def test_a_subset_whose_list_was_changed_gives_its_new_rows():
    subset = data.Subset(arrays(), [1, 2, 3])
    loader = dtd.DaskDataLoader(subset, 2)
    assert labels_of(loader) == [1, 2, 3]
    subset.indices[0] = 9
    assert labels_of(loader) == [9, 2, 3]


def test_a_subset_whose_length_was_changed_gives_all_of_its_rows():
    subset = data.Subset(arrays(), [1, 2, 3])
    loader = dtd.DaskDataLoader(subset, 2)
    for subset.indices in ([4, 5, 6, 7, 8], [9]):
        assert (labels_of(loader), len(loader)) == (subset.indices, (len(subset) + 1) // 2)


@pytest.mark.parametrize("loader", [dtd.DaskDataLoader, data.DataLoader])
@pytest.mark.parametrize("mask", [Y < 3, (Y < 3).tolist()])
def test_a_mask_as_a_subsets_indices_is_not_read_as_zeros_and_ones(loader, mask):
    with pytest.raises(IndexError, match="mask"):
        list(loader(data.Subset(arrays(), mask), 4))


class OwnKeys(dtd.DaskDataset):
    def __getitem__(self, key):
        if key == -1:
            return (np.int64(-99),)
        row, factor = key if isinstance(key, tuple) else (key, 1)
        return (super().__getitem__(row % len(self))[0] * factor,)


@pytest.mark.parametrize("loader", [dtd.DaskDataLoader, data.DataLoader])
def test_a_subclass_gets_the_samplers_keys_as_they_are(loader):
    batches = loader(OwnKeys(Y[:6]), batch_sampler=[[4, -1], [(1, 10), (2, 100)], [5, 7]])
    assert [batch.tolist() for (batch,) in batches] == [[4, -99], [10, 200], [5, 1]]


def test_a_wrapper_that_forwards_names_is_not_gone_round():
    class Forwarding(Wrapper):
        def __getattr__(self, name):
            return getattr(self.dataset, name)

    joined = data.ConcatDataset([Forwarding(arrays().subset(slice(3))), arrays().subset(slice(3))])
    assert labels_of(dtd.DaskDataLoader(joined, 4)) == [2, 1, 0, 0, 1, 2]


def test_a_subsets_series_is_looked_up_by_label_as_torch_does():
    subset = data.Subset(arrays(), pd.Series([5, 6, 7], index=[2, 1, 0]))
    assert labels_of(dtd.DaskDataLoader(subset, 2)) == [7, 6, 5]


def test_the_sampler_of_a_longer_dataset_reads_no_row_outside_this_one():
    whole = arrays()
    sampler = dtd.DaskDistributedSampler(whole, shuffle=False)
    batches = iter(dtd.DaskDataLoader(whole.subset(slice(8)), 4, sampler=sampler))
    assert labels_of([next(batches), next(batches)]) == list(range(8))
    with pytest.raises(IndexError, match="out of range"):
        next(batches)


def test_a_decorated_override_is_honoured():
    assert next(iter(dtd.DaskDataLoader(Decorated(Y[:3]), 3)))[0].tolist() == [1, 2, 3]


def test_batches_may_be_changed_and_kept():
    dataset = arrays()
    sampler = dtd.DaskDistributedSampler(dataset, weights=Y < 3)
    kept = [x.neg_() for x, _ in dtd.DaskDataLoader(dataset, 8, sampler=sampler)]
    np.testing.assert_array_equal(torch.cat(kept), -X[sampler.generate_indices()])
