"""Samplers that are their own iterators: generators, and Lightning's when it predicts."""

import itertools

import pytest
from torch.utils.data import DataLoader

import dask_torch_data as dtd
from tests.loader.support import ROWS, X, Y, labels_of


class Pairs:
    first = 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.first >= ROWS:
            raise StopIteration
        self.first += 2
        return [self.first - 2, self.first - 1]


class RestartingPairs(Pairs):
    def __iter__(self):
        self.first = 0
        return self


@pytest.mark.parametrize("kind", [Pairs, RestartingPairs])
def test_it_gives_the_stock_loaders_batches_also_after_a_break(kind):
    def epochs(loader):
        return [labels_of(itertools.islice(loader, count)) for count in (3, None, None)]

    dataset = dtd.DaskDataset(X, Y)
    expected = epochs(DataLoader(list(zip(X, Y, strict=True)), batch_sampler=kind()))
    assert epochs(dtd.DaskDataLoader(dataset, batch_sampler=kind())) == expected
    prefetching = dtd.PrefetchSampler(kind(), dataset)
    assert epochs(DataLoader(dataset, batch_sampler=prefetching)) == expected


@pytest.mark.parametrize("num_workers", [0, 1])
def test_an_endless_generator_goes_on_after_each_break_and_resumes(num_workers):
    def make():
        endless = itertools.cycle(range(ROWS))
        dataset = dtd.DaskDataset(X, Y)
        return dtd.DaskDataLoader(dataset, 7, sampler=endless, num_workers=num_workers)

    loader, resumed, seen = make(), make(), []
    for count in (3, 2, 200, 2):
        seen += labels_of(itertools.islice(loader, count))
    resumed.load_state_dict(loader.state_dict())
    seen += labels_of(itertools.islice(resumed, 5))
    assert seen == [number % ROWS for number in range(7 * 212)]
