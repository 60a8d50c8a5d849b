"""Spreads the chunks under a `map_rows` evenly over the workers' threads.

A row's function runs where the row is, so the worker with the most rows sets an epoch's pace. Dask
leaves more chunks on the workers that start first, and none on those that join later.
"""

from __future__ import annotations

import asyncio
import time
from typing import Any, NamedTuple

from dask_torch_data._shipped.compat.placement import Capacity, Placement
from dask_torch_data._shipped.compat.scheduler import Tasks

_STALLED_SECONDS = 30.0  # with no chunk arriving, after which the rest stay where they are


class Chunk(NamedTuple):
    key: Any
    nbytes: int
    worker: str
    may_move: bool


class Move(NamedTuple):
    chunk: Chunk
    to: str


class Spreader:
    def __init__(self, tasks: Tasks) -> None:
        self._tasks, self._placement = tasks, Placement(tasks.scheduler)
        self._running: dict[tuple[Any, ...], asyncio.Task[None]] = {}  # which all ranks wait for

    async def spread(self, keys: tuple[Any, ...], wait: float) -> None:
        """Move chunks, and go on in the background if that takes more than ``wait`` seconds."""
        if (task := self._running.get(keys)) is None:
            task = self._running[keys] = asyncio.create_task(self._spread(keys))
            task.add_done_callback(lambda _: self._running.pop(keys))
        await asyncio.wait([task], timeout=wait)

    async def _spread(self, keys: tuple[Any, ...]) -> None:
        chunks = [
            Chunk(key, self._tasks.nbytes(key), workers[0], not self._placement.is_restricted(key))
            for key in keys
            if len(workers := self._tasks.workers_with(key)) == 1  # readers share several copies
        ]
        moves = await asyncio.to_thread(plan_moves, chunks, self._placement.capacities())
        progress, pause = time.monotonic(), 0.005
        while time.monotonic() - progress < _STALLED_SECONDS:
            running, count = self._placement.capacities(), len(moves)
            moves = [move for move in moves if move.to in running and not self._advance(move)]
            if not moves:
                return
            progress = time.monotonic() if len(moves) < count else progress
            await asyncio.sleep(pause := min(pause * 1.5, 1))

    def _advance(self, move: Move) -> bool:
        """Take a move's next step, and tell whether it is over."""
        workers = self._tasks.workers_with(move.chunk.key)
        if move.chunk.worker not in workers:
            return True
        if has_arrived := move.to in workers:
            self._placement.drop(move.chunk.key, move.chunk.worker)
        else:
            self._placement.copy([move.chunk.key], move.to)
        return has_arrived


def plan_moves(chunks: list[Chunk], workers: dict[str, Capacity]) -> list[Move]:
    """Take chunks from the worker with the most bytes for each thread, as long as that helps."""
    held = dict.fromkeys(workers, 0)
    free = {worker: capacity.free_bytes for worker, capacity in workers.items()}
    movable: dict[str, list[Chunk]] = {worker: [] for worker in workers}  # the smallest last
    for chunk in sorted(chunks, key=lambda chunk: -chunk.nbytes):
        if chunk.worker in workers:
            held[chunk.worker] += chunk.nbytes
            movable[chunk.worker] += [chunk] if chunk.may_move else []

    def load(worker: str, more: int = 0) -> float:
        return (held[worker] + more) / workers[worker].threads

    moves = []
    while workers and movable[busiest := max(workers, key=load)]:
        chunk = movable[busiest].pop()
        loads = {one: load(one, chunk.nbytes) for one in workers if free[one] >= chunk.nbytes}
        if not loads or min(loads.values()) >= load(busiest):
            break
        to = min(loads, key=loads.__getitem__)
        held[busiest] -= chunk.nbytes
        held[to] += chunk.nbytes
        free[to] -= chunk.nbytes
        moves.append(Move(chunk, to))
    return moves
