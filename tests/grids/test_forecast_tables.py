"""`forecast` of tables, against pandas' ``groupby``."""

import itertools
import pickle

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import dask_torch_data as dtd

CALENDARS = [
    pd.date_range("2030-03-25", periods=12, tz="Europe/Paris"),
    pd.bdate_range("2030-01-03", periods=12),
    pd.date_range("2030-01-31", periods=12, freq="ME"),
    pd.Index(range(12)),
]
offsets = st.lists(st.integers(-3, 3), min_size=1, max_size=3)


def table(days_of, calendar=CALENDARS[0]):
    frame = pd.DataFrame(
        [(shop, n) for shop, days in days_of.items() for n in days], columns=["shop", "n"]
    )
    return frame.assign(day=calendar[frame.n], sold=np.arange(len(frame), dtype="float32"))


def in_parts(frame, cuts):
    parts = [frame.iloc[a:b] for a, b in itertools.pairwise([0, *sorted(cuts), len(frame)])]
    return dd.from_map(lambda n: parts[n], range(len(parts)), meta=frame.iloc[:0])


def by_groupby(frame, inputs, targets, stride=1):
    """Return the positions of each row's own time, its inputs and its targets."""
    rows = []
    for _, series in frame.groupby("shop", sort=False):
        place = dict(zip(series.n, series.index, strict=True))
        valid = [n for n in place if all(n + one in place for one in inputs + targets)]
        valid = [n for n in valid if not (n - valid[0]) % stride]
        rows += [[place[n + one] for one in [0, *inputs, *targets]] for n in valid]
    assume(rows)
    return np.split(np.array(rows), [1, 1 + len(inputs)], axis=1)


@st.composite
def tables(draw):
    days = st.sets(st.integers(0, 11), max_size=12).map(lambda out: sorted({*range(12)} - out))
    days_of = draw(st.dictionaries(st.sampled_from("abc"), days, max_size=3))
    days_of["whole"] = range(12)
    order = draw(st.permutations(list(days_of)))
    frame = table({shop: days_of[shop] for shop in order}, draw(st.sampled_from(CALENDARS)))
    cuts = draw(st.none() | st.lists(st.integers(0, len(frame)), max_size=5))
    return frame, frame if cuts is None else in_parts(frame, cuts)


@settings(max_examples=40)
@given(tables(), offsets, offsets, st.integers(1, 3), st.booleans())
def test_rows_and_predictions_are_what_groupby_gives(frames, inputs, targets, stride, persist):
    frame, source = frames
    own, past, coming = by_groupby(frame, inputs, targets, stride)
    options = {"along": "day", "by": "shop", "variables": ["sold"], "stride": stride}
    made = dtd.forecast(source, inputs, targets, **options)
    with dtd.DaskDataset(made, persist=persist) as dataset:
        rows = dataset[:]
        order = dtd.DaskDistributedSampler(dataset, shuffle="block").generate_indices()
    assert sorted(order) == list(range(len(own)))
    assert list(rows["inputs"]) == list(frame) and list(rows["targets"]) == ["sold"]
    assert_array_equal(rows["inputs"]["sold"], past)
    assert_array_equal(rows["targets"]["sold"], coming)
    assert_array_equal(made.origins(slice(None)), own)

    result = made.stitch(da.from_array(rows["targets"]["sold"], (4, -1)))
    expected = frame.loc[own.repeat(len(targets)), ["shop", "day"]].reset_index(drop=True)
    expected["step"] = targets * len(own)
    expected["valid_time"] = frame.day.array[coming.ravel()]
    expected["sold"] = frame.sold.array[coming.ravel()]
    found = result.compute().reset_index(drop=True)
    pd.testing.assert_frame_equal(found.astype({"shop": object}), expected.astype({"shop": object}))
    assert found.dtypes.drop("shop").equals(result.dtypes.drop("shop"))
    coords = made.coords(slice(None, None, -1))
    assert_array_equal(coords["shop"], np.asarray(frame.shop)[own[::-1, 0]])
    assert_array_equal(coords["day"], np.asarray(frame.day)[own[::-1, 0]])
    assert_array_equal(coords["valid_time"], np.asarray(frame.day)[coming[::-1]])
    assert made.coords(0)["step"].tolist() == targets and not made.coords([])["day"].size


SALES = table({"a": range(6), "b": [0, 1, 3, 4, 5], "c": [2]})
NEXT = [[0, 1], [1, 2], [2, 3], [3, 4], [4, 5], [6, 7], [8, 9], [9, 10]]


def next_days(source, persist=None, **options):
    made = dtd.forecast(source, [0], ["1D"], **{"along": "day", "by": "shop", **options})
    with dtd.DaskDataset(made, persist=persist) as dataset:
        rows = [half["sold"] if isinstance(half, dict) else half for half in dataset[:].values()]
    return np.hstack(rows).tolist()


def test_times_and_series_of_other_kinds():
    assert next_days(SALES.set_index("day")) == NEXT
    assert next_days(SALES.set_index(["shop", "day"]).sold.rename("day")) == NEXT
    assert next_days(SALES.set_index(["shop", "day"]).sold) == NEXT
    assert next_days(SALES.astype({"shop": "category"}).assign(x=1), by=["x", "shop"]) == NEXT
    assert next_days(SALES.assign(day=SALES.day.dt.date)) == NEXT
    assert next_days(SALES.assign(day=SALES.day.dt.date.astype("date32[pyarrow]"))) == NEXT
    assert next_days(SALES.convert_dtypes(dtype_backend="pyarrow")) == NEXT
    assert next_days(dd.from_pandas(SALES[:6].set_index("day").sold, 2), by=None) == NEXT[:5]


