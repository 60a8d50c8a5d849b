"""Reads states of version 1, and gives the block order that they point into."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from dask_torch_data._order.blocks import FEWEST_BLOCKS, Layout, join
from dask_torch_data._order.position import check_keys, new_state, state_number
from dask_torch_data._samplers.options import block_layout
from dask_torch_data._sources import blocks
from dask_torch_data._sources.chunked import Chunked
from dask_torch_data._sources.map_rows import Mapped
from dask_torch_data._sources.row_reader import RowReader

_NOT_OF_THE_ORDER = {"version", "epoch", "position", "exhausted", "rows_before"}


def upgraded(state: Any, owner: str) -> Any:
    """Return a state of version 1 as one of version 2, and anything else as it is."""
    check_keys(state, owner, {"version"})
    if state_number("version", state["version"], 1) != 1:
        return state
    exhausted = state.get("exhausted") is True
    if "snapshot" not in state:
        check_keys(state, owner, {"mode", "rows", "seed", "epoch", "position"})
        order = {key: _plain(state[key]) for key in state.keys() - _NOT_OF_THE_ORDER}
        return new_state(state["epoch"], state["position"], order, exhausted=exhausted)
    check_keys(state, owner, {"length", "epoch", "count", "finished"})
    replay = {
        **{key: state[key] for key in ("count", "finished", "snapshot")},
        "rows_before": state.get("rows_before", 0),
        "is_numbered": state["epoch"] is not None,
        "saved_by": None,
    }
    order = {"mode": "replay", "length": _plain(state["length"])}
    return new_state(state["epoch"] or 0, state["count"], order, replay, exhausted)


def layout(dataset: Any, pool_bytes: int, saved: Mapping[str, Any]) -> Layout:
    """The plain block order kept to slabs along axis 0 wherever those fitted the pool."""

    def made_by(blocks_of: Callable[[RowReader, int], Layout]) -> Layout:
        return block_layout(
            dataset, pool_bytes, lambda rows, pool: blocks_of(_as_given(rows), pool), _listed
        )

    if saved.get("mode") != "block":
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
    replaced: dict[int, Any] = {id(one): one for one in reader.backends} | {id(pool): backend}
    for one in (one for one in stored if one.given_lengths):
        sizes = [one.given_lengths, *(axis.sizes.tolist() for axis in one.axes[1:])]
        elements = functools.reduce(np.multiply.outer, map(np.array, sizes)).ravel()
        density = pool.nbytes[one.chunks].sum() / elements.sum()
        first, given = len(backend.nbytes), copy.copy(one)
        backend.nbytes = np.append(backend.nbytes, np.rint(density * elements).astype(np.int64))
        Chunked.__init__(given, backend, one.label, first, sizes)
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


def _plain(value: Any) -> Any:
    """Some checkpoint formats give numbers back as arrays or tensors."""
    return value.tolist() if hasattr(value, "tolist") else value
