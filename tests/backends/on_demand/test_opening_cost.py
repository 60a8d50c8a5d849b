"""The work of opening follows the number of variables, and not the number of chunks."""

import cProfile
import pstats

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import dask_torch_data as dtd
from dask_torch_data._graph.recipe import Recipe
from dask_torch_data._shipped.compat.tasks import pattern_rows

STEPS = 4400


def empty_store(path, variables, steps):
    """Return a Dataset with one step a chunk. No chunk is written, so all values are 0."""
    values = ("time", "x"), da.zeros((steps, 4), chunks=-1)
    names = [f"v{number}" for number in range(variables)]
    whole = xr.Dataset(dict.fromkeys(names, values))
    whole["time"] = pd.date_range("1979", periods=steps, freq="6h")
    encoding = {name: {"chunks": (1, 4)} for name in names}
    whole.to_zarr(path, compute=False, safe_chunks=False, encoding=encoding, zarr_format=2)
    return xr.open_zarr(path)


def calls_to_open(data):
    with cProfile.Profile() as profile:
        dtd.DaskDataset(data, persist=False).close()
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("view", [lambda data: data, lambda data: dtd.windows(data, {"time": 2})])
def test_opening_is_linear_in_the_variables(tmp_path, view):
    many = empty_store(tmp_path, 256, 3)
    few = many[list(many)[:32]]
    calls_to_open(view(few))
    assert calls_to_open(view(many)) < 9.5 * calls_to_open(view(few))


def test_opening_makes_no_task_for_each_chunk(anywhere, tmp_path):
    short, long = (empty_store(tmp_path / str(steps), 2, steps) for steps in (2000, 20_000))
    calls_to_open(short)
    assert calls_to_open((long - 1) / 2) - calls_to_open((short - 1) / 2) < 2 * 2 * 18_000


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Return an array of many chunks, and its values. The files are larger, to be quick."""
    values = np.arange(STEPS * 6.0).reshape(STEPS, 6)
    path = tmp_path_factory.mktemp("stored")
    array = zarr.create_array(path, shape=values.shape, chunks=(1100, 6), dtype=float)
    array[:] = values
    return array, values


@pytest.mark.parametrize(
    ("steps", "has_patterns"),
    [
        (lambda x: [x], True),
        (lambda x: [x[3:-3], x[6:]], True),
        (lambda x: [x[::4, 1:5] * 2], True),
        (lambda x: [x[::-1, 2]], True),
        (lambda x: [x.T.T[:, None] + np.arange(6)], True),
        (lambda x: [np.sqrt(x * x + x), x.sum(axis=1)], False),
        (lambda x: [x - x[7], x], True),
        (lambda x: [x[::3]], False),
        (lambda x: [x[np.arange(STEPS) // 2]], False),
    ],
)
def test_patterns_give_the_rows_of_dask(stored, steps, has_patterns):
    array, values = stored
    lazy, expected = steps(da.from_zarr(array, chunks=(2, 4))), steps(values)
    assert bool(pattern_rows(Recipe.of(lazy, on_demand=True).outputs[0])) == has_patterns
    rows = [0, 1, 2, 3, 4, 501, 1000, -5, -4, -3, -2, -1]
    with dtd.DaskDataset(*lazy, persist=False) as dataset:
        assert len(dataset) == len(expected[0])
        for got, own in zip(dataset[rows], expected, strict=True):
            np.testing.assert_array_equal(got, own[rows])


class Recorded:
    """An array in storage that notes what is asked of it."""

    shape, dtype, ndim = (1200, 6), np.dtype(float), 2

    def __init__(self):
        self.asked = []

    def __getitem__(self, box):
        self.asked.append(box)
        return np.arange(7200.0).reshape(self.shape)[box]


def test_patterns_read_only_what_a_slice_keeps():
    x = da.from_array(store := Recorded(), chunks=(1, 6), name=False, meta=np.empty((0, 0)))
    with dtd.DaskDataset(x[:, 2:4], persist=False) as dataset:
        assert dataset[500][0].tolist() == [3002, 3003]
    assert store.asked == [(slice(500, 501), slice(2, 4))]


def test_a_mean_under_patterns_is_computed_once():
    x = da.from_array(store := Recorded(), chunks=(1, 6), name=False, meta=np.empty((0, 0)))
    with dtd.DaskDataset(x - x.mean(), persist=False) as dataset:
        store.asked.clear()
        assert dataset[[0, 500]][0][:, 0].tolist() == [-3599.5, -599.5]
    assert len(store.asked) == 2


def test_a_cluster_makes_tasks_from_patterns(client, stored):
    array, values = stored
    x, rows = da.from_zarr(array, chunks=(2, 4)), [0, 1, 2, 777, -2, -1]
    with dtd.DaskDataset(x[3:-3, 1:] - x[0, 1:], persist=False) as dataset:
        np.testing.assert_array_equal(dataset[rows][0], (values[3:-3, 1:] - values[0, 1:])[rows])


def test_a_published_name_keeps_its_patterns(client, tmp_path):
    dtd.publish("weather", empty_store(tmp_path, 2, 2000) + 1, persist=False)
    with dtd.DaskDataset(dtd.windows("weather", {"time": 2})) as dataset:
        assert dataset[1500]["v1"].shape == (2, 4)
        assert dataset.stats().chunk_loads == 4
