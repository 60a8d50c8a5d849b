import asyncio
import contextlib
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import dask
import numpy as np
import pytest
from distributed import Client, Event
from numpy.testing import assert_array_equal

import dask_torch_data as dtd
from dask_torch_data._cluster import connections, endpoint
from dask_torch_data._cluster.session import SchedulerSession
from dask_torch_data._shipped.chunks.sockets import MessageSocket
from dask_torch_data._shipped.server.worker import UPGRADE, PolledRequests
from dask_torch_data.embedding import ShardedTable
from tests.support import wait_until
from tests.support.companions import BareCluster, weights


@contextlib.contextmanager
def frozen(cluster, address, timeout=1):
    """Stop one of the cluster's processes, and give calls ``timeout`` seconds meanwhile."""
    cluster.processes[address].send_signal(signal.SIGSTOP)
    try:
        with dask.config.set({"torch-data.timeout": timeout}):
            yield
    finally:
        cluster.processes[address].send_signal(signal.SIGCONT)


@pytest.mark.slow
def test_a_lost_shard_is_an_error_until_a_save_is_loaded(
    client, bare_cluster, spare_worker, tmp_path
):
    table = ShardedTable.create("t", 3, 1, lr=1)  # one row on each worker
    table.save(tmp_path)
    saved, lost = weights(table), table._entry.workers.index(spare_worker)
    kept = sorted({0, 1, 2} - {lost})

    bare_cluster.processes[spare_worker].send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor(1) as threads:
        push = threads.submit(table.push, [0, 1, 2], np.ones((3, 1)))
        wait_until(lambda: (table.pull(kept) != saved[kept]).all())
        bare_cluster.kill(spare_worker)
    assert isinstance(push.exception(), dtd.DataUnavailableError)
    assert f"applied on shards {kept}" in str(push.exception())

    wait_until(lambda: spare_worker not in client.nthreads())
    for call in (
        lambda: table.pull([lost]),
        lambda: table.push([lost], [[1]]),
        lambda: table.save(tmp_path),
        table.to_dask_array,
        lambda: ShardedTable.open("t").pull([lost]),
    ):
        with pytest.raises(dtd.DataUnavailableError, match=rf"Shard {lost} .*ShardedTable\.load"):
            call()
    assert_array_equal(weights(ShardedTable.load(tmp_path, "t", overwrite=True)), saved)


@pytest.mark.slow
def test_a_frozen_worker_times_out_and_nothing_is_repeated_or_mixed_up(client, bare_cluster):
    table = ShardedTable.create("t", 2, 1, shards=1, init="zeros", lr=1)
    [worker] = table._entry.workers
    assert not weights(table).any()
    with frozen(bare_cluster, worker), pytest.raises(dtd.DataUnavailableError, match="not repeat"):
        table.push([0], [[-1]])
    wait_until(lambda: table.pull([0]).item())
    with frozen(bare_cluster, worker), pytest.raises(dtd.DataUnavailableError, match="within 1 s"):
        table.pull([0])
    assert table.pull([1]).item() == 0  # not the late answer for row 0
    assert table.pull([0]).item() == 1


@pytest.mark.slow
def test_a_frozen_scheduler_stops_neither_pulls_nor_the_clock(client, bare_cluster):
    table = ShardedTable.create("t", 2, 1, init="zeros")
    with frozen(bare_cluster, bare_cluster.scheduler_address):
        with dask.config.set({"torch-data.timeout": 30}):
            assert not weights(table).any()
        with pytest.raises(dtd.DataUnavailableError, match=r"scheduler .* does not answer"):
            table.drop()
        with pytest.raises(dtd.DataUnavailableError, match=r"scheduler .* does not answer"):
            ShardedTable.open("t")


