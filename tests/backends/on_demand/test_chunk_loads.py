"""``stats().chunk_loads`` counts the loads that a dataset's reads and reservations start."""

import multiprocessing

import dask_torch_data as dtd
from tests.support import wait_until


def test_reads_and_reservations_count_each_load_once(anywhere, storage):
    with dtd.DaskDataset(storage.array(), persist=False) as dataset:
        reader = dataset._reader
        assert dataset.stats().chunk_loads == 0
        reader.rows.on_demand.reserve("ahead", [0, 1], 0, reader.counters)
        wait_until(lambda: dataset.stats().chunk_loads == 2)
        assert dataset[[0, 100, 200]][0][:, 0].tolist() == [0, 100, 200]
        assert dataset.stats().chunk_loads == sum(storage.reads().values()) == 3


def test_a_child_counts_its_own_loads(anywhere, storage):
    def child():
        reader = dataset._reader
        reader.rows.on_demand.reserve("ahead", [0], 0, reader.counters)
        dataset[[0, 100, 200]]
        wait_until(lambda: dataset.stats().chunk_loads == 3)

    with dtd.DaskDataset(storage.array(), persist=False) as dataset:
        (process := multiprocessing.get_context("fork").Process(target=child)).start()
        process.join(120)
        assert (process.exitcode, dataset.stats().chunk_loads) == (0, 0)
