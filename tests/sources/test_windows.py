import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import dask_torch_data as dtd
from tests.support.oracle import assert_same, windows_of

FIELD = np.arange(12 * 96 * 128, dtype="float32").reshape(12, 96, 128)


def test_forecasting_pairs(client):
    dtd.publish("t", da.arange(30, chunks=7))
    with dtd.DaskDataset(dtd.windows("t", 24, stop=-1), dtd.windows("t", 1, start=24)) as dataset:
        assert_same(dataset[:], (windows_of(np.arange(29), 24), np.arange(24, 30)[:, None]))


@pytest.mark.parametrize("persist", [None, False])
def test_only_the_wanted_patches_travel(client, persist):
    patches = dtd.windows(da.from_array(FIELD, (2, 48, 128)), (3, 32, 32), stride=(1, 32, 32))
    with dtd.DaskDataset(patches, persist=persist) as dataset:
        (got,) = dataset[[17, 0]]  # the first crosses chunk borders along two axes
        assert_same(got, np.stack([FIELD[1:4, 32:64, 32:64], FIELD[:3, :32, :32]]))
        assert got.nbytes <= dataset.stats().bytes_fetched < 1.05 * got.nbytes


@pytest.mark.parametrize("persist", [None, False])
@pytest.mark.parametrize("dilation", [1, 2])
@pytest.mark.parametrize("order", ["C", "F"])
def test_large_windows_of_whole_rows(client, persist, dilation, order):
    field = da.from_array(FIELD, (5, -1, -1)).map_blocks(np.asarray, order=order)
    rows = [7, 0, 3, 7]  # most of them cross a border between chunks
    expected = np.stack([FIELD[row::dilation][:3] for row in rows])
    with dtd.DaskDataset(dtd.windows(field, 3, dilation=dilation), persist=persist) as dataset:
        assert_same(dataset[rows], (expected,))


def test_windows_copy_nothing_on_the_cluster(client):
    def held():
        return {key for keys in client.has_what().values() for key in keys}

    dtd.publish("field", da.from_array(FIELD, (2, 48, 128)))
    before = held()
    with dtd.DaskDataset(dtd.windows("field", 4, stop=-1), dtd.windows("field", 4, start=1)) as ds:
        assert_same(ds[7], (FIELD[7:11], FIELD[8:12]))
        assert held() <= before


def test_windows_of_windows():
    dataset = dtd.DaskDataset(dtd.windows(dtd.windows(da.arange(20, chunks=3), 4, stride=4), 2))
    assert_same(dataset[:], (windows_of(np.arange(20).reshape(5, 4), 2),))


def test_windows_of_vectors_in_a_column():
    vectors = np.arange(80.0).reshape(40, 2)
    dataset = dtd.DaskDataset(dtd.windows(pd.Series(list(vectors)), 35))
    assert_same(dataset[:], (windows_of(vectors, 35),))


def test_a_masked_value_spoils_only_the_patches_that_hold_it():
    field = da.ma.masked_equal(da.arange(16).reshape(4, 4), 15).rechunk(3)
    dataset = dtd.DaskDataset(dtd.windows(field, (2, 2)))
    assert dataset[7][0].tolist() == [[9, 10], [13, 14]]
    with pytest.raises(ValueError, match="missing value"):
        dataset[8]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"size": 0}, ValueError, "size must be at least 1"),
        ({"size": ()}, ValueError, "at least one axis"),
        ({"size": 2.0}, TypeError, "size must be an integer, but it is 2.0"),
        ({"size": 2, "stride": -1}, ValueError, "stride must be at least 1"),
        ({"size": (2, 2), "dilation": (1,)}, ValueError, "one value for each of the 2 axes"),
        ({"size": 2, "start": "2020"}, TypeError, "start must be an integer, but it is '2020'"),
        ({"size": 7}, ValueError, "must fit .* has 6 along axis 0"),
        ({"size": 2, "start": 9}, ValueError, "must fit .* has 0 along axis 0"),
        ({"size": (1, 2), "dilation": 3}, ValueError, "spans 4 .* has 3 along axis 1"),
        ({"size": (1, 1, 1)}, ValueError, "only 2 of source 0"),
    ],
)
def test_misuse(options, error, message):
    with pytest.raises(error, match=message):
        dtd.DaskDataset(dtd.windows(np.ones((6, 3)), **options))


def test_sources_that_have_no_such_windows():
    with pytest.raises(TypeError, match=r"sparse.*dense"):
        dtd.DaskDataset(dtd.windows(scipy.sparse.eye_array(3), 2))
    with pytest.raises(ValueError, match="only 1 of source 0"):
        dtd.DaskDataset(dtd.windows(pd.DataFrame(np.eye(3)), (2, 2)))
