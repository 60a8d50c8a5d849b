"""The function's generator depends only on the seed, the epoch and the position in the order."""

from itertools import islice

import dask.array as da
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import dask_torch_data as dtd
from tests.map_rows.functions import calls, held, noise, noisy

ROWS = 120
NUMBERS = da.arange(ROWS, chunks=25)


class Subclass(dtd.DaskDataset):
    def __getitem__(self, index):
        return super().__getitem__(index)


class Wrapper:
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.dataset[index]


def opened(source=NUMBERS, kind=dtd.DaskDataset):
    return kind(dtd.map_rows(source, noisy))


def loader_of(dataset, size=10, ranks=1, rank=0, **options):
    sampler = dtd.DaskDistributedSampler(dataset, ranks, rank)
    return dtd.DaskDataLoader(dataset, size, sampler=sampler, **options)


@pytest.fixture(scope="module")
def expected():
    values = noise(loader_of(opened(np.arange(ROWS)), threads=0))
    assert len(set(values.values())) == ROWS
    return values


@pytest.mark.parametrize("kind", ["plain", "joined", "subclass"])
def test_a_rows_generator_is_the_same_however_it_is_read(anywhere, expected, kind):
    dataset = opened(kind=Subclass if kind == "subclass" else dtd.DaskDataset)
    if kind == "joined":
        dataset = dataset.subset(slice(50)) + dataset.subset(slice(50, None))
    assert noise(loader_of(dataset, 7, threads=3)) == expected
    assert noise(loader_of(dataset, collate_fn=lambda rows: default_collate(rows))) == expected
    ranks = [noise(loader_of(dataset, 16, 3, rank)) for rank in range(3)]
    assert ranks[0] | ranks[1] | ranks[2] == expected
    if kind == "plain":
        assert noise(loader_of(dataset, num_workers=2)) == expected


def test_it_is_the_same_beside_another_kind_of_dataset(expected):
    others = [((np.int64(row), expected[row]),) for row in range(50, ROWS)]
    dataset = opened().subset(slice(50)) + others
    assert noise(loader_of(dataset)) == expected
    assert dataset.stats().slow_batches


def test_it_is_the_same_when_a_read_is_split(monkeypatch, expected):
    monkeypatch.setattr("dask_torch_data._sources.row_reader._LARGEST_FETCH", 100)
    assert noise(loader_of(opened())) == expected


def test_inside_a_wrapper_it_does_not_depend_on_the_batches():
    dataset = Wrapper(opened())
    assert noise(loader_of(dataset, 7)) == noise(loader_of(dataset, 20, threads=0))


@pytest.mark.parametrize("kind", [dtd.DaskDataset, Subclass])
def test_a_row_that_comes_again_gets_another(kind):
    def values(size):
        loader = dtd.DaskDataLoader(opened(kind=kind), size, sampler=[3] * 24)
        return torch.cat([batch[0][1] for batch in loader]).tolist()

    assert values(1) == values(8) and len(set(values(8))) == 24


def test_a_resumed_run_repeats_it_and_the_next_epoch_does_not(anywhere):
    dataset = opened()
    first, resumed = dtd.DaskDataLoader(dataset, 10), dtd.DaskDataLoader(dataset, 7)
    batches = iter(first)
    list(islice(batches, 3))
    resumed.load_state_dict(first.state_dict())
    rest = noise(batches)
    assert noise(resumed) == rest and len(rest) == ROWS - 30
    for other in (resumed, dtd.DaskDataLoader(dataset, 10, seed=1)):
        assert not set(noise(other).values()) & set(rest.values())


def test_loaders_in_one_order_do_not_take_each_others_rows():
    dataset = opened()

    def loaders():
        return [dtd.DaskDataLoader(dataset, 10, seed=seed) for seed in (0, 1)]

    in_step = zip(*zip(*loaders(), strict=True), strict=True)
    assert list(map(noise, in_step)) == list(map(noise, loaders()))


def test_each_row_is_made_once_and_ahead(anywhere, tmp_path):
    dataset = dtd.DaskDataset(dtd.map_rows(NUMBERS, held(tmp_path, at=None)))
    loader = loader_of(dataset, 4, ranks=2, rank=1)
    assert len(noise(loader)) == len(noise(loader)) == ROWS // 2
    assert len(calls(tmp_path)) == ROWS and dataset.stats().slow_batches == 0


def test_each_function_of_a_dataset_gets_its_own():
    view = dtd.map_rows(NUMBERS, lambda row, rng: rng.random())
    dataset = dtd.DaskDataset(view, view, transform=lambda row, rng: (*row, rng.random()))
    (batch,) = dtd.DaskDataLoader(dataset, ROWS)
    assert len(torch.cat(batch).unique()) == 3 * ROWS


def test_elsewhere_it_follows_torchs_generator(anywhere):
    dataset = opened()
    sampler, runs = dtd.DaskDistributedSampler(dataset, shuffle=False), []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        runs.append((noise(DataLoader(dataset, 5, sampler=sampler)), dataset[7], dataset[7]))
    assert runs[0] == runs[1] and all(map(lambda a, b: a != b, runs[1], runs[2]))
    assert len(set(runs[0][0].values())) == ROWS and runs[0][1] != runs[0][2]
    assert dataset.stats().slow_batches == 0


def test_prefetch_keeps_no_random_rows():
    dataset = opened()
    with pytest.warns(UserWarning, match="prefetch does nothing"):
        dataset.prefetch([1])
    assert dataset[1] != dataset[1]


def test_the_generators_are_frozen():
    """A run that is resumed with a later release repeats its augmentation."""
    assert noise(dtd.DaskDataLoader(opened(np.arange(2)), 2, seed=7)) == {
        0: 0.2950971166483839,
        1: 0.9153890048150068,
    }
