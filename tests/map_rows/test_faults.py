"""Slow functions, lost workers, and sharing a worker with others."""

import os
import threading
import time
import uuid
import weakref
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client

import dask_torch_data as dtd
from dask_torch_data._shipped.server.mapping import RowThreads
from tests.map_rows.functions import calls, held, noise, noisy
from tests.support import local_cluster, wait_until
from tests.support.bare import bare_cluster  # noqa: F401
from tests.support.bare import client as bare_client  # noqa: F401
from tests.support.rows import gives_up
from tests.support.shell import frozen, shell_cluster

pytestmark = pytest.mark.slow

ROWS = 200
NUMBERS = da.arange(ROWS, chunks=20)


@pytest.fixture(scope="module")
def _shell(tmp_path_factory):
    with shell_cluster(tmp_path_factory.mktemp("cluster")) as shell:
        yield shell


@pytest.fixture
def shell(_shell):
    _shell.keep_workers(2)
    return _shell


@pytest.fixture(params=["direct", "through the scheduler"])
def reader(request, shell):
    with Client(shell.address, direct_to_workers=request.param == "direct") as client:
        yield client


@pytest.fixture
def background(tmp_path):
    with ThreadPoolExecutor(4) as threads:
        yield threads
        (tmp_path / "go").touch()


def opened(function, client=None, source=NUMBERS):
    return dtd.DaskDataset(dtd.map_rows(source, function), client=client)


def epoch(dataset):
    return noise(dtd.DaskDataLoader(dataset, 10, shuffle=True))


def worker_with(shell, pid):
    return next(worker for worker in shell.workers() if shell.process(worker).pid == pid)


def test_a_worker_that_dies_in_the_function_costs_a_retry_and_changes_no_value(
    shell, reader, background, tmp_path
):
    with opened(held(tmp_path, at=77), reader) as dataset:
        reading = background.submit(epoch, dataset)
        (pid, *_) = wait_until(lambda: calls(tmp_path, 77))
        shell.kill(worker_with(shell, pid))
        (tmp_path / "go").touch()
        assert reading.result(90) == epoch(opened(noisy, source=np.arange(ROWS)))
        assert dataset.stats().retries and set(calls(tmp_path, 77)) - {pid}


def test_a_slow_function_is_progress(reader):
    dataset = opened(lambda row: time.sleep(5) or row, reader)
    with dask.config.set({"torch-data.timeout": 3}):
        assert dataset[3] == (3,)
    assert dataset.stats().retries == 0


def test_a_slow_function_is_progress_between_two_losses(shell, background, tmp_path):
    shell.keep_workers(3)
    with opened(held(tmp_path, at=7), shell.client) as dataset:
        with dask.config.set({"torch-data.timeout": 3}):
            reading = background.submit(dataset.__getitem__, 7)
            (first,) = wait_until(lambda: calls(tmp_path, 7))
        shell.kill(worker_with(shell, first))
        (second,) = wait_until(lambda: set(calls(tmp_path, 7)) - {first})
        time.sleep(3)  # the time-out passes while the function runs
        shell.kill(worker_with(shell, second))
        (tmp_path / "go").touch()
        assert reading.result(60)[0][0] == 7


def test_a_worker_that_freezes_in_the_function_is_given_up_on(shell, reader, background, tmp_path):
    dataset = opened(held(tmp_path, at=7), reader)
    with dask.config.set({"torch-data.timeout": 3}):
        reading = background.submit(dataset.__getitem__, 7)
        (pid,) = wait_until(lambda: calls(tmp_path, 7))
    with frozen(shell.process(worker_with(shell, pid))), gives_up("may be frozen"):
        reading.result(30)


def test_a_function_that_crashes_its_worker_does_not_take_the_whole_cluster(shell):
    shell.keep_workers(3)
    dataset = opened(lambda row: os._exit(1) if row == 7 else row, shell.client)
    allowed = dask.config.set({"distributed.scheduler.allowed-failures": 1})
    with allowed, pytest.raises(dtd.DataUnavailableError, match="too many workers died"):
        list(dtd.DaskDataLoader(dataset, 10))
    assert dataset[8] == (8,)
    wait_until(lambda: len(shell.workers()) == 1)


def test_tasks_heartbeats_and_plain_reads_go_on_meanwhile(shell, reader, background, tmp_path):
    busy = held(tmp_path, at=7, pause=lambda: [None for _ in range(1_000_000)])  # with the GIL
    dataset, plain = opened(busy, reader), dtd.DaskDataset(NUMBERS, client=reader)
    readings = [background.submit(dataset.__getitem__, 7) for _ in range(3)]
    (pid,) = wait_until(lambda: calls(tmp_path, 7))
    worker = worker_with(shell, pid)

    def last_seen():
        return reader.scheduler_info(n_workers=-1)["workers"][worker]["last_seen"]

    before = last_seen()
    assert reader.submit(os.getpid, workers=[worker], pure=False).result(30) == pid
    assert plain[7] == (7,)
    wait_until(lambda: last_seen() > before)
    assert len(calls(tmp_path)) == 1  # the worker has one thread, which the three reads share
    (tmp_path / "go").touch()
    assert [one.result(30)[0][0] for one in readings] == [7] * 3


