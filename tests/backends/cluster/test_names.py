"""A name changes under its readers."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import numpy as np
import pytest
from distributed import Client

import dask_torch_data as dtd
from tests.support import wait_until
from tests.support.rows import ROWS, check, held_keys, numbered, read_epoch


def constant(value):
    return da.full(400, value, chunks=100)


@pytest.mark.parametrize("change", ["overwrite", "unpublish"])
def test_open_datasets_keep_their_rows_until_the_last_closes(shell, dataset, change):
    def strike():
        if change == "overwrite":
            dtd.publish("labels", da.zeros(ROWS, chunks=400), client=client, overwrite=True)
        else:
            dtd.unpublish("labels", client=client)
        shell.kill(shell.busiest())  # so the old recipe is needed too

    client = shell.client
    old = set(dtd.named_array("labels", client=client).dask)
    other = dtd.DaskDataset("features", "labels", client=client)
    assert read_epoch(dataset, strike) > 0
    dataset.close()
    check(other[:], range(ROWS))
    assert old <= held_keys(client)
    other.close()
    wait_until(lambda: not old & held_keys(client))
    stored = lambda dask_worker: set(dask_worker.data)  # noqa: E731
    wait_until(lambda: not any(old & keys for keys in client.run(stored).values()))


def test_one_of_racing_publishers_wins(shell):
    start = threading.Barrier(3, timeout=60)

    def publish(value):
        with Client(shell.address, set_as_default=False) as client:
            start.wait()
            try:
                dtd.publish("prize", constant(value), client=client)
            except dtd.NameExistsError:
                return []
            return [value]

    with ThreadPoolExecutor(3) as threads:
        (winner,) = [value for won in threads.map(publish, [1, 2, 3]) for value in won]
    with dtd.DaskDataset("prize", client=shell.client) as dataset:
        assert dataset[:][0].tolist() == [winner] * 400


def test_readers_see_whole_data_and_no_gap_during_overwrites(shell):
    def overwrite(values):
        with Client(shell.address, set_as_default=False) as client:
            for value in values:
                dtd.publish("data", constant(value), client=client, overwrite=True)

    dtd.publish("data", constant(0), client=shell.client)
    seen = set()
    with ThreadPoolExecutor(2) as threads:
        writers = [threads.submit(overwrite, range(first, 21, 2)) for first in (1, 2)]
        while not all(writer.done() for writer in writers):
            with dtd.DaskDataset("data", client=shell.client) as dataset:
                array = shell.client.compute(dtd.named_array("data", client=shell.client))
                for values in (dataset[:][0], array.result(60)):
                    assert len(values) == 400 and len(set(values)) == 1
                    seen.add(values[0])
    assert [writer.exception() for writer in writers] == [None, None]
    assert len(seen) > 2


def test_a_copy_recomputes_what_the_scheduler_keeps_only_as_a_recipe(shell):
    client = shell.client
    keys = set(dtd.publish("labels", numbered()[1], client=client).dask)
    dtd.publish("derived", dtd.named_array("labels", client=client) + 1, client=client)
    with dtd.DaskDataset("labels", client=client) as dataset:
        stored = pickle.dumps(dataset)
    dtd.unpublish("labels", client=client)
    wait_until(lambda: not any(client.who_has().get(key) for key in keys))
    assert keys <= held_keys(client)
    with pickle.loads(stored) as copy:
        np.testing.assert_array_equal(copy[:][0], np.arange(ROWS))
