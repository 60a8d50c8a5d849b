"""The chunks of a result: while its rows arrive, and when they get the index of a table."""

from __future__ import annotations

import zlib
from collections.abc import MutableMapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dask_torch_data._shipped.chunks.meta import describe_chunk

if TYPE_CHECKING:
    import pandas as pd

Needed = np.ndarray | bool  # a mask of the rows of a chunk that must be written, or all or none


class Parts:
    """The chunks of one result, each kept in ``store`` from its first row until it is taken.

    Parameters
    ----------
    sizes : sequence of int
        The number of rows in each chunk.
    row : array
        An array of no rows, with the dtype and the trailing shape of the result.
    """

    def __init__(
        self,
        name: str,
        sizes: Sequence[int],
        row: np.ndarray,
        store: MutableMapping[str, np.ndarray],
    ) -> None:
        self._name, self._sizes, self._row, self._store = name, sizes, row, store
        self._in_memory = getattr(store, "fast", store)  # as Dask calls it in a store that spills
        self._written: dict[int, np.ndarray] = {}  # a mask for each chunk that has had rows
        self._reloads = 0
        self.taken: set[int] = set()

    def put(self, chunk: int, offsets: np.ndarray, values: np.ndarray) -> None:
        if chunk in self.taken:  # so these rows were sent twice, and are late
            return
        is_in_memory = self._key(chunk) in self._in_memory
        self._reloads += chunk in self._written and not is_in_memory
        array = self._array(chunk)
        array[offsets] = values
        self._written[chunk] = written = self._mask(chunk)
        written[offsets] = True
        if not is_in_memory:  # it is new, or may be a copy of what is on disk
            self._store[self._key(chunk)] = array

    def put_earlier(self, chunk: int, offsets: np.ndarray, values: np.ndarray) -> None:
        """Like `put`, but leave the rows that have been written here."""
        if (is_new := ~self._mask(chunk)[offsets]).any():
            self.put(chunk, offsets[is_new], values[is_new])

    def rows(self, chunk: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the offsets of the rows that were written, and a copy of those."""
        offsets = self._mask(chunk).nonzero()[0]
        return offsets, self._array(chunk)[offsets]

    def missing(self, chunk: int, needed: Needed) -> Missing:
        return Missing.of(needed & ~self._mask(chunk))

    def take(self, chunk: int, fill: np.ndarray | None) -> np.ndarray | None:
        """Remove and return a chunk, unless it is gone, or lacks rows and there is no ``fill``."""
        unwritten = ~self._mask(chunk)
        if chunk in self.taken or (fill is None and unwritten.any()):
            return None
        self.taken.add(chunk)
        array = self._array(chunk)
        self._remove(chunk)
        if fill is not None:
            array[unwritten] = fill
        return array

    def reloads_each(self) -> float:
        """Return how often a chunk had to be read back from disk to take more rows, on average."""
        return self._reloads / max(len(self._written), 1)

    def clear(self) -> None:
        for chunk in self._written:
            self._remove(chunk)

    def _key(self, chunk: int) -> str:
        return f"{self._name}-part-{chunk}"

    def _mask(self, chunk: int) -> np.ndarray:
        if chunk in self._written:
            return self._written[chunk]
        return np.zeros(self._sizes[chunk], bool)

    def _array(self, chunk: int) -> np.ndarray:
        if chunk in self._written:
            return self._store[self._key(chunk)]
        return np.empty((self._sizes[chunk], *self._row.shape[1:]), self._row.dtype)

    def _remove(self, chunk: int) -> None:
        if self._key(chunk) in self._store:
            del self._store[self._key(chunk)]  # pop would read it back from disk


class Missing(NamedTuple):
    """How many rows of a chunk nobody wrote, and the offset of the first."""

    rows: int
    first: int

    @staticmethod
    def of(mask: np.ndarray) -> Missing:
        return Missing(int(mask.sum()), int(mask.argmax())) if mask.any() else Missing(0, 0)


def index_of(partition: pd.DataFrame | pd.Series, fingerprint: int | None) -> pd.Index:
    """Return a partition's index, unless it no longer has the rows that were read."""
    if fingerprint is not None and describe_chunk(partition)["fingerprint"] != fingerprint:
        raise RuntimeError(
            "The table was computed again and has different rows now, so its index would not pair "
            "with what was written"
        )
    return partition.index


def index_checksum(index: pd.Index) -> int:
    """Return a number that depends on the labels and their order, and not on how they are held."""
    from pandas.util import hash_pandas_object

    return zlib.crc32(hash_pandas_object(index).to_numpy().tobytes())


def index_summary(partition: pd.DataFrame | pd.Series) -> tuple[int, int]:
    return len(partition), index_checksum(partition.index)


def read_part(url: str, options: dict[str, object] | None, index: pd.Index) -> pd.DataFrame:
    """Read a result's file, with times in the unit of this ``index``. Parquet has no seconds."""
    import pandas as pd

    frame = pd.read_parquet(url, storage_options=options)
    return frame.set_axis(frame.index.astype(index.dtype)) if index.dtype.kind in "mM" else frame


def text_dtype(kind: type) -> np.dtype:
    """Return a dtype of objects that remembers whether they are ``str`` or ``bytes``, as h5py's."""
    return np.dtype(object, metadata={"vlen": kind})


def text_type(values: np.ndarray) -> type | None:
    return values.dtype.metadata.get("vlen") if values.dtype.metadata else None


def labelled(rows: np.ndarray, index: pd.Index, name: str) -> pd.DataFrame | pd.Series:
    """Return a named Series, or a DataFrame for structured rows, with this index."""
    import pandas as pd

    def column(values: np.ndarray) -> pd.Series:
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
    result.index = index
    return result
