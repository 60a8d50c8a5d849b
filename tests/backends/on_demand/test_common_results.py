"""Results that many chunks depend on are computed once, when the dataset opens."""

import io
import sys

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from torch.utils.data import DataLoader

import dask_torch_data as dtd
from dask_torch_data._graph.recipe import Recipe
from dask_torch_data._sources import precompute
from dask_torch_data._sources.precompute import common_results
from tests.backends.on_demand.conftest import CHUNK, POOL, ROWS, WIDTH, once_each

VALUES = np.arange(ROWS)[:, None].repeat(WIDTH, axis=1)


def standardised(x):
    return (x - x.mean()) / x.std()


def epoch(dataset):
    sampler = dtd.DaskDistributedSampler(dataset, shuffle="block", pool_bytes=POOL)
    order = sampler.generate_indices()
    rows = np.concatenate([x for (x,) in DataLoader(dataset, 100, sampler=sampler)])
    return rows[np.argsort(order)]


def as_frame(x):
    return standardised(dd.from_dask_array(x)[0])


def as_anomalies(x):
    field = xr.DataArray(
        x, dims=("time", "x"), coords={"season": ("time", np.arange(len(x)) // 10 % 4)}
    )
    return field.groupby("season") - field.groupby("season").mean()


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (standardised, standardised(VALUES)),
        (as_frame, (VALUES[:, 0] - VALUES.mean()) / VALUES[:, 0].std(ddof=1)),
        (lambda x: standardised(xr.DataArray(x)), standardised(VALUES)),
    ],
    ids=["array", "frame", "xarray"],
)
def test_an_epoch_reads_each_chunk_once(anywhere, storage, steps, expected):
    with dtd.DaskDataset(steps(storage.array()), persist=False) as dataset:
        assert set(storage.reads()) == set(once_each())
        np.testing.assert_allclose(epoch(dataset), expected)
        assert storage.reads() == once_each()


def test_a_climatology_is_computed_once(anywhere, storage):
    with dtd.DaskDataset(as_anomalies(storage.array(rows=160, chunk=10)), persist=False) as dataset:
        storage.reads()
        np.testing.assert_allclose(dataset[[23]][0], as_anomalies(VALUES[:160])[[23]])
        assert storage.reads() == {20: 1}


@pytest.mark.parametrize("climatology", ["lazy", "loaded", "stored"])
@pytest.mark.parametrize(("days", "stored_chunk"), [(384, 24), (744, 24), (744, 186), (744, 2)])
def test_anomalies_read_each_stored_chunk_once(storage, climatology, days, stored_chunk):
    def by_month(values):
        time = pd.date_range("2001", periods=days)
        return xr.DataArray(values, dims=("time", "x"), coords={"time": time}).groupby("time.month")

    months = by_month(storage.array(rows=days, chunk=stored_chunk).rechunk(max(stored_chunk, 24)))
    normal = by_month(VALUES[:days]).mean()
    if climatology == "lazy":
        normal = months.mean()
    elif climatology == "stored":
        normal = normal.copy(data=storage.array("normal", rows=12, chunk=6))
    expected = (by_month(VALUES[:days]) - normal.compute()).values
    with dtd.DaskDataset(months - normal, persist=False) as dataset:
        storage.reads(), storage.reads("normal")
        sampler = dtd.DaskDistributedSampler(dataset, shuffle="block", pool_bytes=8 * POOL)
        rows = np.concatenate([x for (x,) in dtd.DaskDataLoader(dataset, 8, sampler=sampler)])
        np.testing.assert_allclose(rows, expected[sampler.generate_indices()])
        reads = storage.reads() + storage.reads("normal")
        assert reads == dict.fromkeys(range(0, days, stored_chunk), 1)
        assert dataset.stats().chunk_loads == len(reads)


