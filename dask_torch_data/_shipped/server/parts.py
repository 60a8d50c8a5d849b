"""Receives the rows of results on a Dask worker.

A result's chunks wait in the worker's own store, so Dask counts and spills them. They have no task
yet, so it neither moves nor frees them. They are touched only on the event loop, as Dask does.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import itertools
import pickle
from collections.abc import Coroutine
from typing import Any

import numpy as np
from distributed import get_worker
from distributed.protocol import to_serialize

from dask_torch_data._shipped.chunks.protocol import Heartbeat
from dask_torch_data._shipped.chunks.results import Parts
from dask_torch_data._shipped.chunks.sockets import TICK
from dask_torch_data._shipped.compat.comm import add_handlers, has_stopped
from dask_torch_data._shipped.server import CALL, PARTS


class PartService:
    """Keeps the parts of each write until the scheduler says that it has ended."""

    def __init__(self, worker: Any) -> None:
        self.worker = worker
        self.writes: dict[str, Parts] = {}
        self.taken: dict[str, set[int]] = {}  # the chunks that have been handed over to Dask
        self.enlisting = asyncio.Lock()
        self.watching: set[asyncio.Task[None]] = set()
        add_handlers(worker, {PARTS: self.handle})

    def respond(self, request: dict[str, Any], heartbeat: Heartbeat) -> tuple[str, Any]:
        """Answer a rank with ``"ok"`` and the result, or ``"gone"`` or ``"failed"`` and why."""
        try:
            return "ok", _on_loop(self.worker, self.handle(**request), heartbeat)
        except (ConnectionError, concurrent.futures.CancelledError) as error:
            return "gone", str(error)
        except Exception as error:
            return "failed", f"{type(error).__name__}: {error}"

    async def handle(self, write: str, row: bytes | None, step: str, **arguments: Any) -> Any:
        if row is None:  # so no rank has sent any yet, and there is nothing to copy
            return arguments["chunks"]
        async with self.enlisting:
            if write not in self.writes:
                if (
                    sizes := await self._ask("enlist", write=write, worker=self.worker.address)
                ) is None:
                    raise ConnectionError("it no longer has a part in the write")
                like = pickle.loads(row)
                self.writes[write] = Parts(write, dict(enumerate(sizes)), like, self.worker.data)
                self.taken[write] = set()
                self.watching.add(task := asyncio.create_task(self._clear_when_ended(write)))
                task.add_done_callback(self.watching.discard)
        if step == "copy":
            arguments["row"] = row
        return await getattr(self, f"_{step}")(write, **arguments)

    async def _put(
        self, write: str, runs: list[tuple[int, int]], offsets: np.ndarray, values: np.ndarray
    ) -> float:
        """Return how often each chunk has been read back from disk, on average."""
        stops, parts = itertools.accumulate(count for _, count in runs), self._parts(write)
        for (chunk, count), stop in zip(runs, stops, strict=True):
            if chunk not in self.taken[write]:  # or these rows were sent twice, and are late
                parts.put(chunk, offsets[stop - count : stop], values[stop - count : stop])
        return parts.reloads_each()

    async def _count(self, write: str, needed: dict[int, Any]) -> dict[int, Any]:
        missing = {}
        for chunk, own in needed.items():
            missing[chunk] = tuple(self._parts(write).complete(chunk, None, own))
            await asyncio.sleep(0)
        return missing

    async def _copy(self, write: str, row: bytes, chunks: list[int], source: str) -> list[int]:
        """Get the rows that another worker has, and return the chunks that are now whole here."""
        ask, copied = getattr(self.worker.rpc(source), PARTS), []
        for chunk in chunks:
            rows = await ask(write=write, row=row, step="rows", chunk=chunk)
            parts = self._parts(write)
            if rows is not None and chunk not in self.taken[write]:
                parts.put_earlier(chunk, *pickle.loads(rows))
                copied.append(chunk)
        return copied

    async def _rows(self, write: str, chunk: int) -> Any:
        if chunk in self.taken[write]:
            return None
        return to_serialize(pickle.dumps(self._parts(write).rows(chunk), protocol=5))

    async def _take(self, write: str, chunk: int, fill: np.ndarray | None) -> np.ndarray | None:
        if chunk in self.taken[write]:
            return None
        self.taken[write].add(chunk)
        return self._parts(write).take(chunk, fill)

    def _parts(self, write: str) -> Parts:
        if write not in self.writes:
            raise ConnectionError("it no longer has a part in the write")
        return self.writes[write]

    async def _clear_when_ended(self, write: str) -> None:
        try:
            with contextlib.suppress(ConnectionError):
                await self._ask("wait_for_end", write=write)
        finally:
            del self.taken[write]
            self.writes.pop(write).clear()

    async def _ask(self, step: str, **arguments: Any) -> Any:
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
            rows = _on_loop(
                worker, handle(write, row, "take", chunk=chunk, fill=fill), lambda: None
            )
    if rows is None:
        raise RuntimeError(
            "These rows came from a Writer, and were lost with every Dask worker that had them. "
            "Write them again, and save the result to files if it must outlive its workers"
        )
    return rows


def _on_loop(worker: Any, coroutine: Coroutine[Any, Any, Any], heartbeat: Heartbeat) -> Any:
    running = asyncio.run_coroutine_threadsafe(coroutine, worker.loop.asyncio_loop)
    while not concurrent.futures.wait([running], TICK).done:
        if has_stopped(worker):
            raise ConnectionError("the worker has closed")
        heartbeat()
    return running.result()
