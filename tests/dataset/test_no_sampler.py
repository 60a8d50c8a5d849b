"""A stock loader with no sampler of ours is read ahead if it goes in order, and told if not."""

import itertools
import warnings

import pytest
from torch.utils.data import DataLoader, DistributedSampler, Subset

import dask_torch_data as dtd
from dask_torch_data._read import follower
from tests.support import wait_until
from tests.support.pairs import X, Y, rows_of

pytestmark = pytest.mark.filterwarnings("error:This loader reads")

ROW_BYTES = X[0].nbytes + 8


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("kind", ["whole", "Subset", "joined", "a rank of torch's sampler"])
def test_reads_in_order_are_read_ahead(dataset, kind, num_workers):
    read, sampler, rows = dataset, None, Y
    if kind == "Subset":
        read, rows = Subset(dataset, range(500, 4000)), Y[500:]
    elif kind == "joined":
        read = Subset(dataset, range(1500)) + Subset(dataset, range(1500, 4000))
        read = dataset.subset([]) + read
    elif kind != "whole":
        sampler, rows = DistributedSampler(dataset, 2, 1, shuffle=False), Y[1::2]
    loader = DataLoader(read, 4, sampler=sampler, num_workers=num_workers)
    for _ in range(2):
        assert rows_of(loader) == rows.tolist()
    stats = dataset.stats(workers=True)
    assert stats.rows == 2 * len(rows)
    assert stats.requests < len(loader) / 2
    assert stats.bytes_fetched < 1.1 * stats.rows * ROW_BYTES


def test_rows_are_freed_when_such_reads_stop(dataset, monkeypatch):
    monkeypatch.setattr(follower, "_ABANDONED_SECONDS", 0)
    assert rows_of(itertools.islice(DataLoader(dataset, 10), 20)) == list(range(200))
    wait_until(lambda: not dataset._reader.followers)


def test_random_pairs_that_look_like_ranges_start_one_follower_at_most(dataset):
    with pytest.warns(UserWarning, match="random order"):
        for _ in itertools.islice(DataLoader(dataset, 2, shuffle=True), 300):
            assert len(dataset._reader.followers) <= 1 and len(dataset._reader.reading_ahead) <= 1


def test_random_reads_are_warned_of_once_and_the_remedies_work(dataset):
    with pytest.warns(UserWarning, match="random order.*DaskDataLoader") as caught:
        for _ in range(2):
            assert sorted(rows_of(DataLoader(dataset, 200, shuffle=True))) == Y.tolist()
    assert len(caught) == 1
    assert dataset.stats().slow_batches == 40
    copy = dataset.subset(slice(None))
    assert sorted(rows_of(dtd.DaskDataLoader(copy, 200, shuffle=True))) == Y.tolist()
    assert copy.stats().slow_batches == 0


def test_one_loader_worker_warns_in_all_epochs(dataset, tmp_path):
    def log_warnings(worker):
        warnings.simplefilter("always")
        warnings.showwarning = lambda *_: (tmp_path / f"{epoch}-{worker}").touch()

    loader = DataLoader(dataset, 200, shuffle=True, num_workers=2, worker_init_fn=log_warnings)
    for epoch in range(2):
        assert len(rows_of(loader)) == len(Y), epoch
    assert [path.name for path in tmp_path.iterdir()] == ["0-0"]
