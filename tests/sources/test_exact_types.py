"""No value changes, and a column's type does not depend on the rows that a batch holds."""

import datetime
import decimal
import itertools

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import scipy.sparse
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_torch_data as dtd
from tests.support.oracle import assert_same, collated, cut, frame_of, objects

BIG = 2**53 + 1
INT = pa.int64()
DAY, PRICE = datetime.date(2020, 1, 2), decimal.Decimal("1.10")
CUBES = np.arange(72, dtype="f4").reshape(3, 2, 3, 4)
LISTS = [[BIG, 2], [], [3]]
RAGGED = objects(*(np.array(one, "i8") for one in LISTS))
WORDS = ["a" * 20, None, ""]


def series(array):
    return pd.Series(pd.arrays.ArrowExtensionArray(array))


def same(values, kind):
    return pa.array(values, kind), objects(*values)


def tensors(values, permutation=None):
    kind = pa.fixed_shape_tensor(pa.float32(), values.shape[1:], permutation=permutation)
    storage = pa.FixedSizeListArray.from_arrays(values.ravel(), values[0].size)
    return pa.ExtensionArray.from_storage(kind, storage)


ARROW = {
    "null": same([None] * 3, pa.null()),
    "half": (pa.array(np.float16([1, 2, 3])), np.float16([1, 2, 3])),
    "date": (pa.array([DAY, None, DAY]), np.array([DAY, None, DAY], "M8[D]")),
    "date64": (pa.array([DAY] * 3, pa.date64()), np.array([DAY] * 3, "M8[ms]")),
    "duration": (pa.array([BIG, None, 1], pa.duration("ns")), np.array([BIG, None, 1], "m8[ns]")),
    "time": same([datetime.time(1, 2, 3, 4), None, datetime.time()], pa.time64("ns")),
    "interval": (
        pa.array([(1, 2, BIG), None, (1, 2, BIG)], pa.month_day_nano_interval()),
        objects(*[{"months": 1, "days": 2, "nanoseconds": BIG}, None] * 2)[:3],
    ),
    "decimal": same([PRICE, None, -PRICE], pa.decimal256(50, 2)),
    "fixed bytes": same([b"a\0", b"cd", None], pa.binary(2)),
    "string view": same(WORDS, pa.string_view()),
    "binary view": same([b"\0" * 20, None, b""], pa.binary_view()),
    "large list": (pa.array(LISTS, pa.large_list(INT)), RAGGED),
    "list view": (pa.array(LISTS, pa.list_view(INT)), RAGGED),
    "large list view": (pa.array(LISTS, pa.large_list_view(INT)), RAGGED),
    "views out of order": (
        pa.ListViewArray.from_arrays([2, 1, 1], [2, 0, 1], [0, 3, BIG, 2]),
        RAGGED,
    ),
    "list of codes": (pa.array(LISTS, pa.list_(pa.dictionary(pa.int8(), INT))), RAGGED),
    "codes of lists": (pa.DictionaryArray.from_arrays([2, 1, 0], pa.array(LISTS[::-1])), RAGGED),
    "codes of views": (
        pa.DictionaryArray.from_arrays([1, None, 0], pa.array(["", "a" * 20], pa.string_view())),
        objects(*WORDS),
    ),
    "list of text": same([[], WORDS, None], pa.list_(pa.string_view())),
    "empty lists of text": same([[]] * 3, pa.list_(pa.string())),
    "pairs of text": same([["a", None], None, ["b", "c"]], pa.list_(pa.string_view(), 2)),
    "struct": same(
        [{"id": BIG, "tags": ["a"]}, None, {"id": None, "tags": []}],
        pa.struct({"id": INT, "tags": pa.list_view(pa.string_view())}),
    ),
    "list of structs": same([[{"id": BIG}, {"id": None}], [], None], None),
    "map": same([[(BIG, 0.5)], [], [(1, 2.0)]], pa.map_(INT, pa.float64())),
    "map of views": same([[("a", "b")], None, []], pa.map_(pa.string(), pa.string_view())),
    "runs": (pc.run_end_encode(pa.array([BIG, BIG, 1])), np.array([BIG, BIG, 1])),
    "runs of text": (pc.run_end_encode(pa.array(["a", None, None])), objects("a", None, None)),
    "union": (
        pa.UnionArray.from_sparse(
            pa.array([0, 1, 0], pa.int8()), [pa.array([BIG, 0, 3]), pa.array([0.5] * 3)]
        ),
        objects(BIG, 0.5, 3),
    ),
    "tensor": (tensors(CUBES), CUBES),
    "permuted tensor": (tensors(CUBES, [2, 1, 0]), CUBES.transpose(0, 3, 2, 1)),
    "tensor with a gap": (
        tensors(CUBES).take(pa.array([0, None, 2])),
        np.where(CUBES // 24 == 1, np.float32("nan"), CUBES),
    ),
    "list of tensors": (
        pa.ListArray.from_arrays([0, 2, 2, 3], tensors(CUBES)),
        objects(CUBES[:2], CUBES[:0], CUBES[2:]),
    ),
}
if hasattr(pa, "bool8"):
    flags = pa.ExtensionArray.from_storage(pa.bool8(), pa.array([0, 1, 2], pa.int8()))
    ARROW["bool8"] = flags, np.array([False, True, True])
    ARROW["json"] = same(["{}", None, "1"], pa.json_())


@pytest.mark.parametrize("name", ARROW)
def test_arrow_types(name):
    stored, expected = ARROW[name]
    column = series(stored)
    in_pieces = series(pa.chunked_array([stored[:1], stored[1:]]))
    parts = frame_of(*cut(column, [0, 1, 1, 1]))
    for source, persist in (in_pieces, None), (parts, None), (parts, False):
        dataset = dtd.DaskDataset(source, persist=persist)
        for rows in [2, 0, 1], [1], []:
            assert_same(dataset[rows], (expected[rows],))
    assert dtd.DaskDataset(column[:0])[:][0].dtype == expected.dtype


def test_arrow_types_on_a_cluster(client):
    columns = {name: series(stored) for name, (stored, _) in ARROW.items()}
    expected = {name: rows for name, (_, rows) in ARROW.items()}
    with dtd.DaskDataset({name: frame_of(one, one) for name, one in columns.items()}) as dataset:
        assert_same(dataset[[3, 1, 5]], expected)


UNREADABLE = [
    pa.array([1, 1001], pa.time64("ns")),
    pa.array([{"at": 1}] * 2, pa.struct({"at": pa.time64("ns")})),
    pa.StructArray.from_arrays([pa.array([0, 2**30], pa.date32())], ["day"]),
    pa.StructArray.from_arrays([pa.array([1, 2])] * 2, ["twice", "twice"]),
    tensors(CUBES[:2], [2, 0, 1]),
]


@pytest.mark.parametrize("persist", [None, False])
@pytest.mark.parametrize("stored", UNREADABLE, ids=lambda stored: str(stored.type))
def test_a_column_with_no_exact_form_is_refused_at_once_by_name(stored, persist):
    table = frame_of(*cut(pd.DataFrame({"fine": [1, 2], "odd": series(stored)}), [1, 1]))
    for source in table, dtd.map_rows(table, len), dtd.windows(table, 1):
        with pytest.raises(TypeError, match=r"column 'odd' of .* 0 has unreadable .*astype"):
            dtd.DaskDataset(source, persist=persist)


def test_the_other_columns_of_a_published_table_can_be_read(client):
    dtd.publish("table", pd.DataFrame({"fine": [1, 2], "odd": series(UNREADABLE[0])}))
    assert dtd.DaskDataset.from_table("table", ["fine"])[:]["fine"].tolist() == [1, 2]
    with pytest.raises(TypeError, match="column 'odd' of 'table'"):
        dtd.DaskDataset.from_table("table")
    converted = dtd.named_dataframe("table")["odd"].astype("int64[pyarrow]")
    assert dtd.DaskDataset(converted)[:][0].tolist() == [1, 1001]


def stored_as(form, rows):
    """Return arrays of int64 as one kind of column."""
    if form == "arrays":
        return pd.Series(objects(*rows))
    if form == "lists":
        return pd.Series(objects(*(row.tolist() for row in rows)))
    kind = INT
    for size in rows[0].shape[:0:-1]:
        kind = pa.list_(kind, size if form == "fixed" else -1)
    array = pa.array(
        [row.tolist() for row in rows], (pa.list_view if form == "views" else pa.list_)(kind)
    )
    return array.to_pandas() if form == "parquet" else series(array)


@settings(max_examples=150)
@given(
    st.data(),
    st.lists(st.integers(0, 2), min_size=1, max_size=6).filter(any),
    st.sampled_from([(), (1,), (4,), (2, 3)]),
    st.sampled_from([None, False]),
    st.sampled_from([None, -1]),
)
def test_lists_have_one_type_in_every_batch(data, lengths, inner, persist, padding):
    rows = [np.full((length, *inner), BIG + number) for number, length in enumerate(lengths)]
    borders = [0, *sorted(data.draw(st.lists(st.integers(0, len(rows)), max_size=3))), len(rows)]
    forms = st.sampled_from(["arrays", "lists", "arrow", "fixed", "views", "parquet"])
    parts = [stored_as(data.draw(forms), rows)[a:b] for a, b in itertools.pairwise(borders)]
    dataset = dtd.DaskDataset(frame_of(*parts), persist=persist, padding=padding)
    is_even = len(set(lengths)) == 1
    whole = np.array(rows) if is_even else objects(*rows)
    for picks in data.draw(st.lists(st.integers(0, len(rows) - 1), min_size=1, max_size=4)), []:
        expected = whole[picks]
        if padding and not is_even:
            expected = np.full((len(picks), max(map(len, expected), default=0), *inner), -1)
            for place, pick in enumerate(picks):
                expected[place, : lengths[pick]] = rows[pick]
        assert_same(dataset[picks], (expected,))
        if picks:
            assert_same(dataset[picks[0]], (rows[picks[0]],))
            (batch,) = dtd.DaskDataLoader(dataset, batch_sampler=[picks])
            assert_same(batch, collated((expected,)))


@pytest.mark.parametrize("values", [[], [None], [[]]])
def test_a_type_says_what_no_value_shows(values):
    column = series(pa.array(values, pa.list_(pa.list_(pa.float32(), 4))))
    assert_same(dtd.DaskDataset(column, padding=0)[[]], (np.empty((0, 0, 4), "f4"),))


@pytest.mark.parametrize("padding", [None, 0])
@pytest.mark.parametrize("inner", [(), (2,)])
def test_lists_keep_their_byte_order(anywhere, inner, padding):
    rows = objects(*(np.ones((length, *inner), ">i4")[::2] for length in (5, 0, 3)))
    with dtd.DaskDataset(rows, padding=padding) as dataset:
        for picks in [0, 2], [1], [1, 2]:
            assert {row.dtype.str for row in dataset[picks][0]} == {">i4"}


@pytest.mark.parametrize("persist", [None, False])
@pytest.mark.parametrize(
    ("present", "expected"),
    [
        (pd.Series(["a"]), objects("a", None, None)),
        (pd.Series([[0.5]]), np.array([[0.5], [np.nan], [np.nan]])),
        (pd.Series(np.array([1], "M8[s]")), np.array([1, None, None], "M8[s]")),
        (pd.Series([0.5]), np.array([0.5, np.nan, np.nan])),
    ],
)
def test_a_partition_of_nothing_but_nan_does_not_change_the_type(present, expected, persist):
    dataset = dtd.DaskDataset(frame_of(present, pd.Series([np.nan] * 2)), persist=persist)
    assert_same(dataset[:], (expected,))


def test_sparse_integers_of_pandas_are_not_made_floats():
    column = pd.arrays.SparseArray(objects(BIG, 1, np.nan), dtype=pd.SparseDtype(int, np.nan))
    dataset = dtd.DaskDataset(pd.Series(column))
    assert_same(dataset[:2], (np.array([BIG, 1]),))
    with pytest.raises(ValueError, match="has a missing value"):
        dataset[2]


@pytest.mark.parametrize(
    "row", [objects(np.array([BIG]), np.array([0.5])), [np.array([BIG]), [0.5]], [[BIG], [1j]]]
)
def test_integers_are_not_rounded_inside_a_nested_list(row):
    with pytest.raises(ValueError, match="that this would change"):
        dtd.DaskDataset(objects(row))[0]


NUMBERS = st.sampled_from(
    [True, 3, BIG, -BIG, 2**63 + 1, 0.1, 1j, np.float32(0.5), np.int32(2**24 + 1), np.uint8(7)]
)


def made_by(how, values):
    """Return a dataset whose rows a function makes."""
    numbers = da.arange(len(values), chunks=1)
    if how == "map_rows":
        return dtd.DaskDataset(dtd.map_rows(numbers, values.__getitem__))
    return dtd.DaskDataset(numbers, transform=lambda row: (values[row[0]],))


@given(st.lists(NUMBERS, min_size=1, max_size=3), st.sampled_from(["map_rows", "transform"]))
def test_results_are_joined_exactly_or_refused(values, how):
    exact = [np.asarray(value).item() for value in values]
    joined = np.stack(list(map(np.asarray, values)))
    if joined.tolist() == exact:
        assert_same(made_by(how, values)[:], (joined,))
    else:
        with pytest.raises(ValueError, match=r"would be changed.*one dtype for all rows"):
            made_by(how, values)[:]


@pytest.mark.parametrize(
    "values",
    [
        [torch.tensor([2**24 + 1]), torch.tensor([0.5])],
        [scipy.sparse.csr_array([[BIG]]), scipy.sparse.csr_array([[0.5]])],
        [np.array(["2500"], "M8[Y]"), np.array([1], "M8[ns]")],
    ],
)
def test_other_transformed_rows_are_not_rounded(values):
    with pytest.raises(ValueError, match="would be changed"):
        made_by("transform", values)[:]


@pytest.mark.parametrize("how", ["map_rows", "transform"])
def test_numbers_do_not_become_text(how):
    for values in [1, "a"], [np.array([1]), np.array(["a"])]:
        (batch,) = made_by(how, values)[:]
        assert [np.asarray(one).item() for one in batch] == [1, "a"]


@pytest.mark.parametrize("result", [[BIG, 0.5], [1, "a"], [b"a\0"]])
def test_a_list_from_map_rows_is_not_changed_to_become_an_array(result):
    with pytest.raises(dtd.DaskTorchDataError, match=r"would be changed.*fields of a tuple"):
        made_by("map_rows", [result])[0]


@pytest.mark.parametrize("how", ["map_rows", "transform"])
@pytest.mark.parametrize("width", [2, 5000])
def test_results_keep_their_byte_order(anywhere, how, width):
    rows = np.arange(4 * width).reshape(4, width).astype(">f4")
    with made_by(how, [np.ascontiguousarray(row) for row in rows]) as dataset:
        assert_same(dataset[:], (rows,))


def test_results_from_different_workers_are_not_rounded(client):
    with made_by("map_rows", [BIG, 0.5, 0.5, 0.5]) as dataset:
        assert dataset[0] == (BIG,)
        with pytest.raises(ValueError, match="would be changed"):
            list(dtd.DaskDataLoader(dataset, 4))


def test_no_results_have_the_type_of_results(anywhere):
    def function(row, rng):
        return {"x": rng.random(3, "f4")}

    with dtd.DaskDataset(dtd.map_rows(da.arange(4, chunks=2), function)) as dataset:
        assert_same(dataset[[]], ({"x": np.empty((0, 3), "f4")},))
