"""The chunks of a result: while its rows arrive, and when they get the index of a table."""

from __future__ import annotations

from collections.abc import MutableMapping
from typing import Any, NamedTuple

import numpy as np

from dask_torch_data._shipped.chunks.meta import describe_chunk


class Parts:
    """Some chunks of one result, kept in ``store`` under their `key`.

    Parameters
    ----------
    sizes : dict
        The number of rows in each of these chunks.
    row : array
        An array of no rows, with the dtype and the trailing shape of the result.

    Attributes
    ----------
    reloads : int
        How often a chunk had to be read back from disk to take more rows.
    """

    def __init__(
        self, name: str, sizes: dict[int, int], row: np.ndarray, store: MutableMapping[Any, Any]
    ) -> None:
        self.name, self.sizes, self._row, self._store = name, sizes, row, store
        self._in_memory = getattr(store, "fast", ())  # as Dask calls it in a store that spills
        self._spills = hasattr(store, "fast")
        self.reloads = 0
        self._written: dict[int, np.ndarray] = {}

    def put(self, chunk: int, offsets: np.ndarray, values: np.ndarray) -> None:
        name = key(self.name, chunk)
        is_stored = name in self._in_memory
        self.reloads += self._spills and not is_stored and chunk in self._written
        array = self._array(chunk)
        array[offsets] = values
        self._written[chunk][offsets] = True
        if not is_stored:  # it is new, or may be a copy of what is on disk
            self._store[name] = array

    def complete(self, chunk: int, fill: np.ndarray | None, needed: np.ndarray | bool) -> Missing:
        """Count the ``needed`` rows that nobody wrote. If none is missing, fill the others."""
        unwritten = ~self._written.get(chunk, np.zeros(self.sizes[chunk], bool))
        if (missing := unwritten & needed).any():
            return Missing(int(missing.sum()), int(missing.argmax()))
        if chunk not in self._written:
            self._store[key(self.name, chunk)] = self._array(chunk)
        if fill is not None and unwritten.any():
            self.put(chunk, unwritten.nonzero()[0], fill)
        return Missing(0, 0)

    def rows(self, chunk: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the offsets of the rows that were written, and a copy of those."""
        if chunk not in self._written:
            return np.empty(0, np.intp), self._row
        offsets = self._written[chunk].nonzero()[0]
        return offsets, self._array(chunk)[offsets]

    def put_earlier(self, chunk: int, offsets: np.ndarray, values: np.ndarray) -> None:
        """Like `put`, but leave the rows that have been written here."""
        if chunk in self._written:
            is_new = ~self._written[chunk][offsets]
            offsets, values = offsets[is_new], values[is_new]
        if len(offsets):
            self.put(chunk, offsets, values)

    def take(self, chunk: int, fill: np.ndarray | None) -> np.ndarray | None:
        """Remove and return a chunk, unless it lacks rows and there is no ``fill``."""
        if self.complete(chunk, fill, fill is None).rows:
            return None
        array = self._array(chunk)
        del self._store[key(self.name, chunk)]
        return array

    def reloads_each(self) -> float:
        return self.reloads / max(len(self._written), 1)

    def clear(self) -> None:
        for chunk in self._written:
            if key(self.name, chunk) in self._store:
                del self._store[key(self.name, chunk)]  # pop would read it back from disk
        self._written.clear()

    def _array(self, chunk: int) -> np.ndarray:
        if chunk in self._written:
            return self._store[key(self.name, chunk)]
        array = np.empty((self.sizes[chunk], *self._row.shape[1:]), self._row.dtype)
        self._written[chunk] = np.zeros(len(array), bool)
        return array


class Missing(NamedTuple):
    """How many rows of a chunk nobody wrote, and the offset of the first."""

    rows: int
    first: int


def key(name: str, chunk: int) -> str:
    return f"{name}-part-{chunk}"


def index_of(partition: Any, fingerprint: int | None) -> Any:
    """Return a partition's index, unless it no longer has the rows that were read."""
    if fingerprint is not None and describe_chunk(partition)["fingerprint"] != fingerprint:
        raise RuntimeError(
            "The table was computed again and has different rows now, so its index would not pair "
            "with what was written"
        )
    return partition.index


def text_dtype(kind: type) -> np.dtype:
    """Return a dtype of objects that remembers whether they are ``str`` or ``bytes``, as h5py's."""
    return np.dtype(object, metadata={"vlen": kind})


def text_type(values: np.ndarray) -> type | None:
    return values.dtype.metadata.get("vlen") if values.dtype.metadata else None


def labelled(rows: np.ndarray, index: Any, start: int, stop: int, name: str) -> Any:
    """Return a named Series, or a DataFrame for structured rows, with ``index[start:stop]``."""
    import pandas as pd

    def column(values: np.ndarray) -> Any:
        if values.ndim == 1:
            dtype = pd.StringDtype("python") if text_type(values) is str else values.dtype
            if dtype.kind in "mM":  # pandas has no unit above seconds
                dtype = np.promote_types(dtype, f"{dtype.kind}8[s]")
            return pd.Series(np.ascontiguousarray(values), dtype=dtype, copy=False)
        return pd.Series(np.fromiter(values.copy(), object, len(values)), dtype=object, copy=False)

    names = rows.dtype.names
    if names:
        result = pd.DataFrame({key: column(rows[key]) for key in names})
    else:
        result = column(rows)
        result.name = name
    result.index = index[start:stop]
    return result