@pytest.mark.slow
@pytest.mark.parametrize("old_worker", ["stays", "ends during the push"])
def test_a_shard_that_moved_is_found_once_the_scheduler_answers(
    client, bare_cluster, spare_worker, monkeypatch, old_worker
):
    table = ShardedTable.create("t", 3, 1, init="zeros", lr=1)
    moved = table._entry.workers.index(spare_worker)
    assert client.retire_workers([spare_worker], close_workers=False, remove=False)
    if old_worker == "stays":  # without the actor, as after every move but a shard's first
        client.run(lambda dask_worker: dask_worker.state.actors.clear(), workers=[spare_worker])
    else:
        bare_cluster.kill(spare_worker)
        monkeypatch.setattr(MessageSocket, "is_closed_by_peer", lambda _: False)
    wait, was_silent = SchedulerSession.wait, threading.Event()

    def wake_after_a_silence(session, future, on_silence):
        def each_tick(silence):
            was_silent.set()
            bare_cluster.processes[session.address].send_signal(signal.SIGCONT)
            on_silence(silence)

        return wait(session, future, each_tick)

    monkeypatch.setattr(SchedulerSession, "wait", wake_after_a_silence)
    with frozen(bare_cluster, bare_cluster.scheduler_address, timeout=30):
        table.push([moved], [[-1]])
    assert was_silent.is_set()
    assert table.pull([moved]).item() == 1


def test_a_push_does_not_use_a_connection_that_ended_while_idle(client):
    def end_connections(dask_worker):
        for connection in list(dask_worker.handlers[UPGRADE].__self__.connections):
            connection.abort()

    table = ShardedTable.create("t", 2, 1, init="zeros", lr=1)
    client.run(end_connections)
    idle = table._actors.link.connections._idle.values()
    wait_until(lambda: all(one.is_closed_by_peer() for some in idle for one in some))
    table.push([0, 1], [[-1], [-2]])
    assert weights(table).tolist() == [[1], [2]]


@pytest.mark.slow
def test_a_pull_through_the_scheduler_outlasts_a_blocked_worker(client, spare_worker):
    def block_next_request(dask_worker):
        """Hold up the event loop for longer than a worker waits to hear from a reader."""
        module = dask_worker.handlers[UPGRADE].__func__.__globals__
        [actor], heartbeat = dask_worker.state.actors.values(), module["_Request"].heartbeat
        call, dask_worker.overdue = actor.__call__, threading.Event()

        def watched(request):
            try:
                heartbeat(request)
            finally:
                module["_ABANDONED_SECONDS"] = 10
                dask_worker.overdue.set()

        async def blocked(**request):
            dask_worker.overdue.wait(30)
            return await call(**request)

        module["_Request"].heartbeat, module["_ABANDONED_SECONDS"] = watched, 0.1
        actor.__call__ = blocked

    with Client(client.scheduler.address, direct_to_workers=False) as distant:
        table = ShardedTable.create("t", 3, 1, client=distant)
        before = weights(table)
        client.run(block_next_request, workers=[spare_worker])
        assert_array_equal(weights(table), before)
    met = client.run(lambda dask_worker: dask_worker.overdue.is_set(), workers=[spare_worker])
    assert met[spare_worker]


def test_a_relayed_request_stops_when_its_ticket_expires(monkeypatch):
    stopped = threading.Event()

    def respond(message, heartbeat):
        with contextlib.suppress(ConnectionError):
            wait_until(heartbeat)
        stopped.set()

    async def ask_and_leave():
        ticket = await (polled := PolledRequests(respond)).answer({})
        assert await asyncio.to_thread(stopped.wait, 30)
        return await polled.answer(ticket)

    monkeypatch.setattr("dask_torch_data._shipped.server.worker._ABANDONED_SECONDS", 0)
    assert asyncio.run(ask_and_leave()) == (("missing", 0), [])


