"""What a sampler takes from its arguments: a mode, and digests that the ranks can compare."""

from __future__ import annotations

import itertools
import math
import os
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence, Sized
from fractions import Fraction
from typing import Any, Literal, NamedTuple, TypeAlias

import dask
import numpy as np
from dask.tokenize import tokenize
from dask.typing import DaskCollection
from dask.utils import format_bytes, parse_bytes
from distributed.system import MEMORY_LIMIT
from numpy.typing import ArrayLike
from torch.utils.data import ConcatDataset, Subset

from dask_torch_data._arguments import whole_number
from dask_torch_data._context import FetchContext
from dask_torch_data._dataset import DaskDataset
from dask_torch_data._graph.recipe import is_array
from dask_torch_data._order.blocks import Blocks, Layout, join
from dask_torch_data._order.mixture import LONGEST, Member, Mixture, as_shares
from dask_torch_data._order.modes import Mode, Prefix, Sequential, Stateless, TorchShuffle
from dask_torch_data._order.weighted import Weighted, WeightedBlocks, checked_weights
from dask_torch_data._read.reader import pool_for_few_loads
from dask_torch_data._read.view import View, indices_of, reader_of, walk
from dask_torch_data._shipped import batching
from dask_torch_data._shipped.chunks.meta import describe_chunk
from dask_torch_data._sources import blocks as source_blocks
from dask_torch_data._sources.alike import in_order_of
from dask_torch_data._sources.map_rows import Mapped
from dask_torch_data._sources.row_reader import RowReader
from dask_torch_data._sources.source import Source

Shuffle = bool | Literal["stateless", "block"]
Proportions = Sequence[float] | Mapping[str, float]
Vector: TypeAlias = ArrayLike | DaskCollection | str  # a value for each row, or a published name
LayoutOf = Callable[[Sized, int], Layout]  # gives a dataset's blocks for a pool of so many bytes

# It decides the order, so it is not configurable and never changes.
_DEFAULT_POOL_BYTES = 2**30

_SAMPLED, _LARGE_ROW = 64, 1 << 20

_samples: weakref.WeakKeyDictionary[Source, list[object]] = weakref.WeakKeyDictionary()


class Options(NamedTuple):
    """The arguments that decide the mode, as they were given."""

    shuffle: Shuffle
    epoch_size: int | None = None
    proportions: Proportions | None = None
    weights: Vector | None = None
    pool_bytes: int | str | None = None

    def with_shuffle(self, shuffle: Shuffle) -> Options:
        """Leave out what was meant only for another kind of shuffling."""
        if shuffle == self.shuffle:
            return self._replace(shuffle=shuffle)
        return Options(shuffle, self.epoch_size if self.weights is None else None, self.proportions)


def is_dataset(thing: object) -> bool:
    return hasattr(thing, "__len__") and not isinstance(thing, str)


def block_layout(
    dataset: Sized,
    pool_bytes: int,
    of_sources: Callable[[RowReader, int], Layout] = source_blocks.layout,
    of_members: Callable[[list[Layout]], Layout] = join,
) -> Layout:
    """Return the blocks of a dataset that may be nested."""

    def member(one: Sized) -> Layout:
        if reader := reader_of(one):
            return of_sources(reader.rows, pool_bytes).select(reader.rows.selection)
        return Layout(np.array([len(one)]), np.array([1]))

    def subset(one: Subset[object], inner: Layout) -> Layout:
        return inner.select(indices_of(one) % inner.size) if len(one) else member(one)

    return walk(dataset, member, subset, lambda _, inner: of_members(inner)).without_empty_blocks()


