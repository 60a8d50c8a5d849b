"""A failure from before a repair is never reported to a read that began after it."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import wait

import dask_torch_data as dtd
from dask_torch_data._stores.cluster import ClusterFetch
from tests.support import wait_until


def failed(cluster):
    return [task for task in list(cluster.scheduler.tasks.values()) if task.state == "erred"]


def test_a_chunk_that_failed_while_it_was_read_ahead(client, cluster, storage):
    (broken := storage.folder / "broken-1200").touch()
    with dtd.DaskDataset(storage.array(), persist=False) as dataset:
        dataset._reader.rows.on_demand.reserve("ahead", [12], 0)
        wait_until(lambda: failed(cluster))
        broken.unlink()
        assert dataset[1200][0][0] == 1200


def test_a_load_that_began_before_the_repair_and_fails_after_it(client, tmp_path, monkeypatch):
    def load():
        if not (tmp_path / "repaired").exists():
            (tmp_path / "began").touch()
            while not (tmp_path / "fail").exists():
                time.sleep(0.01)
            raise OSError("bad checksum")
        return np.arange(3)

    data = da.from_delayed(dask.delayed(load)(), (3,), int)
    with dtd.DaskDataset(data, persist=False) as dataset:
        dataset._reader.rows.on_demand.reserve("ahead", [0], 0)
        wait_until((tmp_path / "began").exists)
        (tmp_path / "repaired").touch()
        located, locate = [], ClusterFetch.locate
        monkeypatch.setattr(
            ClusterFetch, "locate", lambda *args: located.append(1) or locate(*args)
        )
        with ThreadPoolExecutor(1) as thread:
            read = thread.submit(dataset.__getitem__, 2)
            wait_until(lambda: located)
            (tmp_path / "fail").touch()
            assert read.result(60) == (2,)


@pytest.mark.parametrize("persist", [True, False])
def test_a_failed_step_that_somebody_still_holds(client, tmp_path, persist):
    size = dask.delayed(os.path.getsize)(tmp_path / "file")
    data = da.from_delayed(size, (), int) + da.arange(4, chunks=2)
    earlier = client.persist(data)
    wait(earlier, 60)
    (tmp_path / "file").write_text("12345")
    with dtd.DaskDataset(data, persist=persist) as dataset:
        assert dataset[:][0].tolist() == [5, 6, 7, 8]
