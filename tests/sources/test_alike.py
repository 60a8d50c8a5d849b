"""Sources whose labels, lineage or grids show that they do not belong together are refused."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import dask_torch_data as dtd
from dask_torch_data._stores.base import ChunkBackend
from tests.support import run_python

ORDER, GAPS = "in different orders", "have different gaps"
DAYS = pd.date_range("2020", periods=41, name="time")
WORKING = pd.bdate_range("2020", periods=60, name="time")
MONTHS = pd.date_range("2020", periods=12, freq="MS", name="time")
NO_LEAP = xr.date_range("2020", periods=41, calendar="noleap", use_cftime=True, name="time")
SOME = [0, 1, 2, 4, 9, 10, 14, 20, 21]
HOUR = pd.Timedelta(hours=1)


def ids(values):
    return pd.Index(values, name="id")


REFUSED = {
    "numbers": (ids([3, 1, 2, 7]), ids([1, 2, 7, 3]), ORDER),
    "numbers of two types": (ids([3, 1, 2, 7]), ids([1.0, 2, 7, 3]), ORDER),
    "positions": (ids(range(4)), ids([2, 3, 0, 1]), ORDER),
    "text": (ids(list("cabd")), ids(list("abcd")), ORDER),
    "repeats": (ids([5, 5, 5, 7, 7, 9]), ids([5, 7, 5, 9, 5, 7]), ORDER),
    "times in two units": (DAYS[:4].as_unit("s"), DAYS[[1, 0, 2, 3]].as_unit("ns"), ORDER),
    "gaps": (DAYS.delete(3), DAYS.delete(30), GAPS),
    "one gap, at the end": (DAYS[:-1], DAYS.delete(39), GAPS),
    "gaps at another hour": (DAYS.delete(3), DAYS.delete(30) + 12 * HOUR, GAPS),
    "gaps and a shift": (DAYS.delete(3), DAYS.delete(30) + 48 * HOUR, GAPS),
    "gaps backwards": (DAYS.delete(3)[::-1], DAYS.delete(30)[::-1], GAPS),
    "gaps under two names": (DAYS.delete(3), DAYS.delete(30).rename("valid"), GAPS),
    "two filters": (ids([0, 1, 3, 4, 6]), ids([0, 1, 2, 4, 6]), GAPS),
    "other stations": (ids(list("abde")), ids(list("acde")), GAPS),
}
PAIRED = {
    "equal": (ids([3, 1, 2]), ids([3, 1, 2])),
    "a shift in time": (DAYS.delete(3), DAYS.delete(3) + 30 * HOUR),
    "a shift in steps": (WORKING[:-3], WORKING[3:]),
    "a long shift in steps": (WORKING[:20], WORKING[33:53]),
    "every third, shifted": (WORKING[0:50:3], WORKING[4:54:3]),
    "the next working day": (WORKING[SOME], WORKING[np.add(SOME, 1)]),
    "the ends of months": (MONTHS.delete(4), MONTHS.delete(4) + pd.offsets.MonthEnd()),
    "shifted, and shuffled alike": (DAYS[[5, 0, 9, 2]], DAYS[[7, 2, 11, 4]]),
    "another resolution": (DAYS[:12], MONTHS),
    "a time zone": (DAYS.delete(3), DAYS.delete(3).tz_localize("Asia/Tokyo")),
    "hours that go round": (ids([1, 2, 3] * 3), ids([2, 3, 1] * 3)),
    "a filter, renumbered": (ids([0, 2, 5, 6]), ids(range(4))),
    "rows counted by file": (ids([0, 1, 2, 0, 1]), ids([0, 1, 0, 1, 2])),
    "shifted ids": (ids([1, 2, 5, 9]), ids([2, 5, 9, 11])),
    "other ids": (ids(list("bac")), ids(list("xzy"))),
}


def series(index):
    return pd.Series(np.arange(len(index)), index)


def field(index):
    return xr.DataArray(np.arange(len(index)), {index.name: index})


def frame(index):
    """Return two partitions whose lengths Dask does not know."""
    whole = series(index)
    return dd.from_map(lambda part: part, [whole.iloc[:2], whole.iloc[2:]], meta=whole.iloc[:0])


KINDS = [(series, series), (field, field), (field, series), (frame, series), (frame, frame)]


def assert_read_by_position(*sources, **options):
    with dtd.DaskDataset(*sources, **options) as dataset:
        first, second = dataset[:]
    assert first.tolist() == second.tolist() == list(range(len(first)))


@pytest.mark.parametrize("case", REFUSED)
def test_labels_that_cannot_belong_together(case):
    own, theirs, message = REFUSED[case]
    for one, other in KINDS:
        for pair in (one(own), other(theirs)), (one(theirs), other(own)):
            with pytest.raises(ValueError, match=message):
                dtd.DaskDataset(*pair)
    assert_read_by_position(series(own), series(theirs).to_numpy())
    assert_read_by_position(field(own), field(theirs).data)
    assert_read_by_position(frame(own), frame(theirs).to_dask_array())


@pytest.mark.parametrize("case", PAIRED)
def test_labels_that_merely_differ(case):
    own, theirs = PAIRED[case]
    for one, other in KINDS:
        assert_read_by_position(one(own), other(theirs))
        assert_read_by_position(one(theirs), other(own))


@pytest.mark.parametrize("kinds", [(series, series), (field, field), (field, frame)])
def test_names_keep_their_labels(client, kinds):
    def publish(*indexes):
        data = [kind(index) for kind, index in zip(kinds, indexes, strict=True)]
        dtd.publish(dict(zip("xy", data, strict=True)), overwrite=True)
        return data

    for case in ("text", "gaps"):
        *indexes, message = REFUSED[case]
        _, y = publish(*indexes)
        for sources in ("x", "y"), ("x", y):
            with pytest.raises(ValueError, match=message):
                dtd.DaskDataset(*sources)
    publish(*PAIRED["a shift in steps"])
    assert_read_by_position("x", "y")


@pytest.mark.slow
def test_a_reader_without_xarray_and_pandas_compares_labels_too(client):
    dtd.publish({"x": field(ids(list("cabd"))), "y": field(ids(list("abcd")))})
    script = "import sys; sys.modules.update(xarray=None, pandas=None); import dask_torch_data as d"
    script += "; print(len(d.DaskDataset('x', 'x'))); d.DaskDataset('x', 'y')"
    env = {"DASK_SCHEDULER_ADDRESS": client.scheduler.address}
    result = run_python("-c", script, env=env, check=False)
    assert result.stdout == "4\n" and ORDER in result.stderr


def test_equal_labels_stay_on_the_workers(client, monkeypatch):
    index = ids([f"row {number}" for number in range(9)])
    dtd.publish({"x": dd.from_pandas(series(index), 2), "y": dd.from_pandas(series(index), 3)})
    monkeypatch.setattr(ChunkBackend, "index_of", None)
    assert_read_by_position("x", "y")


def test_partitions_that_are_loaded_to_be_measured(anywhere):
    own, theirs, message = REFUSED["text"]
    with pytest.raises(ValueError, match=message):
        dtd.DaskDataset(frame(own), frame(theirs), persist=False)
    assert_read_by_position(frame(own), frame(own), persist=False)


def test_other_labels_of_xarray():
    def by_sample(index):
        return xr.DataArray(np.arange(len(index)), {"time": ("sample", index)}, "sample")

    for kind, times in (field, NO_LEAP), (by_sample, DAYS):
        with pytest.raises(ValueError, match=GAPS):
            dtd.DaskDataset(kind(times.delete(3)), kind(times.delete(30)))
        assert_read_by_position(kind(times.delete(3)[:-1]), kind(times.delete(3)[1:]))


def test_other_indexes_of_pandas():
    pairs = pd.MultiIndex.from_product([["a", "b"], DAYS[:2]])
    for index in pairs, DAYS[:4].to_period(), pd.CategoricalIndex(list("abcd")):
        with pytest.raises(ValueError, match=ORDER):
            dtd.DaskDataset(series(index), series(index[[1, 0, 3, 2]]))
    lists = pd.Index([[1], [2, 3]], dtype=object, tupleize_cols=False)
    assert_read_by_position(series(lists), series(lists))


def test_an_index_and_a_categorical_are_bare_values():
    table = pd.DataFrame({"kind": pd.Categorical(list("abc"))}).iloc[[2, 0, 1]]
    assert len(dtd.DaskDataset(table, table.kind.array, pd.RangeIndex(3))) == 3


def test_the_remedies_work():
    own, theirs = (pd.Series(index.day, index) for index in REFUSED["gaps"][:2])
    assert np.array_equal(*dtd.DaskDataset(*own.align(theirs, join="inner", axis=0))[:])
    assert np.array_equal(*dtd.DaskDataset(*xr.align(own.to_xarray(), theirs.to_xarray()))[:])
    assert np.array_equal(*dtd.DaskDataset(own, own.sample(frac=1).sort_index())[:])


@pytest.mark.parametrize("kind", [series, field])
def test_windows_are_labelled_by_where_they_begin(kind):
    hours = pd.date_range("2020", periods=41 * 24, freq="h", name="time")
    by_day = dtd.windows(kind(hours[hours.day_of_year != 4]), 24, stride=24)
    assert len(dtd.DaskDataset(by_day, kind(DAYS.delete(3)))) == 40
    with pytest.raises(ValueError, match=GAPS):
        dtd.DaskDataset(by_day, kind(DAYS.delete(30)))

    past = dtd.windows(kind(WORKING), 5, stop=-1, stride=2)
    assert len(dtd.DaskDataset(past, kind(WORKING[5::2]))) == 28
    with pytest.raises(ValueError, match=GAPS):
        dtd.DaskDataset(*(dtd.windows(kind(DAYS.delete(n)), 5, gaps="ignore") for n in (3, 30)))


def test_grids_of_windows():
    def tiles(*shape, size=8):
        return dtd.windows(np.zeros(shape), (size,) * 2, stride=size)

    for own, theirs in [((32, 48), (48, 32)), ((8, 32), (32, 8))]:
        with pytest.raises(ValueError, match=r"one grid, but source 0 has \(\d, \d\) windows"):
            dtd.DaskDataset(tiles(*own), tiles(*theirs))
    in_time = dtd.windows(np.zeros((3, 32, 48)), (None, 8, 8), stride=8)
    assert len(dtd.DaskDataset(tiles(32, 48), tiles(16, 24, size=4), in_time, np.zeros(24))) == 24


TABLE = pd.DataFrame({"x": range(40), "y": range(40), "key": np.arange(40) * 7 % 40})
KEYS = pd.DataFrame({"key": range(40)})
SHUFFLES = {
    "shuffle": lambda table: table.shuffle("key", ignore_index=True),
    "set_index": lambda table: table.set_index("key"),
    "merge": lambda table: table.merge(dd.from_pandas(KEYS, 2), broadcast=False),
    "broadcast": lambda table: table.merge(dd.from_pandas(KEYS, 2), broadcast=True),
}


@pytest.mark.parametrize("step", SHUFFLES)
def test_a_shuffled_column_beside_its_frame(step, anywhere):
    table = dd.from_pandas(TABLE, 4)
    shuffled = SHUFFLES[step](table)
    for x in shuffled.x, shuffled[["x"]].to_dask_array():
        with pytest.raises(ValueError, match=f"{ORDER}|source 0 does not"):
            dtd.DaskDataset(table.y, x)
    assert np.array_equal(*dtd.DaskDataset(shuffled.x, shuffled.y)[:])


def test_a_shuffled_name_beside_its_frame(client):
    table = dd.from_pandas(TABLE, 4)
    dtd.publish({"x": SHUFFLES["merge"](table).x, "y": table.y})
    with pytest.raises(ValueError, match=r"'x' comes from a shuffle.* 'y' does not"):
        dtd.DaskDataset("x", "y")


def test_a_sorted_frame_beside_other_data_in_that_order(client):
    keys = dd.from_pandas(TABLE, 4).sort_values("key", ignore_index=True).key
    other = dd.from_pandas(KEYS, 3).key
    for partner in other, KEYS.key, other.persist().to_dask_array():
        assert_read_by_position(keys, partner)
    by_key = dd.from_pandas(TABLE.assign(copy=TABLE.key), 4).set_index("key")
    dtd.publish({"x": by_key["copy"], "y": dd.from_pandas(KEYS.key.rename_axis("key"), 3)})
    assert_read_by_position("x", "y")
