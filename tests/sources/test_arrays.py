"""Dtypes, layouts, unknown chunk sizes, sparse matrices and xarray."""

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import sparse
import torch
import xarray as xr
from torch.utils.data import DataLoader

import dask_torch_data as dtd
from tests.support.oracle import array_of, assert_same, collated, loaded, objects, via_rows

persists = pytest.mark.parametrize("persist", [None, False])

DTYPES = [*"?bBhHiIlLqQefdgFDG", "U3", "S3", "V8", "M8[D]", "M8[ns]", "m8[s]", "i2,(2,)f4"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_in_both_byte_orders(dtype):
    for order in "<>":
        for shape in [(6,), (3, 2)]:
            values = np.arange(6).reshape(shape).astype(np.dtype(dtype).newbyteorder(order))
            dataset = dtd.DaskDataset(da.from_array(values, 2))
            assert_same(dataset[::-1], (values[::-1],))
            assert_same(loaded(dataset), collated((values,)))
            assert_same(loaded(dataset, collate_fn=via_rows), collated((values,)))


@persists
@pytest.mark.skipif(not hasattr(np.dtypes, "StringDType"), reason="needs NumPy 2")
def test_variable_width_strings(persist):
    values = np.array(["a" * 40, None, ""], np.dtypes.StringDType(na_object=None))
    dataset = dtd.DaskDataset(da.from_array(values, 2), persist=persist)
    assert loaded(dataset) == [("a" * 40, None, "")]


LAYOUTS = {
    "fortran": np.asfortranarray,
    "strided": lambda chunk: np.repeat(chunk, 2, axis=1)[:, ::2],
    "reversed": lambda chunk: chunk[::-1].copy()[::-1],
    "broadcast": lambda chunk: np.broadcast_to(chunk[:, :1], chunk.shape),
    "read-only": lambda chunk: np.frombuffer(chunk.tobytes(), chunk.dtype).reshape(chunk.shape),
    "unaligned": lambda chunk: np.ndarray(chunk.shape, chunk.dtype, b"-" + chunk.tobytes(), 1),
    "subclass": lambda chunk: chunk.view(np.matrix),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout(client, layout):
    values = [np.arange(6.0).repeat(width).reshape(6, width) for width in (3, 1100)]
    arrays = [da.from_array(one, (4, -1)).map_blocks(LAYOUTS[layout], meta=one) for one in values]
    patches = dtd.windows(arrays[0], (1, 2), stride=(1, 2))
    with dtd.DaskDataset(*arrays, patches) as dataset:
        expected = (*values, values[0][:, None, :2])
        assert_same(dataset[::-1], tuple(one[::-1] for one in expected))
        assert all(one.flags.writeable for one in dataset[1])


def test_rows_with_no_elements_and_arrays_with_no_rows():
    assert_same(loaded(dtd.DaskDataset(da.ones((4, 0), chunks=2))), [torch.ones(4, 0).double()])
    assert_same(dtd.DaskDataset(da.ones((0, 3)))[:], (np.ones((0, 3)),))


def test_persisted_chunks_keep_their_own_dtype():
    big = np.array([2**53 + 1, 7])
    assert_same(dtd.DaskDataset(array_of(big, big, dtype="float32"))[:2], (big,))
    mixed = dtd.DaskDataset(array_of(np.array([1], "int8"), big, dtype="int8"))
    assert_same(mixed[[0]], (np.array([1]),))
    words = dtd.DaskDataset(array_of(np.array(["a"]), np.array(["longer"])))
    assert words[:][0].tolist() == ["a", "longer"]


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        (np.array([0.5]), np.array([2**53 + 1])),
        (np.array([0.5], "f4"), np.array([0.1])),
        (np.array([1], "u1"), np.array([-1], "i1")),
        (np.array([1], "i8"), np.array([2**63], "u8")),
        (np.array([1]), np.array([1.5])),
        (np.array([1.0]), np.array([1j])),
        (np.array([True]), np.array([2])),
        (np.array([1]), np.array(["1"])),
        (np.array([1]), np.array([1], "M8[ns]")),
        (np.array(["a"]), np.array(["longer"])),
        (np.array([1], "M8[s]"), np.array([1], "M8[ms]")),
    ],
    ids=str,
)
def test_on_demand_chunks_take_the_declared_dtype_only_if_no_value_changes(good, bad):
    dataset = dtd.DaskDataset({"x": array_of(good, bad)}, persist=False)
    assert_same(dataset[[0]], {"x": good})
    with pytest.raises(ValueError, match=r"source 'x' is read as .* astype"):
        dataset[1]


