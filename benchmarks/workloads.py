"""The data that contenders read, and the check of what they deliver.

A row's label is its number, and its features follow from that number. So any batch, in any order,
can be checked value by value, and no data set needs a reference copy.
"""

import dataclasses
import functools
import io
import math
from typing import Any

import dask
import dask.array as da
import numpy as np


class WrongRows(Exception):
    """A contender delivered something other than the data."""


@functools.cache
def _noise(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """About 16 MB of random rows, which is more than a compressor sees at once."""
    count = 2**24 // (math.prod(shape) * np.dtype(dtype).itemsize) | 1
    rng = np.random.default_rng(0)
    if np.dtype(dtype).kind == "f":
        return rng.standard_normal((count, *shape), dtype)
    return rng.integers(0, 256, (count, *shape), dtype)


def _values(ids: np.ndarray, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Cycle through the noise, adding one on each lap so that no two rows are equal."""
    noise = _noise(shape, dtype)
    laps, places = np.divmod(ids, len(noise))
    values = noise[places]
    values += laps.astype(dtype).reshape(-1, *[1] * len(shape))
    return values


@dataclasses.dataclass(frozen=True)
class Dense:
    """An array of features beside int64 labels. ``length`` and ``chunk`` count along axis 0."""

    title: str
    length: int
    chunk: int
    batch: int
    shape: tuple[int, ...]
    dtype: str = "float32"

    @property
    def rows(self) -> int:
        return self.length

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize + 8

    def scaled(self, scale: float) -> "Dense":
        return dataclasses.replace(self, length=max(round(self.length * scale), 64))

    def features(self, ids: np.ndarray) -> Any:
        return _values(ids, self.shape, self.dtype)

    def matches(self, features: Any, ids: np.ndarray) -> bool:
        return _same(features, self.features(ids))

    def blocks(self) -> list[range]:
        starts = range(0, self.length, self.chunk)
        return [range(start, min(start + self.chunk, self.length)) for start in starts]

    def in_memory(self) -> Any:
        whole = np.empty((self.length, *self.shape), self.dtype)
        for block in self.blocks():
            whole[block.start : block.stop] = _values(np.asarray(block), self.shape, self.dtype)
        return whole

    def lazy(self) -> Any:
        make = functools.partial(_values, shape=self.shape, dtype=self.dtype)
        return self._from_ids(make, self.shape, np.empty((0,) * (1 + len(self.shape)), self.dtype))

    def lazy_labels(self) -> da.Array:
        return da.arange(self.rows, chunks=(tuple(map(len, self.blocks())),), dtype="int64")

    def _from_ids(self, make: Any, shape: tuple[int, ...], meta: Any) -> da.Array:
        ids = da.arange(self.length, chunks=self.chunk)
        axes = range(1, 1 + len(shape))
        return ids.map_blocks(make, chunks=(*ids.chunks, *shape), new_axis=list(axes), meta=meta)


class ClickLog(Dense):
    """A frame of 13 float32 and 26 int64 columns, in uneven partitions."""

    FLOATS, INTEGERS = 13, 26

    @property
    def row_bytes(self) -> int:
        return 4 * self.FLOATS + 8 * self.INTEGERS + 8

    def features(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        floats = _values(ids, (self.FLOATS,), "float32").T
        integers = _values(ids, (self.INTEGERS,), "int64").T
        columns = {f"f{number}": column.copy() for number, column in enumerate(floats)}
        return columns | {f"i{number}": column.copy() for number, column in enumerate(integers)}

    def matches(self, features: Any, ids: np.ndarray) -> bool:
        wanted = self.features(ids)
        return list(features) == list(wanted) and all(_same(features[c], wanted[c]) for c in wanted)

    def blocks(self) -> list[range]:
        cuts = np.random.default_rng(0).integers(1, self.length, self.length // self.chunk)
        borders = np.unique([0, *cuts, self.length]).tolist()
        return list(map(range, borders, borders[1:]))

    def in_memory(self) -> dict[str, np.ndarray]:
        return self.features(np.arange(self.length))

    def lazy(self) -> Any:
        import dask.dataframe as dd
        import pandas as pd

        return dd.from_map(lambda ids: pd.DataFrame(self.features(np.asarray(ids))), self.blocks())


class SingleCell(Dense):
    """A CSR matrix with one value in every 50 columns."""

    SPACING = 50

    @property
    def row_bytes(self) -> int:
        return self.shape[0] // self.SPACING * 8 + 4 + 8

    def features(self, ids: np.ndarray) -> Any:
        from scipy.sparse import csr_array

        count = self.shape[0] // self.SPACING
        columns = _values(ids, (count,), "int32") % self.SPACING
        columns += np.arange(count, dtype="int32") * self.SPACING
        starts = np.arange(len(ids) + 1, dtype="int32") * count
        values = _values(ids, (count,), self.dtype)
        return csr_array((values.ravel(), columns.ravel(), starts), shape=(len(ids), *self.shape))

    def matches(self, features: Any, ids: np.ndarray) -> bool:
        wanted = self.features(ids)
        if hasattr(features, "indptr"):  # SciPy's, not torch's
            parts = features.indptr, features.indices, features.data
        else:
            parts = features.crow_indices(), features.col_indices(), features.values()
        return (
            features.shape == wanted.shape
            and np.array_equal(parts[0], wanted.indptr)
            and np.array_equal(parts[1], wanted.indices)
            and _same(parts[2], wanted.data)
        )

    def in_memory(self) -> Any:
        return self.features(np.arange(self.length))

    def lazy(self) -> da.Array:
        return self._from_ids(self.features, self.shape, self.features(np.arange(0)))


class Weather(Dense):
    """Patches of a field, which slide along time and tile the map."""

    PATCH, STRIDE = (3, 48, 48), (1, 48, 48)

    @functools.cached_property
    def grid(self) -> tuple[int, ...]:
        axes = zip((self.length, *self.shape), self.PATCH, self.STRIDE, strict=True)
        return tuple((length - size) // stride + 1 for length, size, stride in axes)

    @property
    def rows(self) -> int:
        return math.prod(self.grid)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.PATCH) * 4 + 8

    def features(self, ids: np.ndarray) -> np.ndarray:
        noise = _noise(self.shape, self.dtype)
        steps, height, width = self.PATCH
        patches = []
        for t, y, x in np.transpose(np.unravel_index(ids, self.grid)) * self.STRIDE:
            laps, places = np.divmod(np.arange(t, t + steps), len(noise))
            patch = noise[places, y : y + height, x : x + width]
            patches.append(patch + laps.astype(self.dtype)[:, None, None])
        return np.stack(patches)

    def lazy_labels(self) -> da.Array:
        return da.arange(self.rows, chunks=self.chunk * math.prod(self.grid[1:]), dtype="int64")


class Forecast(Dense):
    """Whole fields at consecutive times: the last is the target, and the others are the input."""

    STEPS = 3

    @property
    def rows(self) -> int:
        return self.length - self.STEPS + 1

    def matches(self, features: Any, ids: np.ndarray) -> bool:
        steps = zip(features, range(self.STEPS), strict=True)
        return all(_same(field, self.features(ids + step)) for field, step in steps)


class Photos(Dense):
    """JPEGs of about 500 x 375. A row is a random crop of one, with the crop's corner."""

    def features(self, ids: np.ndarray) -> list[bytes]:
        return list(map(_photo, ids.tolist()))

    def matches(self, features: Any, ids: np.ndarray) -> bool:
        from PIL import Image

        height, width, _ = self.shape
        for crop, corner, content in zip(*features, self.features(ids), strict=True):
            top, left = corner.tolist()
            whole = np.asarray(Image.open(io.BytesIO(content)))
            if not _same(crop, whole[top : top + height, left : left + width]):
                return False
        return len({tuple(corner.tolist()) for corner in features[1]}) > len(ids) // 2

    def lazy(self) -> da.Array:
        return self.lazy_labels()  # contenders read the photos from files


def _photo(number: int) -> bytes:
    """Return smooth colours with some grain, which compress about as well as a photograph."""
    from PIL import Image, ImageChops

    rng = np.random.default_rng(number)
    width, height = rng.integers((460, 345), (541, 406)).tolist()
    colours = Image.fromarray(rng.integers(0, 232, (24, 32, 3), np.uint8))
    smooth = colours.resize((width, height), Image.Resampling.BILINEAR)
    grain = Image.fromarray(rng.integers(0, 24, (height, width), np.uint8)).convert("RGB")
    ImageChops.add_modulo(smooth, grain).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


@dataclasses.dataclass(frozen=True)
class Tokens(Dense):
    """A Series of lists of positive integers, whose lengths are spread evenly around ``shape``.

    The ``form`` in which it holds them is "arrow", "arrays" or "lists".
    """

    dtype: str = "int32"
    form: str = "arrow"

    def features(self, ids: np.ndarray) -> Any:
        import pyarrow as pa

        lengths, padded = self._padded(ids)
        offsets = np.append(0, lengths.cumsum()).astype("int32")
        return pa.ListArray.from_arrays(offsets, padded[padded > 0])

    def matches(self, features: Any, ids: np.ndarray) -> bool:
        lengths, padded = self._padded(ids)
        if getattr(features, "ndim", 1) == 2:
            return np.array_equal(features, padded)
        are_as_long = list(map(len, features)) == lengths.tolist()
        return are_as_long and np.array_equal(np.concatenate(features), padded[padded > 0])

    def lazy(self) -> Any:
        import dask.dataframe as dd

        with dask.config.set({"dataframe.convert-string": False}):
            return dd.from_map(self._series, self.blocks(), meta=self._series(range(1))[:0])

    def _series(self, ids: range) -> Any:
        import pandas as pd

        lists = self.features(np.asarray(ids))
        if self.form == "arrow":
            return pd.Series(pd.arrays.ArrowExtensionArray(lists))
        arrays = lists.to_pandas()
        return arrays if self.form == "arrays" else arrays.map(np.ndarray.tolist)

    def _padded(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        most = 2 * self.shape[0] - 1
        lengths = ids * 7919 % most + 1
        values = _values(ids, (most,), self.dtype)[:, : lengths.max()] * 100 + 1
        return lengths, values * (np.arange(lengths.max()) < lengths[:, None])


class Documents(Tokens):
    """Lists whose lengths are log-normal, with a mean of about ``shape``.

    A token is its place, counted from 1, when the lists are joined with an end token after each.
    """

    LONGEST, BUDGET = 8192, 16_384

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        drawn = np.random.default_rng(0).lognormal(math.log(self.shape[0]) - 0.5, 1, self.length)
        return drawn.clip(1, self.LONGEST).astype("int64")

    @functools.cached_property
    def borders(self) -> np.ndarray:
        return np.append(0, (self.lengths + 1).cumsum())

    def features(self, ids: np.ndarray) -> Any:
        import pyarrow as pa

        lengths = self.lengths[ids]
        offsets = np.append(0, lengths.cumsum()).astype("int32")
        tokens = np.arange(offsets[-1]) + (self.borders[ids] + 1 - offsets[:-1]).repeat(lengths)
        return pa.ListArray.from_arrays(offsets, tokens.astype(self.dtype))

    def matches(self, features: Any, ids: np.ndarray) -> bool:
        return features.numel() <= self.BUDGET and super().matches(features, ids)

    def in_memory(self) -> list[np.ndarray]:
        return list(self.features(np.arange(self.length)).to_numpy(zero_copy_only=False))

    def _padded(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        lengths = self.lengths[ids]
        places = np.arange(lengths.max())
        return lengths, (self.borders[ids, None] + places + 1) * (places < lengths[:, None])


class Packed(Documents):
    """The same lists, read as rows of tokens and their positions. The end token is 0."""

    CONTEXT = 2048

    @property
    def rows(self) -> int:
        return int(self.borders[-1]) // self.CONTEXT

    @property
    def row_bytes(self) -> int:
        return 2 * 8 * self.CONTEXT + 8

    def packed(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        places = ids[:, None] * self.CONTEXT + np.arange(self.CONTEXT)
        documents = self.borders.searchsorted(places, "right") - 1
        tokens = (places + 1) * (places + 1 < self.borders[documents + 1])
        return tokens, places - np.maximum(self.borders[documents], places[:, :1])

    def matches(self, features: Any, ids: np.ndarray) -> bool:
        return all(map(_same, features, self.packed(ids)))

    def lazy_labels(self) -> da.Array:
        return da.arange(self.rows, dtype="int64")


def _same(found: Any, wanted: np.ndarray) -> bool:
    found = np.asarray(found)
    return found.dtype == wanted.dtype and np.array_equal(found, wanted)


class Checker:
    """Compares an epoch's batches with the data, and remembers which rows came."""

    def __init__(self, work: Dense) -> None:
        self._work = work
        self._seen = np.full(work.rows, False)
        self.delivered = 0
        work.features(np.arange(1))  # builds the noise now, before memory is measured

    def check(self, features: Any, labels: Any) -> None:
        ids = np.asarray(labels).astype("int64")
        if not (ids.min() >= 0 and ids.max() < self._work.rows):
            raise WrongRows(f"A batch holds labels that are not in the data: {ids}.")
        if not self._work.matches(features, ids):
            raise WrongRows(f"A batch's features are not those of its labels, {ids}.")
        self._seen[ids] = True
        self.delivered += len(ids)

    def check_no_repeats(self) -> None:
        if repeats := self.delivered - np.count_nonzero(self._seen):
            raise WrongRows(f"{repeats} rows were repeated within an epoch.")


WORKLOADS = {
    "tabular": Dense("1M x 64 float32 in 100 chunks", 1_000_000, 10_000, 256, (64,)),
    "small-batches": Dense("500k x 32 float32 in 100 chunks", 500_000, 5_000, 32, (32,)),
    "batch-32": Dense("1M x 64 float32 in 100 chunks", 1_000_000, 10_000, 32, (64,)),
    "many-chunks": Dense("1M x 64 float32 in 4,000 chunks", 1_000_000, 250, 256, (64,)),
    "10x-rows": Dense("10M x 64 float32 in 1,000 chunks", 10_000_000, 10_000, 256, (64,)),
    "10x-chunks": Dense("1M x 64 float32 in 1,000 chunks", 1_000_000, 1_000, 256, (64,)),
    "images": Dense("8,000 x 3 x 224 x 224 uint8", 8_000, 100, 64, (3, 224, 224), "uint8"),
    "jpeg": Photos("2,048 JPEGs cropped to 224 x 224", 2_048, 128, 64, (224, 224, 3), "uint8"),
    "click-log": ClickLog("1M rows of 13 float and 26 int columns", 1_000_000, 25_000, 1024, (39,)),
    "single-cell": SingleCell("200k x 20k CSR at 2% density", 200_000, 5_000, 4096, (20_000,)),
    "weather": Weather("3 x 48 x 48 patches of 2000 x 192 x 384", 2_000, 50, 16, (192, 384)),
    "store": Dense("1.3M x 1024 float32 in 640 chunks", 1_310_720, 2_048, 256, (1024,)),
    "store-fifth": Dense("262k x 1024 float32 in 128 chunks", 262_144, 2_048, 256, (1024,)),
    "store-tenth": Dense("131k x 1024 float32 in 64 chunks", 131_072, 2_048, 256, (1024,)),
    "cells": SingleCell(
        "205k x 20k CSR at 2% density in 50 chunks", 204_800, 4_096, 4096, (20_000,)
    ),
    "forecast": Forecast("2,048 x 192 x 384 float32 in 128 chunks", 2_048, 16, 16, (192, 384)),
    "text": Tokens("200k Arrow lists of 1 to 511 int32 in 50 chunks", 200_000, 4_000, 64, (256,)),
    "text-arrays": Tokens("the same as NumPy arrays", 200_000, 4_000, 64, (256,), form="arrays"),
    "text-lists": Tokens("40k of them as Python lists", 40_000, 4_000, 64, (256,), form="lists"),
    "text-dense": Dense("200k x 256 int32 in 50 chunks", 200_000, 4_000, 64, (256,), "int32"),
    "documents": Documents("50k log-normal lists of about 500 int32", 50_000, 1_000, 32, (500,)),
    "packed": Packed("50k lists of about 500 int32, in rows of 2,048", 50_000, 1_000, 8, (500,)),
    "packed-dense": Dense("12k x 2 x 2048 int64 in 50 chunks", 12_000, 240, 8, (2, 2048), "int64"),
    # Only its sizes are used: the rows must be learnable, so the quality benchmark makes its own.
    "sorted": Dense("50k x 32 float32 in 500 chunks, sorted by label", 50_000, 100, 64, (32,)),
}
