"""Reads states of version 1, and gives the block order that they point into."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from dask_torch_data._order.layouts import FEWEST_BLOCKS, Layout, join
from dask_torch_data._order.state import check_keys, new_state, state_number
from dask_torch_data._samplers.options import block_layout
from dask_torch_data._sources import blocks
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
    if saved.get("mode") != "block":
        return block_layout(dataset, pool_bytes, of_members=_listed)
    slabs = block_layout(dataset, pool_bytes, blocks.slabs, _listed)
    if slabs.least_pool <= pool_bytes:
        return slabs
    return block_layout(dataset, pool_bytes, _slabs_that_fit, _listed)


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
