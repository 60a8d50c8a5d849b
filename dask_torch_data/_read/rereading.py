"""Warns of an order that loads on-demand chunks many times."""

from __future__ import annotations

from collections.abc import Iterable

from dask_torch_data._read.reader import DatasetReader
from dask_torch_data._sources import blocks

_AT_RANDOM = (
    "This order takes rows from all chunks at once, but the data is persist=False, so chunks that "
    "do not fit in the pool are re-read from storage many times in each epoch. Pass "
    "shuffle='block', or persist the data."
)


def warn_if_rereading(
    readers: Iterable[DatasetReader], is_shuffled: bool = False, pool_bytes: int | None = None
) -> None:
    """Warn once for each dataset. ``pool_bytes`` is that of a block order."""
    for reader in readers:
        if not reader.rows.on_demand:
            continue
        if pool_bytes:
            problem = _in_blocks(reader, pool_bytes)
        else:
            problem = _AT_RANDOM if is_shuffled else _in_order(reader)
        is_large = reader.rows.on_demand.nbytes.sum() > reader.pool_bytes
        reader.counters.note_order(reloads=bool(problem and is_large and not pool_bytes))
        if problem:
            reader.warn_once(problem)


def pool_for_few_loads(reader: DatasetReader, pool_bytes: int) -> int:
    """Return this pool, or a larger one if each chunk would be loaded many times with it."""
    many, few = blocks.tolerated_loads(reader.rows)
    if blocks.loads(reader.rows, pool_bytes) >= many:
        while blocks.loads(reader.rows, pool_bytes) > few:
            pool_bytes *= 2
    return pool_bytes


def _in_order(reader: DatasetReader) -> str | None:
    tiles = blocks.tiles(reader.rows, reader.pool_bytes)
    if not tiles or (loads := tiles.loads_in_order(2 * reader.pool_bytes)) < 2:
        return None
    return (
        "With shuffle=False these windows pass through more chunks than the pool holds before they "
        f"return to the first, so each is re-read from storage about {loads:.0f} times in an "
        "epoch. Pass shuffle='block', and pad=False to get every window once."
    )


def _in_blocks(reader: DatasetReader, pool_bytes: int) -> str | None:
    if (better := pool_for_few_loads(reader, pool_bytes)) == pool_bytes:
        return None
    also = (
        ""
        if blocks.pool_fits(reader.rows, better)
        else " That needs more memory, or fewer variables."
    )
    return (
        "These windows reach into neighbouring chunks, so each chunk is re-read from storage about "
        f"{blocks.loads(reader.rows, pool_bytes):.1f} times in an epoch. Pass "
        f"pool_bytes={better}, so that more neighbouring chunks stay together.{also}"
    )
