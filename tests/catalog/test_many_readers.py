"""The scheduler does the work for each chunk of a name once, however many readers open it."""

import dask.array as da
import pytest

import dask_torch_data as dtd
from dask_torch_data._cluster.session import SchedulerSession
from tests.support import wait_until


@pytest.fixture
def calls(monkeypatch):
    def call(self, method, **arguments):
        seen.append(method)
        return real(self, method, **arguments)

    seen, real = [], SchedulerSession.call
    monkeypatch.setattr(SchedulerSession, "call", call)
    return seen


def holders(dask_scheduler):
    return max((len(task.who_wants or ()) for task in dask_scheduler.tasks.values()), default=0)


def test_further_readers_share_one_hold_which_lasts_until_the_last_has_closed(client, calls):
    dtd.publish({"x": da.arange(60, chunks=3), "y": -da.arange(60, chunks=5)})
    first = dtd.DaskDataset("x", "y")
    dtd.publish("other", da.ones(3))  # the cluster is not quiet
    calls.clear()
    others = [dtd.DaskDataset("x", "y") for _ in range(4)]
    assert not {"locate", "metas"} & set(calls)
    for name in dtd.list_published():
        dtd.unpublish(name)
    wait_until(lambda: client.run_on_scheduler(holders) == 1)
    for dataset in [first, *others]:
        assert [one.tolist() for one in dataset[[59, 0, 31]]] == [[59, 0, 31], [-59, 0, -31]]
        dataset.close()
    wait_until(lambda: client.run_on_scheduler(holders) == 0)


def test_a_further_reader_is_told_where_the_chunks_are_now(client):
    def drop(worker, dask_scheduler):
        keys = [task.key for task in dask_scheduler.workers[worker].has_what]
        dask_scheduler.request_remove_replicas(worker, keys, stimulus_id="test")

    x = dtd.publish("x", da.arange(60, chunks=3))
    with dtd.DaskDataset("x"):
        emptied = next(worker for worker, keys in client.has_what().items() if keys)
        client.amm.stop()
        try:
            client.replicate(x)
            client.run_on_scheduler(drop, emptied)
            wait_until(lambda: not client.has_what()[emptied])
        finally:
            client.amm.start()
        with dtd.DaskDataset("x") as later:
            assert later[:][0].tolist() == list(range(60))
            assert (later.stats().retries, later.stats().requests) == (0, 1)
