"""When the cache is used, how much it takes, and who shares it."""

import os

import dask
import dask.array as da
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import dask_torch_data as dtd
from dask_torch_data._stores import host_file
from tests.cache.conftest import cache_files, fetched_by, filled, wait_for_filling
from tests.support import wait_until

ROWS, WIDTH, CHUNK = 4000, 128, 200
NBYTES = ROWS * WIDTH * 8


def numbers(offset=0):
    return da.arange(offset, offset + ROWS * WIDTH, chunks=CHUNK * WIDTH).reshape(ROWS, WIDTH)


def read(loader, offset=0):
    rows = torch.cat([batch for (batch,) in loader])
    assert torch.equal(rows, rows[:, :1] + torch.arange(WIDTH))
    return sorted(((rows[:, 0] - offset) // WIDTH).tolist())


def used():
    return sum(status.st_blocks * 512 for status in cache_files().values())


pytestmark = pytest.mark.filterwarnings("ignore:Epoch 0 ran", "ignore:This order takes rows")


def stock(dataset, **options):
    return DataLoader(dataset, 100, sampler=dtd.DaskDistributedSampler(dataset), **options)


def ours(dataset, **options):
    return dtd.DaskDataLoader(dataset, 100, shuffle=True, **options)


WORKERS = {
    "no workers": {},
    "forked": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
    "forkserver": {
        "num_workers": 1,
        "persistent_workers": True,
        "multiprocessing_context": "forkserver",
    },
}


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("make", [stock, ours])
def test_by_default_later_epochs_fetch_nothing(client, make, workers):
    with dtd.DaskDataset(numbers()) as dataset:
        loader = make(dataset, **WORKERS[workers])
        assert read(loader) == list(range(ROWS))
        assert not cache_files() and not dataset.stats(workers=True).bytes_from_cache
        wait_until(lambda: read(loader) == list(range(ROWS)) and used() > NBYTES)
        wait_until(lambda: not fetched_by(dataset, lambda: read(loader))[1])
        assert fetched_by(dataset, lambda: read(loader)) == (list(range(ROWS)), 0, NBYTES)
        assert "from the cache" in str(dataset.stats(workers=True))
        assert used() < 1.05 * NBYTES
    loader = None  # which ends its workers
    wait_until(lambda: not cache_files())


def test_an_endless_sampler_gets_the_cache_too(client):
    def endless():
        while True:
            yield from torch.randperm(ROWS).tolist()

    with dtd.DaskDataset(numbers()) as dataset:
        batches = iter(
            dtd.DaskDataLoader(dataset, 100, sampler=dtd.PrefetchSampler(endless(), dataset))
        )
        wait_until(
            lambda: all(next(batches) for _ in range(50)) and dataset.stats().bytes_from_cache
        )


def test_a_host_that_reads_a_small_share_does_not_fill(client, monkeypatch):
    with dtd.DaskDataset(numbers()) as dataset:
        loader = ours(dataset, num_replicas=40, rank=0)
        for _ in range(4):
            read(loader)
        assert not cache_files()
        monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
        read(loader)
        assert cache_files()


def test_a_subset_needs_room_only_for_its_own_chunks(client):
    with (
        dask.config.set({"torch-data.cache-limit": NBYTES // 3}),
        dtd.DaskDataset(numbers()) as whole,
    ):
        for _ in range(3):
            read(ours(whole))
        assert not cache_files()
        last = whole.subset(slice(-ROWS // 4, None))
        for _ in range(2):
            read(ours(last))
            wait_for_filling()
        assert fetched_by(last, lambda: read(ours(last)))[1:] == (0, NBYTES // 4)


@pytest.mark.parametrize("persist", [True, False])
@pytest.mark.parametrize("limit", [0, 1, NBYTES // 2])
def test_a_limit_is_for_all_datasets_and_costs_only_speed(client, limit, persist):
    with dask.config.set({"torch-data.cache-limit": limit}):
        datasets = [dtd.DaskDataset(numbers(n), cache=True, persist=persist) for n in range(2)]
        for offset, dataset in enumerate(datasets):
            for _ in range(2):
                assert read(ours(dataset), offset) == list(range(ROWS))
                wait_for_filling()
        assert 0.8 * limit - 1 <= used() <= limit + 4 * os.sysconf("SC_PAGE_SIZE")
        assert bool(datasets[0].stats().bytes_from_cache) == (limit > 1)


def test_the_default_limit_is_a_quarter_of_what_the_cgroups_leave(client, monkeypatch, tmp_path):
    names = host_file._CGROUPS[""][1:]
    monkeypatch.setattr(host_file, "_CGROUPS", dict.fromkeys(["", "memory"], (tmp_path, *names)))
    (tmp_path / "memory.max").write_text(f"{100 * NBYTES}\n")
    (tmp_path / "memory.stat").write_text(f"anon 1\ninactive_file {2 * NBYTES}\n")
    for free, is_cached in [(3, False), (5, True)]:
        (tmp_path / "memory.current").write_text(f"{(102 - free) * NBYTES}\n")
        assert host_file.free_memory() == free * NBYTES
        with dtd.DaskDataset(numbers()) as dataset:
            for _ in range(2):
                read(ours(dataset))
            assert bool(cache_files()) == is_cached


def test_a_dask_worker_counts_its_own_limit(client):
    limits = client.run(lambda dask_worker: dask_worker.memory_manager.memory_limit)
    assert 0 < client.submit(host_file.free_memory, pure=False).result() < max(limits.values())


def test_datasets_of_one_name_share_a_copy(client):
    dtd.publish({"x": numbers(), "y": numbers(1)})
    first = filled(dtd.DaskDataset("x", cache=True))
    second = dtd.DaskDataset("y", "x", cache=True)
    assert fetched_by(second, lambda: second[:])[2] == NBYTES
    wait_for_filling()
    assert len(cache_files()) == 2
    first.close()
    assert fetched_by(second, lambda: second[:])[1] == 0


def test_a_directory_keeps_it_on_that_disk_under_no_name(client, tmp_path):
    with filled(dtd.DaskDataset(numbers(), cache=tmp_path / "new")) as dataset:
        assert fetched_by(dataset, lambda: read(ours(dataset))) == (list(range(ROWS)), 0, NBYTES)
        (status,) = cache_files().values()
        assert status.st_dev == tmp_path.stat().st_dev and status.st_mode & 0o777 == 0o600
        assert list((tmp_path / "new").iterdir()) == []


def test_many_sources_leave_most_descriptors_to_the_user(client, monkeypatch):
    monkeypatch.setattr("resource.getrlimit", lambda _: (32, 32))
    with pytest.warns(UserWarning, match="ulimit -n"):
        datasets = [filled(dtd.DaskDataset(da.arange(n, n + 9), cache=True)) for n in range(6)]
    assert len(cache_files()) == 4
    assert [one[0][0] for one in datasets] == list(range(6))


@pytest.mark.parametrize("cache", [None, 1, "", "s3://bucket/cache"])
def test_a_wrong_setting_is_refused(cache):
    with pytest.raises(TypeError, match="cache must be 'auto', True, False or a directory"):
        dtd.DaskDataset(np.arange(3), cache=cache)


def test_a_wrong_limit_is_refused(client):
    with (
        dask.config.set({"torch-data.cache-limit": "lots"}),
        pytest.raises(ValueError, match=r"cache-limit must be a positive.*'8GiB'"),
    ):
        dtd.DaskDataset(numbers(), cache=True)
