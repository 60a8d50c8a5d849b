"""What reads should give, worked out with NumPy, pandas and SciPy alone."""

import itertools
import operator

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import scipy.sparse
import torch
from torch.utils.data import DataLoader, default_collate


def objects(*values):
    return np.fromiter(values, object, len(values))


def array_of(*chunks, dtype=None):
    """Return a Dask array whose chunks along axis 0 are exactly these objects."""
    name = f"chunks-{dask.base.tokenize(chunks, dtype)}"
    first = chunks[0]
    graph = {(name, i) + (0,) * (first.ndim - 1): (_same, one) for i, one in enumerate(chunks)}
    sizes = (tuple(one.shape[0] for one in chunks), *((size,) for size in first.shape[1:]))
    return da.Array(graph, name, sizes, meta=first[:0].astype(dtype or first.dtype))


def frame_of(*partitions):
    """Return a Dask frame with exactly these partitions, of unknown lengths."""
    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_map(
            operator.getitem,
            [partitions] * len(partitions),
            range(len(partitions)),
            meta=partitions[0].iloc[:0],
            enforce_metadata=False,
        )


def cut(data, sizes):
    rows = getattr(data, "iloc", data)
    borders = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [rows[start:stop] for start, stop in borders]


def windows_of(data, size, stride=1, dilation=1):
    """Return the windows along axis 0."""
    reach = (size - 1) * dilation + 1
    starts = range(0, len(data) - reach + 1, stride)
    return np.stack([data[start : start + reach : dilation] for start in starts]).astype(data.dtype)


def pick(whole, index):
    """Return one row, or a batch of rows, of a column or of a tuple or dict of columns."""
    if isinstance(whole, dict):
        return {key: pick(column, index) for key, column in whole.items()}
    if isinstance(whole, tuple):
        return tuple(pick(column, index) for column in whole)
    if scipy.sparse.issparse(whole) and isinstance(index, int):
        return whole[[index]]
    return whole[index]


def collated(batch, sequence=list):
    """Return what the table in docs/reference/types.md says that a loader makes of a batch."""
    if isinstance(batch, tuple):
        return [collated(column, tuple) for column in batch]
    if isinstance(batch, dict):
        return {key: collated(column) for key, column in batch.items()}
    if scipy.sparse.issparse(batch):
        return torch.tensor(batch.toarray()).to_sparse_csr()
    if batch.dtype.names:
        return {name: collated(batch[name]) for name in batch.dtype.names}
    if batch.dtype.kind in "mM":
        return torch.tensor(batch.astype(f"{batch.dtype.kind}8[ns]").astype("int64"))
    if batch.dtype.kind in "biufc":
        dtype = {"g": float, "G": complex}.get(batch.dtype.char, batch.dtype.str[1:])
        return torch.tensor(batch.astype(dtype, order="C").view(dtype))
    if batch.ndim > 1:
        return sequence(batch)
    return sequence(collated(v) if isinstance(v, np.ndarray) else v for v in batch.tolist())


def via_rows(rows):
    return default_collate(rows)


def loaded(dataset, **options):
    """Return all of a dataset as one batch of the stock loader."""
    (batch,) = DataLoader(dataset, batch_size=len(dataset), **options)
    return batch


def assert_same(got, expected):
    """Compare structure, types, dtypes and values."""
    if isinstance(expected, dict):
        assert isinstance(got, dict)
        assert list(got) == list(expected)
        assert_same(list(got.values()), list(expected.values()))
    elif isinstance(expected, tuple | list):
        assert isinstance(got, type(expected))
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, str | bytes):
        assert isinstance(got, str | bytes)
        assert got == expected
    else:
        assert type(got) is type(expected)
        _assert_same_values(got, expected)


def _assert_same_values(got, expected):
    if torch.is_tensor(expected):
        assert got.layout == expected.layout
        assert_same(got.to_dense().numpy(), expected.to_dense().numpy())
    elif scipy.sparse.issparse(expected):
        assert_same(got.toarray(), expected.toarray())
    elif isinstance(expected, np.ndarray | np.generic):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        if expected.dtype.names:
            for name in expected.dtype.names:
                assert_same(got[name], expected[name])
        elif expected.dtype == object:
            assert_same(list(got.flat), list(expected.flat))
        else:
            assert np.array_equal(got, expected, equal_nan=expected.dtype.kind in "fcmM")
    else:
        assert got == expected


def _same(chunk):
    return chunk