def test_workers_out_of_reach_are_called_through_the_scheduler(client, monkeypatch):
    connect, refused = SchedulerSession.connect, []

    def firewalled(session, address, timeout):
        if address == session.address:
            return connect(session, address, timeout)
        refused.append(address)
        raise ConnectionRefusedError

    monkeypatch.setattr(SchedulerSession, "connect", firewalled)
    monkeypatch.setattr(endpoint, "_known", {})  # which has reached the workers in other tests
    monkeypatch.setattr(connections, "_FIRST_RETRY", 1000)
    with pytest.warns(UserWarning, match="through the scheduler"):
        table = ShardedTable.create("t", 2, 1, init="zeros", lr=1)
    table.push([0, 1], [[-1], [-2]])
    assert refused and set(refused) <= set(client.nthreads())
    refused.clear()
    assert weights(table).tolist() == [[1], [2]]
    assert not refused  # the route is remembered


def test_the_lazy_array_of_a_table_that_is_gone_fails(client):
    table = ShardedTable.create("t", 2, 1)
    array = table.to_dask_array()
    table.drop()
    with pytest.raises(RuntimeError, match=r"ShardedTable\.load"):  # the workers lack our errors
        array.compute()
    with pytest.raises(dtd.DataUnavailableError, match=r"ShardedTable\.load"):
        array.compute(scheduler="sync")


@pytest.mark.slow
def test_creating_on_busy_workers_times_out(client):
    def occupy():
        Event("go").wait(30)

    def is_occupied(dask_worker):  # and not still busy with an earlier test's task
        return any(task.key == "occupy" for task in dask_worker.state.executing)

    busy = client.submit(occupy, key="occupy", workers=[next(iter(client.nthreads()))])
    wait_until(lambda: any(client.run(is_occupied).values()))
    try:
        with (
            dask.config.set({"torch-data.timeout": 1}),
            pytest.raises(dtd.DataUnavailableError, match="free thread"),
        ):
            ShardedTable.create("t", 2, 1)
    finally:
        Event("go").set()
    busy.result()
    assert not client.list_datasets()


@pytest.mark.slow
def test_a_cluster_without_workers_and_one_that_is_gone():
    with (
        dask.config.set(scheduler=None),  # clients that end out of order leave this set
        contextlib.closing(BareCluster()) as cluster,
        Client(cluster.scheduler_address) as client,
    ):
        with pytest.raises(dtd.DataUnavailableError, match="has none"):
            ShardedTable.create("t", 2, 1)
        cluster.add_workers(1)
        table = ShardedTable.create("t", 2, 1)
        cluster.close()
        with (
            dask.config.set({"torch-data.timeout": 1, "torch-data.connect-timeout": 1}),
            pytest.raises(dtd.DataUnavailableError),
        ):
            table.pull([0])
        client.close(timeout=1)


@pytest.mark.slow
def test_a_push_that_is_sent_again_is_applied_once(client, spare_worker, monkeypatch):
    """Its answer is lost, its shard moves, and another trainer takes many steps meanwhile."""
    table, other = ShardedTable.create("t", 3, 1, init="zeros", lr=1), ShardedTable.open("t")
    moved, receive = table._entry.workers.index(spare_worker), MessageSocket.receive

    def lose_the_answer(connection, on_silence):
        monkeypatch.undo()
        receive(connection, on_silence)
        assert client.retire_workers([spare_worker])
        for _ in range(1100):
            other.push([moved], [[-1]])
        raise ConnectionResetError

    monkeypatch.setattr(MessageSocket, "receive", lose_the_answer)
    table.push([moved], [[-1]])
    assert table.pull([moved]).item() == 1101


def test_a_push_that_arrives_late_is_applied_and_hides_no_later_one(client):
    table = ShardedTable.create("t", 1, 1, shards=1, init="zeros", lr=1)
    push = {"method": "push", "ids": np.array([0]), "gradients": -np.ones((1, 1), "float32")}
    for number in (2, 1, 2):
        table._actors.call({0: {**push, "token": ("trainer", number)}})
    assert table.pull([0]).item() == 2