def choose_mode(
    dataset: Sized,
    options: Options,
    layout: LayoutOf = block_layout,
    kept: Mapping[str, Member] | None = None,
) -> Mode:
    """Return the mode that the options describe. ``kept`` has the named members of a state."""
    shuffle, epoch_size, proportions, weights, pool_bytes = options
    if not is_dataset(dataset):
        raise TypeError(
            f"A sampler needs a dataset with a length, but got a {type(dataset).__name__}. "
            "Pass a map-style dataset, such as DaskDataset(name)."
        )
    if shuffle not in (True, False, "stateless", "block"):
        raise ValueError(
            f"shuffle must be True, False, 'stateless' or 'block', but it is {shuffle!r}."
        )
    if pool_bytes is not None and shuffle != "block":
        raise ValueError(
            f"pool_bytes applies only to shuffle='block', but shuffle={shuffle!r}. "
            "Pass shuffle='block', or leave pool_bytes out."
        )
    if weights is not None and shuffle in (False, "stateless"):
        raise ValueError(
            f"weights draw rows in a random order of their own, but shuffle={shuffle!r} asks for "
            "another. Leave out either shuffle or weights."
        )
    if weights is not None and proportions is not None:
        raise ValueError(
            "weights and proportions both say how often a row comes, but both were given. Leave "
            "out proportions, and scale each member's weights so that they sum to its share."
        )

    rows = len(dataset)
    most = sys.maxsize if proportions is None else LONGEST
    size = rows if epoch_size is None else whole_number("epoch_size", epoch_size, 1, most)
    shares = None if proportions is None else _shares(proportions, dataset)
    pool = None
    if shuffle == "block":
        pool = _default_pool(dataset, shares) if pool_bytes is None else _pool_bytes(pool_bytes)
        for reader in View(dataset).readers:  # every read keeps within it, since memory is short
            source_blocks.check_pool_fits(reader.rows, pool)
            reader.pool_bytes = min(reader.pool_bytes, pool)
    if shares:
        return _mixture(dataset, shares, bool(shuffle), size, pool, layout, kept or {})
    blocks = Blocks(layout(dataset, pool), pool) if pool else None
    if weights is not None:
        weights = load_vector(weights, dataset, "weights")
        return WeightedBlocks(weights, blocks, size) if blocks else Weighted(weights, size)
    if size > rows:
        raise ValueError(
            f"Without weights no row comes twice in an epoch, but epoch_size={size} and the "
            f"dataset has {rows} rows. Pass {rows} or less, or weights (all ones for even draws)."
        )
    mode: Mode
    if shuffle in (True, False):
        mode = _if_it_fits(TorchShuffle(rows)) if shuffle else Sequential(rows)
    else:
        mode = blocks or Stateless(rows)
    return mode if epoch_size is None else Prefix(mode, size)


def _members(dataset: Sized) -> list[Any]:
    return dataset.datasets if isinstance(dataset, ConcatDataset) else []


def _shares(proportions: Proportions, dataset: Sized) -> list[Fraction]:
    members = _members(dataset)
    names = list(getattr(dataset, "names", ()))
    if isinstance(proportions, Mapping):
        if not names or set(proportions) != set(names):
            raise ValueError(
                f"proportions must name each member of a concatenation, but they name "
                f"{list(proportions)} and the dataset's members are {names or 'unnamed'}. Pass "
                "concat a mapping with the same keys, and give 0 to a member to leave it out."
            )
        proportions = [proportions[name] for name in names]
    if np.shape(proportions) != (len(members),) or not members:
        raise ValueError(
            f"proportions must hold one value for each member of a concatenation, but they are "
            f"{proportions!r:.80} and the dataset has {len(members)} members. Pass a list, and "
            "concat(datasets) as the dataset. Take any subsets before you join them."
        )
    shares = as_shares(checked_weights(np.asarray(proportions), "proportion", "member"))
    for name, member, share in zip(names or itertools.count(), members, shares, strict=False):
        if share and not len(member):
            raise ValueError(
                f"A member with a share must have rows, but member {name!r} is empty. "
                "Give it the proportion 0."
            )
    return shares


