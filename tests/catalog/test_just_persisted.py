"""Dask's `persist` returns before the scheduler has the tasks. Its result is usable at once."""

import dask.array as da
import dask.dataframe as dd
import pandas as pd
import pytest
from distributed import Client

import dask_torch_data as dtd


@pytest.fixture(params=["the default client", "another client"])
def late(request, client, cluster, monkeypatch):
    """A client whose graphs reach the scheduler only when another message follows them."""
    with Client(cluster, set_as_default=False) as other:
        sender = client if request.param == "the default client" else other
        send, waiting = sender._send_to_scheduler, []

        def send_late(message):
            waiting.append(message)
            while waiting and message["op"] != "update-graph":
                send(waiting.pop(0))

        monkeypatch.setattr(sender, "_send_to_scheduler", send_late)
        yield sender


def numbers():
    return da.arange(10, chunks=5) + 1


def test_it_can_be_published(late, client):
    dtd.publish("numbers", late.persist(numbers()), client=client)
    with dtd.DaskDataset("numbers") as dataset:
        assert dataset[:][0].tolist() == list(range(1, 11))


@pytest.mark.parametrize("persist", [True, False])
def test_it_can_be_opened(late, client, persist):
    with dtd.DaskDataset(late.persist(numbers()) - 1, client=client, persist=persist) as dataset:
        assert dataset[:][0].tolist() == list(range(10))


def test_it_is_not_paired_with_another_run_of_its_shuffle(late, client):
    rows = pd.DataFrame({"key": [0, 1, 2] * 4, "x": range(12), "y": range(12)})
    frame = dd.from_pandas(rows, npartitions=3).shuffle("key", shuffle_method="tasks")
    dtd.publish("features", frame.x)
    with pytest.raises(ValueError, match="separate runs"):
        dtd.DaskDataset("features", late.persist(frame).y, client=client)
