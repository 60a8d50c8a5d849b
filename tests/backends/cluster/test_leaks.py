"""Datasets that are dropped leave nothing behind, here or on the cluster."""

import contextlib
import gc
import pickle
import threading
import weakref

import dask.array as da
import psutil
import pytest

import dask_torch_data as dtd
from tests.support import wait_until

pytestmark = pytest.mark.slow


def census(client):
    def on_scheduler(dask_scheduler):
        handlers = dask_scheduler.handlers
        (service,) = [handlers[op].__self__ for op in handlers if op.endswith("_call")]
        return {
            "tasks": len(dask_scheduler.tasks),
            "owners": len(dask_scheduler.clients),
            "event topics": len(dask_scheduler.get_events()),
            "sessions": len(service.holds),
            "pools": len(service.pools),
        }

    def on_worker(dask_worker):
        handlers = dask_worker.handlers
        (service,) = [handlers[op].__self__ for op in handlers if op.endswith("_upgrade")]
        serving = [one for one in threading.enumerate() if one.name.startswith("torch_data")]
        return len(dask_worker.data), len(service.verified), len(service.connections), len(serving)

    gc.collect()
    return {
        "threads": sum(one.name.startswith("torch-data") for one in threading.enumerate()),
        "futures": len(client.futures),
        **client.run_on_scheduler(on_scheduler),
        **client.run(on_worker),
    }


def usage(shell):
    """Return each process's threads and open files, to which Dask itself may add a few."""
    processes = [shell.scheduler, *map(shell.process, shell.workers())]
    processes = [psutil.Process(), *(psutil.Process(one.pid) for one in processes)]
    return [count for one in processes for count in (one.num_threads(), one.num_fds())]


def open_and_drop(client, number):
    if number % 50 < 2:
        data = da.arange(number, number + 100, chunks=50)
        dataset, first = dtd.DaskDataset(data, client=client, persist=number % 50 == 0), number
    else:
        dataset, first = dtd.DaskDataset("data", client=client), 0
    if number % 50 == 2:
        dataset = pickle.loads(pickle.dumps(dataset))
    assert dataset[[99, 0]][0].tolist() == [first + 99, first]
    if number % 3 == 0:
        dataset.prefetch(slice(None))  # dropped with a fetch in flight
    elif number % 3 == 1:
        dataset.close()


def test_a_thousand_datasets(shell):
    client = shell.client
    dtd.publish("data", da.arange(100, chunks=25), client=client)
    open_and_drop(client, 4)
    wait_until(lambda: not any(census(client)[kind] for kind in ("sessions", "threads", "futures")))
    wait_until(lambda: all(census(client)[worker][2:] == (0, 0) for worker in shell.workers()))
    before, used = census(client), usage(shell)

    for number in range(200):  # each makes and ends the connection
        open_and_drop(client, number)
    with dtd.DaskDataset("data", client=client):  # each must free its share of the connection
        for number in range(200, 1000):
            open_and_drop(client, number)
        wait_until(lambda: census(client)["owners"] == before["owners"] + 1)

    with contextlib.suppress(AssertionError):  # the next line says what differs
        wait_until(lambda: census(client) == before)
    assert census(client) == before
    assert max(now - then for now, then in zip(usage(shell), used, strict=True)) <= 8


@pytest.mark.parametrize("persist", [True, False])
def test_a_dataset_and_its_copy_free_their_backends_with_no_garbage_collection(client, persist):
    gc.disable()
    try:
        datasets = [dtd.DaskDataset(da.arange(100, chunks=50), persist=persist)]
        datasets.append(pickle.loads(pickle.dumps(datasets[0])))
        assert [one[[99, 0]][0].tolist() for one in datasets] == [[99, 0]] * 2
        backends = weakref.WeakSet(one._reader.rows.backends[0] for one in datasets)
        assert len(backends) == 2
        datasets.clear()
        wait_until(lambda: not backends)
    finally:
        gc.enable()