def test_on_demand_chunks_are_cast_where_that_is_exact():
    dataset = dtd.DaskDataset(array_of(np.array([1, 2], "i1"), dtype=">f4"), persist=False)
    assert_same(dataset[:], (np.array([1, 2], ">f4"),))


@persists
@pytest.mark.parametrize(
    ("dtype", "mark"), [("f4", np.nan), ("c8", np.nan), ("M8[s]", "NaT"), ("U1", None), ("O", None)]
)
def test_masked_values_read_as_missing(persist, dtype, mark):
    values = np.ma.MaskedArray(np.arange(4).astype(dtype), [0, 0, 0, 1])
    expected = np.array([*values.data[:3], mark], object if mark is None else dtype)
    dataset = dtd.DaskDataset(da.from_array(values, 2), persist=persist)
    assert_same(dataset[:], (expected,))


@persists
def test_a_masked_integer_is_an_error_for_its_own_row(persist):
    values = da.ma.masked_equal(da.arange(6, chunks=4), 2)
    dataset = dtd.DaskDataset({"count": values}, persist=persist)
    assert dataset[[1, 3]]["count"].tolist() == [1, 3]
    batches = iter(DataLoader(dataset, 2, sampler=dtd.PrefetchSampler(range(6), dataset)))
    assert next(batches)["count"].tolist() == [0, 1]
    with pytest.raises(ValueError, match=r"'count' has a missing value.* dask.array.ma.filled"):
        next(batches)


@pytest.mark.parametrize("collate_fn", [None, via_rows])
@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.array(["NaT"], "M8[s]"), "has a missing time.*fillna"),
        (np.array(["2500-01-01"], "M8[D]"), "nanoseconds cannot hold.*batch_transform"),
        (np.array([1], "M8[ps]"), "nanoseconds cannot hold"),
        (np.array([1], "m8[M]"), "nanoseconds cannot hold"),
        pytest.param(
            1 + np.array([np.finfo("g").eps]),
            "no torch type holds.*astype",
            marks=pytest.mark.skipif(np.dtype("g").itemsize == 8, reason="no long double"),
        ),
    ],
)
def test_values_that_no_tensor_holds(values, message, collate_fn):
    dataset = dtd.DaskDataset({"when": values})
    assert_same(dataset[:], {"when": values})
    with pytest.raises(ValueError, match=f"Column 'when' .*{message}"):
        loaded(dataset, collate_fn=collate_fn)


def test_objects_stay_a_sequence_even_when_a_batch_of_them_is_alike():
    dataset = dtd.DaskDataset(objects(1, 2, "three"))
    for collate_fn in (None, via_rows):
        assert list(DataLoader(dataset, 2, collate_fn=collate_fn)) == [[(1, 2)], [("three",)]]


def test_unknown_chunk_sizes_cost_one_computation(client, tmp_path):
    def logged(chunk, log=tmp_path / "log"):
        with log.open("a") as file:
            print(chunk[0], file=file)
        return chunk

    x = da.arange(40, chunks=10).map_blocks(logged, meta=np.empty(0, int))
    with dtd.DaskDataset(x[x % 3 == 0], (2 * x)[x % 3 == 0]) as dataset:
        assert_same(dataset[:], (np.arange(0, 40, 3), np.arange(0, 80, 6)))
    assert sorted((tmp_path / "log").read_text().split()) == ["0", "10", "20", "30"]


