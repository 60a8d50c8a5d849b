"""Pins what we rely on in Dask and Python beyond their public interfaces."""

import asyncio
import multiprocessing
import operator
import pickle
import subprocess
import sys

import distributed
import distributed.utils
import numpy as np
import pytest
from dask._task_spec import Task, TaskRef
from distributed import Client, Scheduler, Worker
from distributed.comm import connect, listen

from dask_torch_data import _process, _shipping
from dask_torch_data._compat import client as client_compat
from dask_torch_data._shipped.chunks.sockets import MessageSocket
from dask_torch_data._shipped.compat.comm import detach
from dask_torch_data._shipped.compat.scheduler import Tasks, packed, unpacked
from dask_torch_data._shipped.server import PROTOCOL, scheduler, worker
from tests.support import wait_until

LOOPBACK = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}


def test_clients_are_listed_and_can_be_made_the_default(cluster):
    with Client(cluster, set_as_default=False) as client:
        assert any(one is client for one in client_compat.live_clients())
        assert client_compat.scheduler_id(client) == cluster.scheduler.id
        client_compat.make_default(client)
        assert distributed.get_client() is client


def test_a_task_knows_its_client_and_its_thread(client):
    def task():
        before = client_compat.occupies_task_thread()
        distributed.secede()
        seceded = client_compat.occupies_task_thread()
        distributed.rejoin()
        mine = client_compat.belongs_to_worker(distributed.get_client())
        return before, seceded, client_compat.occupies_task_thread(), mine

    assert client.submit(task).result(120) == (True, False, True, True)
    assert not client_compat.occupies_task_thread() and not client_compat.belongs_to_worker(client)


def test_the_offload_thread_can_be_replaced(monkeypatch):
    monkeypatch.setattr(distributed.utils, "_offload_executor", None)
    client_compat.revive_offload_thread()
    assert asyncio.run(distributed.utils.offload(operator.add, 1, 2)) == 3
    distributed.utils._offload_executor.shutdown()


def test_published_values_are_read_and_their_keys_claimed(client):
    future = client.submit(operator.add, 1, 2, pure=False)
    key = future.key
    client.publish_dataset(future, name="three")
    found = client.sync(client_compat.get_all, client, ["three", "four"])
    assert list(found) == ["three"] and found["three"][0].key == key
    with Client(client.scheduler.address, set_as_default=False) as other:
        (claimed,) = client_compat.claim(other, [key])
        future.release()
        client.unpublish_dataset("three")
        assert claimed.result(30) == 3
    wait_until(lambda: not client_compat.call_scheduler(client, "get_task_status", keys=[key])[key])


@pytest.mark.parametrize("name", ["name", ("a", "tuple")])
def test_an_overwrite_frees_only_the_keys_that_it_replaces(client, cluster, name):
    futures = client.map(operator.neg, range(3), pure=False)
    keys = [future.key for future in futures]
    client.sync(client_compat.put, client, name, futures[:2], False)
    with pytest.raises(KeyError):
        client.sync(client_compat.put, client, name, futures[1:], False)
    client.sync(client_compat.put, client, name, futures[1:], True)
    for future in futures:
        future.release()
    wait_until(lambda: not Tasks(cluster.scheduler).held(client.id))
    assert [key in cluster.scheduler.tasks for key in keys] == [False, True, True]
    client.sync(client_compat.delete, client, name)
    assert not cluster.scheduler.tasks.keys() & keys


def test_unpublishing_waits_for_what_the_client_has_yet_to_send(client, cluster):
    client.publish_dataset(three=(first := client.submit(operator.add, 1, 2, pure=False)))
    first.release()
    with Client(cluster, set_as_default=False) as other:
        wait_until(lambda: not Tasks(cluster.scheduler).held(client.id))
        other.scheduler_comm.interval = 0.5  # so the second of two messages is held back
        other._send_to_scheduler({"op": "heartbeat-client"})
        future = other.get_dataset("three")
        other.sync(client_compat.delete, other, "three")
        assert future.key in cluster.scheduler.tasks and future.result(30) == 3