def _mixture(
    dataset: Sized,
    shares: list[Fraction],
    is_shuffled: bool,
    size: int,
    pool: int | None,
    layout_of: LayoutOf,
    kept: Mapping[str, Member],
) -> Mixture:
    kind, names = Stateless if is_shuffled else Sequential, getattr(dataset, "names", ())
    datasets = _members(dataset)
    modes: list[Mode] = [kind(len(member)) for member in datasets]
    members = {name: member._replace(share="0") for name, member in kept.items()}
    for number, pools, layout in _divided(pool, datasets, shares, layout_of):
        old = kept.get(names[number]) if names else None
        if layout and old and old.pools != pools:  # its order must stay as it was
            pools, layout = old.pools, layout_of(datasets[number], old.pools[0])
        if layout and int(layout.nbytes.sum()) > pools[1]:  # or a whole shuffle is quicker
            modes[number] = Blocks(layout, pools[1])
        if names:
            mode = modes[number]
            new = Member(mode.size, str(shares[number]), pools, mode.facts.get("layout", ""))
            if old and (old.rows, old.layout) != (new.rows, new.layout):
                raise ValueError(
                    f"A member goes on only in the rows and chunks that it had, but "
                    f"{names[number]!r} had {old.rows:,} rows in the state, and has {new.rows:,}"
                    f"{' in other chunks' * (old.layout != new.layout)} here. Use the same data, "
                    "or give the member a new name, under which it starts afresh."
                )
            members[names[number]] = old._replace(share=new.share) if old else new
    return Mixture(Blocks.name if pool else kind.name, modes, shares, size, pool, names, members)