def test_a_chunk_of_the_wrong_shape_is_refused():
    short = da.arange(8, chunks=4).map_blocks(lambda chunk: chunk[:3])
    with pytest.raises(ValueError, match=r"chunk \(0,\) of source 0 has \(3,\), not \(4,\)"):
        dtd.DaskDataset(short)


def test_sparse_rows_are_never_made_dense(client):
    width = 2**40  # a single dense row would take terabytes

    def chunk(block):
        places = (np.arange(len(block)), block * 2**33)
        return scipy.sparse.csr_array((block + 1.0, places), (len(block), width))

    matrix = da.arange(100, chunks=30).map_blocks(
        chunk, new_axis=1, chunks=((30, 30, 30, 10), (width,)), meta=scipy.sparse.csr_array((0, 0))
    )
    for persist in (None, False):
        with dtd.DaskDataset(matrix, persist=persist) as dataset:
            [(batch,)] = DataLoader(dataset, batch_sampler=[[99, 1]])
            assert batch.shape == (2, width)
            assert batch.col_indices().tolist() == [99 * 2**33, 2**33]
            assert batch.values().tolist() == [100, 2]
            assert dataset.stats().bytes_fetched < 2000


def test_repeated_and_unsorted_sparse_entries_make_a_valid_tensor():
    matrix = scipy.sparse.csr_array(([1.0, 2.0, 4.0], [2, 0, 2], [0, 3]), (1, 3))
    (batch,) = loaded(dtd.DaskDataset(matrix))
    assert (batch.col_indices().tolist(), batch.values().tolist()) == ([0, 2], [2, 5])
    assert matrix.nnz == 3


def test_other_sparse_formats():
    eye = np.eye(3)
    for matrix in (sparse.GCXS.from_numpy(eye), scipy.sparse.lil_array(eye), torch.tensor(eye)):
        source = matrix.to_sparse() if torch.is_tensor(matrix) else matrix
        assert_same(dtd.DaskDataset(source)[:], (scipy.sparse.csr_array(eye),))


@persists
@pytest.mark.parametrize(("shape", "fill"), [((4, 2, 2), 0.0), ((4,), 0.0), ((4, 2), np.nan)])
def test_sparse_arrays_that_csr_cannot_hold_are_refused(shape, fill, persist):
    array = da.from_array(sparse.full(shape, fill), 2, asarray=False)
    with pytest.raises(TypeError, match=r"source 0 has a sparse array that is not 2-d"):
        dtd.DaskDataset(array, persist=persist)


def weather():
    grid = np.arange(16.0).reshape(4, 4)
    variables = {"rain": (("time", "x"), grid), "wind": ("time", -grid[:, 0])}
    return xr.Dataset(variables, {"time": [5, 3, 9, 1]})


def test_an_xarray_dataset_is_a_mapping_of_its_variables():
    expected = {name: variable.values[[3, 0]] for name, variable in weather().items()}
    assert_same(dtd.DaskDataset(weather())[[3, 0]], expected)
    assert_same(dtd.DaskDataset(weather().chunk(time=3))[[3, 0]], expected)
    assert_same(dtd.DaskDataset(weather().time)[:], (np.array([5, 3, 9, 1]),))


def test_variables_with_rows_along_different_dimensions_are_refused():
    data = weather()
    with pytest.raises(ValueError, match=r"'rain' starts with 'x' .*'time'.*transpose"):
        dtd.DaskDataset(data.assign(rain=data.rain.T))
    with pytest.raises(ValueError, match="transpose"):
        dtd.DaskDataset(dtd.windows(data.wind, 2), dtd.windows(data.rain.T, 2))
    assert len(dtd.DaskDataset(data.rain, data.wind.rename(time="step"))) == 4


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ([1, 2], TypeError, "is a list.*numpy.asarray"),
        (da.ones(3).sum(), ValueError, "0-d"),
        (torch.ones(2, dtype=torch.bfloat16), TypeError, r"bfloat16.*\.float\(\)"),
        (dtd.windows(weather(), 2), TypeError, "is a Dataset.*one of its values"),
    ],
)
def test_other_inputs_are_refused(source, error, message):
    with pytest.raises(error, match=message):
        dtd.DaskDataset(source)
