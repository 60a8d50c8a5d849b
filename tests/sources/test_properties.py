"""Any chunking and any rows, against NumPy, pandas and SciPy. No cluster: the path is the same."""

import itertools

import dask.array as da
import numpy as np
import pandas as pd
import scipy.sparse
import sparse
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from numpy.lib.stride_tricks import sliding_window_view
from torch.utils.data import DataLoader

import dask_torch_data as dtd
from tests.support.oracle import assert_same, collated, cut, frame_of, objects, pick, windows_of

persists = st.sampled_from([None, False])


def sizes(length):
    """Chunk sizes along one axis, which may be uneven or 0."""
    borders = st.lists(st.integers(0, length), max_size=3).map(lambda b: [0, *sorted(b), length])
    return borders.map(lambda b: tuple(stop - start for start, stop in itertools.pairwise(b)))


def chunked(data, values):
    return da.from_array(values, tuple(data.draw(sizes(length)) for length in values.shape))


def check(data, source, whole, length, *, collate=True):
    with dtd.DaskDataset(source, persist=data.draw(persists)) as dataset:
        assert len(dataset) == length
        rows = data.draw(st.lists(st.integers(-length, length - 1), min_size=1, max_size=12))
        for index in (rows, rows[0], data.draw(st.slices(length))):
            assert_same(dataset[index], (pick(whole, index),))
        if collate:
            (batch,) = DataLoader(dataset, batch_sampler=[rows])
            assert_same(batch, collated((pick(whole, rows),)))


@given(st.data(), npst.arrays(npst.nested_dtypes(max_leaves=3), npst.array_shapes(max_side=6)))
def test_arrays(data, values):
    check(data, chunked(data, values), values, len(values), collate=False)


@given(st.data(), npst.arrays(bool, st.integers(1, 20)).filter(np.any))
def test_unknown_chunk_sizes(data, kept):
    values = np.arange(3 * len(kept)).reshape(-1, 3)
    array = da.from_array(values, (data.draw(st.integers(1, 6)), 2))
    check(data, array[da.from_array(kept, array.chunks[:1])], values[kept], int(kept.sum()))


@given(
    st.data(),
    npst.arrays(
        int, npst.array_shapes(min_dims=2, max_dims=2, max_side=8), elements=st.integers(-5, 9)
    ),
    st.sampled_from(["bool", "int8", "int64", "float32", "complex64"]),
    st.sampled_from(
        [
            scipy.sparse.csr_array,
            scipy.sparse.csc_matrix,
            # Dask declares chunks to be dense if they cannot be sliced, as in older SciPy.
            *([scipy.sparse.coo_array] if hasattr(scipy.sparse.coo_array, "__getitem__") else []),
            sparse.COO.from_numpy,
        ]
    ),
)
def test_sparse_matrices(data, numbers, dtype, convert):
    dense = numbers.clip(0).astype(dtype)
    source = chunked(data, dense).map_blocks(convert, meta=convert(dense[:1]))
    check(data, source, scipy.sparse.csr_array(dense), len(dense))


COLUMNS = st.sampled_from(
    [
        (st.integers(-(2**63), 2**63 - 1), ["int64", "Int64", "int64[pyarrow]"], "int64"),
        (st.integers(0, 2**64 - 1), ["uint64", "UInt64", "uint64[pyarrow]"], "uint64"),
        (st.booleans(), ["bool", "boolean", "bool[pyarrow]"], "bool"),
        (st.none() | st.floats(width=32), ["float32", "Float32", "float32[pyarrow]"], "float32"),
        (st.none() | st.text("abé", max_size=2), [object, "str", "string", "category"], object),
    ]
)


@given(st.data(), st.integers(1, 12), st.lists(COLUMNS, min_size=1, max_size=3))
def test_frames(data, length, columns):
    whole, dtypes = {}, {}
    for label, (elements, choices, read_as) in enumerate(columns):
        values = data.draw(st.lists(elements, min_size=length, max_size=length).filter(has_a_value))
        whole[label], dtypes[label] = np.array(values, read_as), data.draw(st.sampled_from(choices))
    frame = pd.DataFrame(whole, index=np.arange(length) % 3)
    partitions = [part.astype(dtypes) for part in cut(frame, data.draw(sizes(length)))]
    check(data, frame_of(*partitions), whole, length)


def has_a_value(values):
    return any(value is not None for value in values)


@given(st.data(), st.lists(st.lists(st.integers(0, 2**62), max_size=2), min_size=1).filter(any))
def test_lists(data, lists):
    arrays = [np.array(values, "int64") for values in lists]
    whole = np.array(arrays) if len(set(map(len, lists))) == 1 else objects(*arrays)
    series = pd.Series(lists, dtype=object)
    check(data, frame_of(*cut(series, data.draw(sizes(len(lists))))), whole, len(lists))


@given(st.data(), npst.array_shapes(max_side=9), st.sampled_from(["i2", ">f8", object]))
def test_patches(data, shape, dtype):
    values = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    start = data.draw(st.integers(0, shape[0] - 1))
    stop = data.draw(st.sampled_from([None, *range(start + 1 - shape[0], 0)]))
    used = values[start:stop]
    axes = range(data.draw(st.integers(1, len(shape))))
    stride, dilation = (tuple(data.draw(st.integers(1, 3)) for _ in axes) for _ in range(2))
    most = [-(-used.shape[axis] // dilation[axis]) for axis in axes]
    size = tuple(data.draw(st.none() | st.integers(1, most[axis])) for axis in axes)

    reach = [((size[axis] or most[axis]) - 1) * dilation[axis] + 1 for axis in axes]
    view = sliding_window_view(used, (*reach, *used.shape[len(axes) :]))
    view = view[tuple(slice(None, None, step) for step in stride)]
    view = view.reshape(-1, *view.shape[len(shape) :])
    whole = view[:, *(slice(None, None, step) for step in dilation)]
    options = {"stride": stride, "dilation": dilation, "start": start, "stop": stop}
    check(data, dtd.windows(chunked(data, values), size, **options), whole, len(whole))


@given(st.data(), st.integers(1, 45), st.integers(1, 5), st.integers(1, 2), st.booleans())
def test_time_windows(data, size, stride, dilation, as_series):
    values = np.arange(100)
    source = chunked(data, values)
    if as_series:
        source = frame_of(*cut(pd.Series(values), source.chunks[0]))
    whole = windows_of(values, size, stride, dilation)
    check(data, dtd.windows(source, size, stride=stride, dilation=dilation), whole, len(whole))