def _divided(
    pool: int | None,
    datasets: list[Sized],
    shares: list[Fraction],
    layout_of: LayoutOf,
) -> list[tuple[int, list[int], Layout | None]]:
    """Return the number, the pools and the blocks of each member that has a share."""
    used = [number for number, share in enumerate(shares) if share]
    if not pool:
        return [(number, [], None) for number in used]
    # Each member gets the least pool that mixes its blocks, and its share of the rest.
    layouts = {number: layout_of(datasets[number], pool // len(used)) for number in used}
    least = [layout.least_pool for layout in layouts.values()]
    if (rest := pool - sum(least)) < 0:
        raise ValueError(
            f"The pool must hold several chunks of each member, but pool_bytes={pool} and they "
            f"take {sum(least)} bytes. Pass pool_bytes={max(least) * len(least)} or more, or store "
            "the data in smaller chunks."
        )
    per_share = rest / sum(shares, Fraction())
    return [
        (number, [pool // len(used), one.least_pool + int(per_share * shares[number])], one)
        for number, one in layouts.items()
    ]


def load_vector(source: Any, dataset: Sized, name: str) -> np.ndarray:
    """Return each row's value, from an array, a Dask collection or a published name."""
    if isinstance(source, range):
        _check_shape((len(source),), len(dataset), name)
    elif is_array(source) and not math.isnan(source.size):  # before it is computed
        _check_shape(source.shape, len(dataset), name)
    if not isinstance(source, str) and not dask.is_dask_collection(source):
        values = source.numpy(force=True) if hasattr(source, "is_cuda") else np.asanyarray(source)
    else:
        readers = [reader.rows for reader in View(dataset).readers]
        address = next(filter(None, (one.scheduler_address for one in readers)), None)
        with DaskDataset(in_order_of(readers, source, name), client=address, persist=True) as one:
            values = np.asarray(one[:][0])
    _check_shape(values.shape, len(dataset), name)
    return values


def _check_shape(shape: tuple[int, ...], rows: int, name: str) -> None:
    if shape != (rows,):
        remedy = "To weight classes, pass class_weights[labels]. " * (name == "weights")
        remedy += f"For a subset, pass {name}[rows]."
        if math.prod(shape) == rows:
            remedy = "Flatten them with numpy.ravel."
        raise ValueError(
            f"{name} must hold one value per row, but their shape is {shape} and the dataset has "
            f"{rows} rows. {remedy}"
        )


def rows_in_the_pool(dataset: Sized, pool_bytes: int | None) -> int | None:
    """Return how many average rows the pool holds, or ``None`` if that limits nothing."""
    if not (pool_bytes or View(dataset).on_demand):
        return None
    layout = block_layout(dataset, pool := pool_bytes or _DEFAULT_POOL_BYTES)
    return None if (nbytes := int(layout.nbytes.sum())) <= pool else layout.size * pool // nbytes


def _default_pool(dataset: Sized, shares: list[Fraction] | None) -> int:
    """Double the pool until it mixes the chunks and loads each few times, or memory runs short."""
    members = list(itertools.compress(_members(dataset), shares)) if shares else [dataset]
    readers, pool = View(dataset).readers, _DEFAULT_POOL_BYTES
    each = pool // len(members)
    wanted = max((pool_for_few_loads(reader, each) // each for reader in readers), default=1) * pool
    while pool < wanted or pool < sum(
        block_layout(member, pool // len(members)).least_pool for member in members
    ):
        if not all(source_blocks.pool_fits(reader.rows, 2 * pool) for reader in readers):
            break
        pool *= 2
    return pool


def _pool_bytes(value: object) -> int:
    if isinstance(value, str | float):
        try:
            value = parse_bytes(value)
        except (ValueError, OverflowError):
            raise ValueError(
                f"pool_bytes must be a size, but it is {value!r}. "
                "Pass a number of bytes, or a string such as '512MB'."
            ) from None
    return whole_number("pool_bytes", value, 1)


def _if_it_fits(mode: TorchShuffle) -> TorchShuffle:
    local_ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    needed = mode.size * mode.dtype.itemsize * (int(local_ranks) if local_ranks.isdecimal() else 1)
    if needed > MEMORY_LIMIT // 2:
        raise ValueError(
            f"shuffle=True keeps a whole permutation on every rank, but for {mode.size:,} rows "
            f"that takes {format_bytes(needed)}, over half of this machine's "
            f"{format_bytes(MEMORY_LIMIT)}. Pass shuffle='stateless', which needs no memory."
        )
    return mode


def describe(dataset: Sized) -> tuple[dict[str, str], str]:
    """Return digests of the data and the choice of rows, and one of the data's chunks."""

    def own_rows(member: Sized) -> object:
        selection = reader.rows.selection if (reader := reader_of(member)) else range(len(member))
        return repr(selection) if isinstance(selection, range) else selection

    def chosen_rows(subset: Subset[object], inner: object) -> object:
        return indices_of(subset).astype(np.int64, copy=False) if readers else len(subset), inner

    readers, data, chunks = View(dataset).readers, list[object](), []
    for reader in readers:
        for source in reader.rows.sources:
            chunks.append(source.backend.digest(source.chunks))
            is_here = source.backend is not reader.rows.on_demand
            values = chunks[-1] if source.name else is_here and _sample(source)
            data.append((list(map(int, source.shape)), values))
    selection = walk(dataset, own_rows, chosen_rows, lambda _, inner: tokenize(inner))
    return {"data": tokenize(data), "selection": tokenize(selection)}, tokenize(chunks)


def _sample(source: Source) -> list[object]:
    """Return checksums of a few stored rows, which do not depend on how the data is chunked."""
    if source not in _samples:
        stored = source.base if isinstance(source, Mapped) else source
        count = min(_SAMPLED if stored.row_bytes < _LARGE_ROW else 2, stored.shape[0])
        rows = np.linspace(0, stored.shape[0] - 1, count).astype(np.int64)
        (fetched,) = RowReader([stored]).read(rows, FetchContext())
        columns = batching.columns(batching.with_objects(fetched.cut(0, count)))
        _samples[source] = [describe_chunk(column)["fingerprint"] for column in columns]
    return _samples[source]