@pytest.mark.filterwarnings("ignore:The inplace keyword")
def test_sorting_the_frame_in_place_later_changes_nothing():
    made = dtd.forecast(frame := SALES.copy(), [0], [1], along="day", by="shop")
    frame.sort_values("day", inplace=True)
    assert_array_equal(dtd.DaskDataset(made)[:]["targets"]["sold"], np.array(NEXT)[:, 1:])


def test_a_table_that_changes_after_its_times_were_read_is_refused():
    dropped = itertools.count()
    source = dd.from_map(lambda _: SALES[next(dropped) :], [0], meta=SALES[:0])
    with pytest.raises(ValueError, match=r"the same each time .* persist\(\)"):
        next_days(source)


@pytest.mark.parametrize(
    "source",
    [
        SALES.set_index(["shop", "day"]),
        SALES.set_index(["shop", "day"]).rename_axis([None, None]).sold,
        SALES[6:11].set_index(["shop", "day"]),
        SALES[6:11].set_index(SALES.day[6:11].dt.date),
    ],
)
def test_windows_find_times_in_levels_and_as_dates(source):
    with pytest.raises(ValueError, match="Use forecast"):
        dtd.windows(source, 2)
    assert dtd.windows(source.iloc[:2], 2).grid == (1,)


def test_on_a_cluster(client, tmp_path):
    in_parts(SALES, [2, 8]).to_parquet(tmp_path / "sales")
    stored = dd.read_parquet(tmp_path / "sales")
    dtd.publish("kept", stored)
    dtd.publish("lazy", stored, persist=False)
    assert next_days("kept") == next_days("lazy") == next_days(stored, persist=False) == NEXT
    resorted = dd.from_pandas(SALES.sample(frac=1), 3, sort=False).sort_values(["shop", "day"])
    assert next_days(resorted) == NEXT
    with pytest.raises(ValueError, match="Write the result to Parquet"):
        next_days(resorted, persist=False)

    made = dtd.forecast("kept", [0], ["1D"], along="day", by="shop")
    dataset = dtd.DaskDataset(made, with_index=True)
    with dataset, dtd.Writer(like=dataset, store=tmp_path / "rows.zarr") as writer:
        for batch in dtd.DaskDataLoader(writer.remaining, 3):
            writer.write(batch["index"], {"guess": batch["targets"]["sold"]})
    made.stitch(writer.result).to_parquet(tmp_path / "out")
    saved = pd.read_parquet(tmp_path / "out")
    both = saved.merge(SALES, left_on=["shop", "valid_time"], right_on=["shop", "day"])
    assert len(both) == len(NEXT) and both.guess.equals(both.sold)
    assert str(saved.day.dt.tz) == "Europe/Paris" and (saved.step == pd.Timedelta("1D")).all()
    assert_array_equal(made.mean(stored.sold), np.mean(NEXT, axis=1))

    dtd.publish("kept", SALES[:3], overwrite=True)
    assert len(dtd.DaskDataset(made)) == made.grid[0] == 2


def test_memory_goes_with_the_runs_and_not_with_the_rows(tmp_path):
    rows = np.arange(400_000)
    frame = pd.DataFrame({"shop": rows // 10_000, "day": rows % 10_000, "sold": 1.0})
    dd.from_pandas(frame, 7).to_parquet(tmp_path, write_index=False)
    made = dtd.forecast(dd.read_parquet(tmp_path), range(-27, 1), [7], along="day", by="shop")
    with dtd.DaskDataset(made, persist=False) as dataset:
        assert len(dataset) == 40 * (10_000 - 34)
        assert len(pickle.dumps((made, dataset))) < 200_000


@pytest.mark.parametrize("cuts", [None, [1, 2, 2, 3, 7], [6]])
@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (SALES.sort_values("day"), r"together, .*\(shop=a\).* sort_values\(\['shop', 'day'\]\)"),
        (SALES.iloc[[0, 2, 1, *range(3, 12)]], r"ascend, .*03-27.* followed by .*03-26"),
        (SALES.iloc[[0, 1, *range(1, 12)]], r"once, .* drop_duplicates\(\['shop', 'day'\]\)"),
        (SALES.assign(day=SALES.day.where(SALES.n != 3)), r"day=NaT.* dropna"),
        (SALES.assign(shop=SALES.shop.where(SALES.n != 3)), "dropna"),
        (SALES.astype({"day": str}), "to_datetime"),
        (SALES[:0], "none of the 0 times"),
    ],
)
def test_flawed_series_are_refused(frame, message, cuts):
    with pytest.raises(ValueError, match=message):
        next_days(frame if cuts is None else in_parts(frame, [min(n, len(frame)) for n in cuts]))


def test_misuse():
    with pytest.raises(ValueError, match="name those columns in by"):
        next_days(SALES, by=None)
    with pytest.raises(ValueError, match=r"by must be among .* 'store'"):
        next_days(SALES, by="store")
    with pytest.raises(ValueError, match="by must be among"):
        next_days(SALES, by="day")
    with pytest.raises(ValueError, match="rename_axis"):
        next_days(SALES.sold, by=None)
    with pytest.raises(TypeError, match="is a table"):
        next_days(SALES, size={"shop": 1})
    made = dtd.forecast(SALES, [0], [1], along="day", by="shop")
    with pytest.raises(ValueError, match="as a dict"):
        made.stitch(np.ones((8, 1, 3)))
    with pytest.raises(TypeError, match="Leave dims out"):
        made.stitch(np.ones((8, 1)), dims=["step"])
    with pytest.raises(ValueError, match="distinct columns"):
        made.stitch({"day": np.ones((8, 1))})
