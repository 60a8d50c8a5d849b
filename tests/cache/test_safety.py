"""No reader sees a zero or a stale row, whatever happens to those that fill the cache."""

import errno
import multiprocessing
import os
import pickle
import signal

import dask
import dask.array as da
import numpy as np
import psutil
import pytest
import zarr

import dask_torch_data as dtd
from dask_torch_data._stores import host_file, slab
from tests.cache.conftest import cache_files, fetched_by, filled, wait_for_filling
from tests.support import wait_until
from tests.support.oracle import array_of, assert_same, cut, objects
from tests.support.processes import in_a_fork

ROWS = 600
NUMBERS = np.arange(1, 1 + ROWS * 8).reshape(ROWS, 8)
LISTS = objects(*(np.full(1 + row % 5, row + 1) for row in range(ROWS)))
fork = multiprocessing.get_context("fork")


@pytest.fixture
def names(client):
    dtd.publish({"x": da.from_array(NUMBERS, (100, 8)), "lists": array_of(*cut(LISTS, [100] * 6))})
    return "x", "lists"


def check(dataset):
    assert_same(dataset[:], (NUMBERS, LISTS))


def stop_while_filling(pickled, writes, stopped):
    """Fill the cache, and freeze for good in the middle of one of the writes."""
    write = host_file.HostFile.write

    def write_or_freeze(file, offset, content):
        nonlocal writes
        if (writes := writes - 1) < 0:
            write(file, offset, content[: len(content) // 16 * 8])
            stopped.set()
            os.kill(os.getpid(), signal.SIGSTOP)
        write(file, offset, content)

    host_file.HostFile.write = write_or_freeze
    filled(pickle.loads(pickled))


@pytest.mark.parametrize("writes", [0, 7, 12, 25, 33])
def test_a_process_that_freezes_and_is_killed_while_it_fills(names, writes):
    stopped, dataset = fork.Event(), dtd.DaskDataset(*names, cache=True)
    child = fork.Process(target=stop_while_filling, args=(pickle.dumps(dataset), writes, stopped))
    child.start()
    try:
        assert stopped.wait(60)
        assert cache_files(child.pid).keys() >= cache_files().keys()
        check(dataset)
    finally:
        child.kill()
        child.join()
    wait_for_filling()
    assert fetched_by(filled(dataset), lambda: check(dataset))[1] == 0
    dataset.close()


def test_a_frozen_process_holds_up_an_on_demand_read_only_once(client):
    dataset = dtd.DaskDataset(da.from_array(NUMBERS, (100, 8)) + 0, persist=False, cache=True)
    stopped = fork.Event()
    child = fork.Process(target=stop_while_filling, args=(pickle.dumps(dataset), 0, stopped))
    child.start()
    try:
        assert stopped.wait(60)
        with dask.config.set({"torch-data.timeout": 2}):
            assert_same(dataset[:50], (NUMBERS[:50],))
        with dask.config.set({"torch-data.timeout": "1h"}):
            assert_same(dataset[50:], (NUMBERS[50:],))
    finally:
        child.kill()
        child.join()


@pytest.mark.parametrize("writes", [0, 9, 33])
def test_a_disk_that_fills_up(names, tmp_path, monkeypatch, caplog, writes):
    def pwritev(descriptor, views, offset, real=os.pwritev):
        nonlocal writes
        if (writes := writes - 1) < -1:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(descriptor, views if writes >= 0 else [views[0][:1]], offset)

    with dtd.DaskDataset(*names, cache=tmp_path) as dataset:
        with monkeypatch.context() as patch:
            patch.setattr(os, "pwritev", pwritev)
            check(filled(dataset))
            wait_for_filling()
        assert "No space left" in caplog.text
        assert fetched_by(filled(dataset), lambda: check(dataset))[1] == 0


def test_lists_beyond_their_room_are_fetched(names, monkeypatch):
    monkeypatch.setattr(slab, "_SPARE_FACTOR", 0)
    monkeypatch.setattr(slab, "_SPARE_BYTES", 5000)
    with filled(dtd.DaskDataset(*names, cache=True)) as dataset:
        assert fetched_by(dataset, lambda: check(dataset))[1]


def test_an_overwritten_name_has_a_cache_of_its_own(client):
    dtd.publish("x", da.from_array(NUMBERS, (100, 8), name="same"))
    old = filled(dtd.DaskDataset("x", cache=True))
    dtd.publish("x", da.from_array(-NUMBERS, (100, 8), name="same"), overwrite=True)
    assert_same(filled(dtd.DaskDataset("x", cache=True))[:], (-NUMBERS,))
    assert_same(old[:], (NUMBERS,))


def test_rewritten_files_have_a_cache_of_their_own(anywhere, tmp_path):
    def opened():
        return dtd.DaskDataset(da.from_zarr(tmp_path, name="same"), persist=False, cache=True)

    store = zarr.create_array(tmp_path, data=NUMBERS, chunks=(100, 8))
    old = filled(opened())
    same = opened()
    assert fetched_by(same, lambda: same[:])[1] == 0
    store[:] = -NUMBERS
    assert_same(opened()[:], (-NUMBERS,))
    assert_same(old[:], (NUMBERS,))


def test_what_a_function_reads_is_not_shared_with_a_later_dataset(monkeypatch):
    def from_outside(block):
        return block + int(os.environ["SOME_DATABASE"])

    for number in range(2):
        monkeypatch.setenv("SOME_DATABASE", str(number))
        data = da.zeros(9, int).map_blocks(from_outside, name="same")
        kept = filled(dtd.DaskDataset(data, persist=False, cache=True))
        assert kept[3] == (number,)


def test_a_fork_while_it_fills(names, monkeypatch):
    began, forked, parent = fork.Event(), fork.Event(), os.getpid()

    def mark(self, chunk, real=slab.Slab.mark):
        if os.getpid() == parent:
            began.set()
            assert forked.wait(60)
        real(self, chunk)

    def in_the_child():
        check(dataset)
        forked.set()
        wait_until(lambda: not fetched_by(dataset, lambda: check(dataset))[1])

    monkeypatch.setattr(slab.Slab, "mark", mark)
    with dtd.DaskDataset(*names, cache=True) as dataset:
        check(dataset)
        assert began.wait(60)
        in_a_fork(in_the_child)
        assert fetched_by(dataset, lambda: check(dataset))[1] == 0


def job(address, together, found):
    together.wait(60)
    dataset = dtd.DaskDataset("x", "lists", client=address, cache=True)
    wait_until(lambda: not fetched_by(dataset, lambda: check(dataset))[1])
    found.put(sorted(cache_files()))
    together.wait(60)
    os.kill(os.getpid(), signal.SIGKILL)


def test_jobs_at_once_share_one_copy_and_leave_nothing(client, names):
    context = multiprocessing.get_context("forkserver")
    together, found = context.Barrier(3), context.SimpleQueue()
    arguments = client.scheduler.address, together, found
    jobs = [context.Process(target=job, args=arguments) for _ in range(3)]
    for one in jobs:
        one.start()
    for one in jobs:
        one.join(120)
    assert [one.exitcode for one in jobs] == [-signal.SIGKILL] * 3
    files = [found.get() for _ in jobs]
    assert files == [files[0]] * 3 and len(files[0]) == 2
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        assert not cache_files(process.pid).keys() & set(files[0])


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_users_neither_read_nor_trust_each_others_files():
    ours, made, done = host_file.HostFile.new("ours", None), fork.Event(), fork.Event()

    def as_another_user():
        os.setuid(65534)
        assert not host_file.find(["ours"], os.getppid())
        with pytest.raises(PermissionError):
            os.open(f"/proc/{os.getppid()}/fd/{ours._descriptor}", os.O_RDONLY)
        theirs = host_file.HostFile.new("theirs", None)
        made.set()
        assert done.wait(60) and theirs

    child = fork.Process(target=as_another_user)
    child.start()
    assert made.wait(60)
    assert host_file.find(["ours", "theirs"]).keys() == {"ours"}
    done.set()
    child.join()
    assert child.exitcode == 0


def test_a_full_cache_needs_no_worker(shell):
    dtd.publish("x", da.from_array(NUMBERS, (100, 8)), client=shell.client)
    with filled(dtd.DaskDataset("x", client=shell.client, cache=True)) as dataset:
        workers = [psutil.Process(pid) for pid in shell.client.run(os.getpid).values()]
        for worker in workers:
            worker.suspend()
        try:
            assert_same(dataset[:], (NUMBERS,))
        finally:
            for worker in workers:
                worker.resume()


def test_on_demand_sources_are_kept_only_with_their_own_partners(tmp_path):
    stored = da.from_zarr(zarr.create_array(tmp_path, data=NUMBERS, chunks=(100, 8)))
    mixed = stored.map_blocks(lambda block: np.random.default_rng().permutation(block))
    first = filled(dtd.DaskDataset(mixed[:, 0], mixed[:, 1], persist=False, cache=True))
    x, y = dtd.DaskDataset(mixed[:, 0], mixed[:, 2], persist=False, cache=True)[:]
    assert first and (x + 2 == y).all()


def test_the_partner_of_map_rows_on_demand_is_not_kept(client):
    numbers = da.from_array(NUMBERS, (100, 8)) + 0
    with pytest.warns(UserWarning, match="leaves out source 0 and source 1"):
        sources = dtd.map_rows(numbers[:, 0], abs), numbers[:, 3]
        mapped = dtd.DaskDataset(*sources, persist=False, cache=True)
    assert not filled(mapped).stats().bytes_from_cache


def test_files_do_not_vouch_for_a_source_that_has_none(tmp_path, monkeypatch):
    stored = da.from_zarr(zarr.create_array(tmp_path, data=NUMBERS, chunks=(100, 8)))
    labels = da.zeros(ROWS, int).map_blocks(
        lambda block: block + int(os.environ["LABEL"]), dtype=int
    )
    for number in range(2):
        monkeypatch.setenv("LABEL", str(number))
        kept = filled(dtd.DaskDataset(stored, labels, persist=False, cache=True))
        assert kept[3][1] == number


def test_objects_of_another_cluster_are_not_taken_for_these(client, shell):
    kept = []
    for number, own in enumerate([client, shell.client]):
        sets = da.from_array(objects(*[{number}] * 4), 2, name="same")
        kept.append(filled(dtd.DaskDataset(sets, client=own, cache=True)))
        assert kept[-1][1] == ({number},)


def test_a_child_does_not_keep_its_parents_turn():
    done = fork.Event()
    with host_file.turn():
        (turn,) = host_file._turns
        child = fork.Process(target=lambda: done.set() if turn.fileno() < 0 else None)
        child.start()
    child.join()
    assert done.is_set()