def test_the_schedulers_tasks():
    async def until(condition):
        async with asyncio.timeout(30):
            while not condition():
                await asyncio.sleep(0.01)

    async def run():
        graph = {
            "a": Task("a", operator.add, 1, 2),
            "b": Task("b", operator.neg, TaskRef("a")),
            "bad": Task("bad", operator.truediv, 1, 0),
        }
        async with Scheduler(port=0, idle_timeout="1h", **LOOPBACK) as node:
            tasks = Tasks(node)
            await tasks.submit("one", ["b", "bad"], graph, {"retries": {"b": 2}})
            assert node.tasks["b"].retries == 2
            assert tasks.held("one") == {"b", "bad"} and tasks.dependencies("b") == ["a"]
            assert not tasks.advancing(["b"]) and tasks.failure("b") is None
            async with Worker(node.address, nthreads=1, memory_limit="50GB", **LOOPBACK) as one:
                await until(lambda: tasks.workers_with("b") and tasks.failure("bad"))
                assert tasks.workers_with("b") == [one.address]
                text, error = tasks.failure("bad")
                assert "ZeroDivisionError" in text
                assert isinstance(pickle.loads(error), ZeroDivisionError)
                sizes = {"workers": [one.address], "threads": 1}
                assert tasks.capacity() == {**sizes, "memory": one.memory_manager.memory_limit}
                kept = [tasks.meta("b", PROTOCOL, meta) for meta in (None, b"1", b"2")]
                assert kept == [None, b"1", b"1"] and tasks.metas("b") == {PROTOCOL: b"1"}

                await until(lambda: "a" not in one.data)
                is_unmoved = tasks.watch(["b"])
                assert is_unmoved() and not tasks.watch(["b", "a"])()
                tasks.hold("two", ["a", "unknown"])
                assert tasks.advancing(["a"])
                await until(lambda: tasks.workers_with("a"))
                assert is_unmoved()
                tasks.release("one")
                assert not is_unmoved()
                assert set(node.tasks) == tasks.held("two") == {"a"}
                assert "one" not in node.clients and "one" not in node.get_events()
                assert tasks.failure("b") == ("", None)

                assert tasks.idle_timeout() == 3600
                await until(node.check_idle)
                since = node.check_idle()
                tasks.stay_awake()
                assert node.check_idle() > since

    asyncio.run(run())


def test_packed_values_keep_their_arrays_out_of_the_pickle():
    value = {"array": np.arange(100_000)}
    assert np.shares_memory(unpacked(packed(value))["array"], value["array"])


def test_a_comms_socket_can_be_taken_over():
    async def run():
        accepted = asyncio.Queue()
        async with listen("tcp://127.0.0.1:0", accepted.put) as listener:
            comms = [await connect(listener.contact_address), await accepted.get()]
            sockets = list(map(detach, comms))
        assert all(comm.closed() for comm in comms)
        return [MessageSocket(one, ticking=False) for one in sockets]

    near, far = asyncio.run(run())
    near.send("message", bulk=[memoryview(b"bulk")])
    assert far.receive() == "message"
    far.receive_bulk([memoryview(bulk := bytearray(4))])
    assert bulk == b"bulk" and not far.is_closed_by_peer()
    near.close()
    wait_until(far.is_closed_by_peer)
    far.close()


def test_a_pickle_for_a_child_is_told_from_others():
    class Witness:
        def __reduce__(self):
            seen.append(_process.spawning())
            raise pickle.PicklingError

    seen = []
    spawn = multiprocessing.get_context("spawn").Process(target=print, args=[Witness()])
    for attempt in (spawn.start, lambda: pickle.dumps(Witness())):
        with pytest.raises(pickle.PicklingError):
            attempt()
    assert seen == [True, False]


def test_shipped_code_loads_without_the_package():
    code = "import pickle, sys; sys.modules.update(torch=None, dask_torch_data=None); "
    code += "print(*(pickle.loads(one).__name__ for one in pickle.load(sys.stdin.buffer)))"
    shipped = pickle.dumps([_shipping.dumps(scheduler.install), _shipping.dumps(worker.install)])
    loaded = subprocess.run([sys.executable, "-c", code], input=shipped, capture_output=True)
    assert loaded.stdout == b"install install\n", loaded.stderr
