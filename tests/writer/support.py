import gc

import dask.array as da
import numpy as np

import dask_torch_data as dtd
from tests.support import wait_until

ROWS = 60


def numbers(**options):
    """A dataset whose rows are their own numbers, in uneven chunks."""
    return dtd.DaskDataset(da.arange(ROWS, chunks=((25, 0, 5, 30),)), with_index=True, **options)


def value_of(index):
    return np.asarray(index, "float32")[:, None] * np.array([1, -2], "float32")


def write_all(writer, rows=ROWS, values=value_of):
    for index in np.array_split(np.random.default_rng(0).permutation(rows), 4):
        writer.write(index, values(index))


def assert_whole(array):
    np.testing.assert_array_equal(array.compute(), value_of(range(ROWS)), strict=False)


def written_keys(client):
    """Return all that the scheduler and the workers have of any result."""

    def on_scheduler(dask_scheduler):
        return [*map(str, dask_scheduler.tasks), *dask_scheduler.clients]

    on_workers = client.run(lambda dask_worker: list(map(str, dask_worker.data)))
    keys = sum(on_workers.values(), client.run_on_scheduler(on_scheduler))
    return [key for key in keys if "written-" in key]


def assert_nothing_stays(client):
    assert dtd.list_published(client=client) == []
    gc.collect()  # for the collections that the test itself has dropped
    wait_until(lambda: not written_keys(client))


def has_parts(client):
    """Tell whether the workers hold rows of a result that is not whole yet."""
    return any("-part-" in key for key in written_keys(client))
