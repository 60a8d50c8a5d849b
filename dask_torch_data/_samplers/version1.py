"""Reads states of version 1, and gives the block order that they point into."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Sized
from types import SimpleNamespace
from typing import Any

import numpy as np

from dask_torch_data._compat.frameworks import hidden_sampler
from dask_torch_data._order import replay
from dask_torch_data._order.blocks import FEWEST_BLOCKS, Blocks, Layout, join, outer
from dask_torch_data._order.position import Saved, version_of, with_keys
from dask_torch_data._samplers.options import block_layout
from dask_torch_data._sources import blocks
from dask_torch_data._sources.map_rows import Mapped
from dask_torch_data._sources.row_reader import RowReader

_NOT_OF_THE_ORDER = {"version", "epoch", "position", "exhausted", "rows_before"}


def upgraded(state: object, sampler: object) -> object:
    """Return a state of version 1 as one of version 2, and anything else as it is."""
    if version_of(state, owner := type(sampler).__name__) != 1:
        return state
    old = with_keys(state, owner, {"version"})
    exhausted = old.get("exhausted") is True
    if "snapshot" not in old:
        with_keys(old, owner, {"mode", "rows", "seed", "epoch", "position"})
        order: Any = {key: _plain(old[key]) for key in old.keys() - _NOT_OF_THE_ORDER}
        return Saved(old["epoch"], old["position"], order, None, exhausted).as_state()
    with_keys(old, owner, {"length", "epoch", "count", "finished"})
    place = replay.Place(
        count=old["count"],
        rows_before=old.get("rows_before", 0),
        finished=old["finished"],
        is_numbered=old["epoch"] is not None,
        snapshot=_with_hidden_generators(old["snapshot"], sampler),
        saved_by=None,
    )
    order = {"mode": "replay", "length": _plain(old["length"])}
    return Saved(old["epoch"] or 0, old["count"], order, place, exhausted).as_state()


def _with_hidden_generators(snapshot: replay.Snapshot, sampler: object) -> replay.Snapshot:
    """Those inside Lightning's wrapper were not saved, so they stay as they are."""
    *_, innermost = replay.layers(sampler)
    if hidden := replay.generator_states(hidden_sampler(innermost)):
        with contextlib.suppress(TypeError, KeyError):  # it is damaged, and will be refused
            return {**snapshot, "generators": [*snapshot["generators"], *hidden]}
    return snapshot


def layout(dataset: Sized, pool_bytes: int, mode: str) -> Layout:
    """The plain block order kept to slabs along axis 0 wherever those fitted the pool."""

    def made_by(blocks_of: Callable[[RowReader, int], Layout]) -> Layout:
        return block_layout(
            dataset, pool_bytes, lambda rows, pool: blocks_of(_as_given(rows), pool), _listed
        )

    if mode != Blocks.name:
        return made_by(blocks.layout)
    slabs = made_by(blocks.slabs)
    return slabs if slabs.least_pool <= pool_bytes else made_by(_slabs_that_fit)


def _as_given(reader: RowReader) -> Any:
    """Return enough of a reader to find its blocks, with the chunks that were not yet joined."""
    pool = reader.on_demand
    own = [one.base if isinstance(one, Mapped) else one for one in reader.sources]
    stored = dict.fromkeys(one.stored for one in own if one.backend is pool and one.stored)
    if not (pool and any(one.given_lengths for one in stored)):
        return reader
    backend: Any = SimpleNamespace(nbytes=pool.nbytes)
    replaced: dict[int, object] = {id(one): one for one in reader.backends} | {id(pool): backend}
    for one in (one for one in stored if one.given_lengths):
        sizes = [one.given_lengths, *(axis.sizes.tolist() for axis in one.axes[1:])]
        elements = outer(list(map(np.array, sizes)))
        density = pool.nbytes[one.chunks].sum() / elements.sum()
        first, given = len(backend.nbytes), copy.copy(one)
        backend.nbytes = np.append(backend.nbytes, np.rint(density * elements).astype(np.int64))
        given.lay_out(backend, one.label, first, sizes)
        replaced |= {id(one): given, id(one.chunks): given.chunks}
    sources = copy.deepcopy(own, replaced)
    return SimpleNamespace(sources=sources, on_demand=backend, source_rows=reader.source_rows)


def _slabs_that_fit(reader: RowReader, pool_bytes: int) -> Layout:
    slabs = blocks.slabs(reader, pool_bytes)
    fit = FEWEST_BLOCKS * int(slabs.nbytes.max()) <= pool_bytes
    return slabs if fit else blocks.layout(reader, pool_bytes)


def _listed(members: list[Layout]) -> Layout:
    """The same blocks as `join` gives. Their digest was that of one list of all the rows."""
    joined = join(members)
    if type(joined) is Layout or any(type(member) is not Layout for member in members):
        return joined
    return Layout(joined.sizes, joined.nbytes, joined.rows_at(np.arange(joined.size)))


def _plain(value: object) -> object:
    """Some checkpoint formats give numbers back as arrays or tensors."""
    return value.tolist() if hasattr(value, "tolist") else value