def test_it_uses_all_of_a_workers_threads_and_no_more(tmp_path, background):
    with local_cluster(1, threads_per_worker=3, processes=False) as cluster, Client(cluster):
        dataset = opened(held(tmp_path, at=7))
        readings = [background.submit(dataset.__getitem__, [7] * 4) for _ in range(2)]
        wait_until(lambda: dataset.stats().requests == 2 and len(calls(tmp_path)) >= 3)
        assert dtd.DaskDataset(NUMBERS)[7] == (7,) and len(calls(tmp_path)) == 3
        (tmp_path / "go").touch()
        assert [one.result(30)[0][0].tolist() for one in readings] == [[7] * 4] * 2


def test_rows_that_nobody_wants_any_more_are_not_made(shell, tmp_path):
    def function(row):
        (tmp_path / str(row)).touch()
        time.sleep(0.1)
        return row

    source = NUMBERS.rechunk(-1)
    with opened(function, shell.client, source) as other:
        with opened(function, shell.client, source) as dataset:
            dataset.prefetch(slice(1, None))
            wait_until((tmp_path / "1").exists)

        def has_stopped():  # readers take turns, so two reads would let a row of the first pass
            before = set(tmp_path.iterdir())
            assert other[[0, 0]][0].tolist() == [0, 0]
            return set(tmp_path.iterdir()) == before

        wait_until(has_stopped)
    assert len(list(tmp_path.iterdir())) < ROWS


def calls_in_order(background, requests):
    """Queue requests of ``(reader, name, calls, seconds for each)`` for a thread that is busy."""
    made, go = [], threading.Event()
    threads = RowThreads(1, clock=lambda: sum(seconds for _, seconds in made))

    def request(reader, name, count, seconds):
        queued = threading.Event()
        call = lambda _: go.wait(30) and made.append((name, seconds))  # noqa: E731
        done = background.submit(threads.run, reader, call, count, queued.set)
        assert queued.wait(30)
        return done

    pending = [request(*one) for one in requests]
    go.set()
    assert [len(one.result(30)) for one in pending] == [one[2] for one in requests]
    return "".join(name for name, _ in made)


def test_readers_take_turns_and_each_ones_requests_keep_their_order(background):
    requests = [("first", "a", 3, 1), ("first", "b", 3, 1), ("second", "c", 3, 1)]
    assert calls_in_order(background, requests) == "acacacbbb"


def test_readers_get_equal_time_however_slow_their_functions_are(background):
    requests = [("slow", "s", 4, 1000), ("quick", "q", 3000, 1)]
    assert list(map(len, calls_in_order(background, requests).split("s"))) == [0, *[1000] * 3, 0]


def test_a_reader_that_comes_late_is_owed_nothing(background):
    made, queued = [], threading.Event()
    threads = RowThreads(1, clock=lambda: len(made))

    def early(number):
        if number == 100:
            background.submit(threads.run, "late", lambda _: made.append("l"), 50, queued.set)
            assert queued.wait(30)
        made.append("e")

    threads.run("early", early, 200, lambda: None)
    assert "".join(made) == "e" * 100 + "el" * 50 + "e" * 50


def keeping_a_file(prefix):
    """Return a function, each copy of which on a worker has a file while it is in memory."""

    def load():
        (path := prefix.with_suffix(f".{uuid.uuid4().hex}")).touch()
        function = lambda row: function and row  # noqa: E731  (a reference cycle)
        weakref.finalize(function, path.unlink)
        return function

    class Function:
        def __call__(self, row):
            return row

        def __reduce__(self):
            return load, ()

    return Function()


def test_a_function_leaves_the_worker_with_its_dataset_and_no_sooner(reader, tmp_path):
    with opened(keeping_a_file(tmp_path / "open"), reader) as stays_open:
        assert next(iter(dtd.DaskDataLoader(stays_open, 2, num_workers=1)))[0].tolist() == [0, 1]
        with opened(keeping_a_file(tmp_path / "closed"), reader) as dataset:
            assert dataset[7] == (7,) and any(tmp_path.glob("closed.*"))
        wait_until(lambda: not any(tmp_path.glob("closed.*")))
        assert any(tmp_path.glob("open.*"))
    wait_until(lambda: not any(tmp_path.glob("open.*")))


def test_a_worker_keeps_a_large_function_between_reads(reader):
    seen = [np.arange(100_000)]
    dataset = opened(lambda row: seen.append(row) or len(seen), reader)
    assert [dataset[7], dataset[7]] == [(2,), (3,)]


@pytest.mark.usefixtures("bare_client")
def test_workers_need_neither_torch_nor_the_package(tmp_path):
    (tmp_path / "one.bin").write_bytes(b"\x01\x02")
    content = dtd.read_files(tmp_path / "*.bin")["content"]
    dataset = opened(lambda row, rng: rng.permutation(list(row)), source=content)
    assert sorted(dataset[0][0]) == [1, 2]
    with pytest.raises(dtd.DaskTorchDataError, match=r"(?s)upload_file.*dask_torch_data"):
        opened(dtd.concat)[0]
