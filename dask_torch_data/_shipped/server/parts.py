"""Receives the rows of results on a Dask worker.

A result's chunks wait in the worker's own store, so Dask counts and spills them. They have no task
yet, so it neither moves nor frees them. They are touched only on the event loop, as Dask does.
"""

from __future__ import annotations

import asyncio
import contextlib
import pickle
from typing import Any

import numpy as np
from distributed import Worker, get_worker
from distributed.protocol import Serialize, to_serialize

from dask_torch_data._shipped.chunks.protocol import Heartbeat
from dask_torch_data._shipped.chunks.results import Needed, Parts
from dask_torch_data._shipped.compat.comm import add_handlers, run_on_loop
from dask_torch_data._shipped.server import CALL, PARTS

# Rows that are sorted by chunk: each chunk and the end of its rows, their offsets, and the rows.
Piece = tuple[list[tuple[int, int]], np.ndarray, np.ndarray]

_DISMISSED = "it no longer has a part in the write"


class PartService:
    """Keeps the parts of each write until the scheduler says that it has ended."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.writes: dict[str, Parts] = {}
        self.enlisting = asyncio.Lock()
        self.watching: set[asyncio.Task[None]] = set()
        add_handlers(worker, {PARTS: self.handle})

    def respond(self, request: dict[str, Any], heartbeat: Heartbeat) -> tuple[str, object]:
        """Answer a rank with ``"ok"`` and the result, or ``"gone"`` or ``"failed"`` and why."""
        try:
            return "ok", run_on_loop(self.worker, self.handle(**request), heartbeat)
        except ConnectionError as error:
            return "gone", str(error)
        except Exception as error:
            return "failed", f"{type(error).__name__}: {error}"

    async def handle(self, write: str, row: bytes | None, step: str, **arguments: object) -> object:
        if row is None:  # so no rank has sent any yet, and there is nothing to copy
            return arguments["chunks"]
        async with self.enlisting:
            if write not in self.writes:
                await self._enlist(write, pickle.loads(row))
        if step == "copy":
            arguments["row"] = row
        return await getattr(self, f"_{step}")(write, **arguments)

    async def _put(self, write: str, pieces: list[Piece]) -> float:
        """Return how often each chunk has been read back from disk, on average."""
        parts = self._parts(write)
        for runs, offsets, rows in pieces:
            start = 0
            for chunk, stop in runs:
                parts.put(chunk, offsets[start:stop], rows[start:stop])
                start = stop
        return parts.reloads_each()

    async def _count(self, write: str, needed: dict[int, Needed]) -> dict[int, tuple[int, ...]]:
        """Return each chunk's `Missing`."""
        missing = {}
        for chunk, own in needed.items():
            missing[chunk] = tuple(self._parts(write).missing(chunk, own))
            await asyncio.sleep(0)
        return missing

    async def _copy(self, write: str, row: bytes, chunks: list[int], source: str) -> list[int]:
        """Get the rows that another worker has, and return the chunks that are now whole here."""
        ask, copied = getattr(self.worker.rpc(source), PARTS), []
        for chunk in chunks:
            rows = await ask(write=write, row=row, step="rows", chunk=chunk)
            parts = self._parts(write)
            if rows is not None and chunk not in parts.taken:
                parts.put_earlier(chunk, *pickle.loads(rows))
                copied.append(chunk)
        return copied

    async def _rows(self, write: str, chunk: int) -> Serialize | None:
        if chunk in (parts := self._parts(write)).taken:
            return None
        return to_serialize(pickle.dumps(parts.rows(chunk), protocol=5))

    async def _take(self, write: str, chunk: int, fill: np.ndarray | None) -> np.ndarray | None:
        return self._parts(write).take(chunk, fill)

    def _parts(self, write: str) -> Parts:
        """Call this again after each ``await``, since the write may have ended meanwhile."""
        if write not in self.writes:
            raise ConnectionError(_DISMISSED)
        return self.writes[write]

    async def _enlist(self, write: str, row: np.ndarray) -> None:
        if (sizes := await self._ask("enlist", write=write, worker=self.worker.address)) is None:
            raise ConnectionError(_DISMISSED)
        self.writes[write] = Parts(write, sizes, row, self.worker.data)
        self.watching.add(task := asyncio.create_task(self._clear_when_ended(write)))
        task.add_done_callback(self.watching.discard)

    async def _clear_when_ended(self, write: str) -> None:
        try:
            with contextlib.suppress(ConnectionError):
                await self._ask("wait_for_end", write=write)
        finally:
            self.writes.pop(write).clear()

    async def _ask(self, step: str, **arguments: str) -> list[int] | None:
        call = getattr(self.worker.scheduler, CALL)
        try:
            reply = await call(method="write", arguments={"step": step, "arguments": arguments})
        except (OSError, RuntimeError) as error:  # the scheduler or this worker has closed
            raise ConnectionError("it has lost its scheduler") from error
        return reply and reply["result"]


def take_part(write: str, row: bytes, chunk: int, fill: np.ndarray | None) -> np.ndarray:
    """The task that hands a finished chunk over to Dask. It runs again only if that is lost."""
    worker, rows = get_worker(), None
    if handle := worker.handlers.get(PARTS):
        with contextlib.suppress(ConnectionError):
            rows = run_on_loop(worker, handle(write, row, "take", chunk=chunk, fill=fill))
    if rows is None:
        raise RuntimeError(
            "These rows came from a Writer, and were lost with every Dask worker that had them. "
            "Write them again, and save the result to files if it must outlive its workers"
        )
    return rows