def test_chunks_that_are_cut_from_one_read_load_together(anywhere, storage):
    with dtd.DaskDataset(storage.array().rechunk(CHUNK // 4) + 1, persist=False) as dataset:
        np.testing.assert_array_equal(epoch(dataset), VALUES + 1)
        assert storage.reads() == once_each()


def test_every_read_of_storage_is_counted(anywhere, storage):
    with dtd.DaskDataset(storage.array(chunk=10).rechunk(CHUNK), persist=False) as dataset:
        dataset[[0, 1, CHUNK]]
        assert dataset.stats().chunk_loads == len(storage.reads()) == 20


def test_readers_of_a_name_share_them_until_the_last_one_closes(client, storage):
    dtd.publish("x", standardised(storage.array()), persist=False)
    with dtd.DaskDataset("x") as first:
        assert storage.reads() == once_each()
        with dtd.DaskDataset("x") as second:
            first.close()
            np.testing.assert_allclose(epoch(second), standardised(VALUES))
    assert storage.reads() == once_each()


def test_they_are_computed_again_after_the_scheduler_has_dropped_them(client, storage):
    def drop_sessions(dask_scheduler):
        for comm, handler in list(dask_scheduler._comms.items()):
            if handler and handler.endswith("_attach"):
                comm.abort()

    async def wait_until_empty(dask_scheduler):
        import asyncio

        while dask_scheduler.tasks.keys() - of_other_tests:
            await asyncio.sleep(0.01)

    of_other_tests = set(client.cluster.scheduler.tasks)
    with dtd.DaskDataset(standardised(storage.array()), persist=False) as dataset:
        client.run_on_scheduler(drop_sessions)
        client.run_on_scheduler(wait_until_empty)
        np.testing.assert_allclose(dataset[[7]][0], standardised(VALUES)[[7]])


def test_which_results_are_common():
    def counts(array):
        return list(map(len, common_results(Recipe.of([array]))))

    x = da.random.default_rng(0).random((80, 80), chunks=10)
    centred = x - x.mean()
    assert counts(standardised(x)) == [2]
    assert counts(standardised(x)[:20]) == [2]
    assert counts(x - x.mean(axis=0)) == [8]
    assert counts(centred / abs(centred).max()) == [1, 1]
    assert counts(centred.rechunk(2)) == [1]
    assert counts(x * da.from_delayed(dask.delayed(np.ones)(()), (), float)) == [1]
    assert counts(x - x.mean(axis=1, keepdims=True)) == []
    assert counts(x.map_overlap(np.negative, 1, boundary="reflect")) == []
    assert counts((x + x.T).map_overlap(np.negative, 1, boundary="reflect")) == []
    assert counts(x.rechunk(2)) == counts(x.rechunk(40)) == counts(x / 255) == []


def test_large_ones_are_not_kept(storage, monkeypatch):
    monkeypatch.setattr(precompute, "_MOST_BYTES", WIDTH)
    x = storage.array()
    with pytest.warns(UserWarning, match="computed again for each"):
        dataset = dtd.DaskDataset(x - x.mean(axis=0), persist=False)
    with dataset:
        np.testing.assert_allclose(dataset[[3]][0], (VALUES - VALUES.mean())[[3]])


def test_a_broken_file_is_reported_and_can_be_repaired(anywhere, storage):
    (broken := storage.folder / f"broken-{CHUNK}").touch()
    with pytest.raises(dtd.DataUnavailableError, match="bad checksum") as caught:
        dtd.DaskDataset(standardised(storage.array()), persist=False)
    assert isinstance(caught.value.__cause__, OSError)
    broken.unlink()
    with dtd.DaskDataset(standardised(storage.array()), persist=False) as dataset:
        np.testing.assert_allclose(dataset[[CHUNK]][0], standardised(VALUES)[[CHUNK]])


def test_progress_is_shown_on_a_terminal(storage, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    dtd.DaskDataset(standardised(storage.array()), persist=False).close()
    lines = terminal.getvalue().split("\r")[1:]
    assert len(lines) > ROWS // CHUNK and all("Preparing" in line for line in lines)
