"""Receives the rows of results on a Dask worker.

A result's chunks wait in the worker's own store, so Dask counts and spills them. They have no task
yet, so it neither moves nor frees them. They are touched only on the event loop, as Dask does.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import itertools
from collections.abc import Coroutine
from typing import Any

import numpy as np
from distributed import get_worker

from dask_torch_data._chunks.parts import Parts
from dask_torch_data._chunks.protocol import Heartbeat
from dask_torch_data._chunks.sockets import TICK
from dask_torch_data._compat.comm import has_stopped
from dask_torch_data._server import CALL


class PartService:
    """Keeps the parts of each write until the scheduler says that it has ended."""

    def __init__(self, worker: Any) -> None:
        self.worker = worker
        self.writes: dict[str, Parts] = {}
        self.completed: set[str] = set()
        self.enlisting = asyncio.Lock()
        self.watching: set[asyncio.Task[None]] = set()

    def respond(self, request: dict[str, Any], heartbeat: Heartbeat) -> tuple[str, Any]:
        """Answer ``"ok"`` with the result, ``"ended"``, or ``"failed"`` with the cause.

        The result of a put is how often each chunk has been read back from disk, on average.
        """
        try:
            return _on_loop(self.worker, self._respond(**request), heartbeat)
        except Exception as error:
            return "failed", f"{type(error).__name__}: {error}"

    async def _respond(self, write: str, row: np.ndarray, step: str, **arguments: Any) -> Any:
        async with self.enlisting:
            if write not in self.writes:
                sizes = await self._ask("enlist", write=write, worker=self.worker.address)
                if sizes is None:
                    return "ended", None
                self.writes[write] = Parts(write, dict(sizes), row, self.worker.data)
                self.watching.add(task := asyncio.create_task(self._clear_when_ended(write)))
                task.add_done_callback(self.watching.discard)
        if step == "put":
            self._put(write, **arguments)
            return "ok", self.writes[write].reloads / len(self.writes[write].sizes)
        return await self._complete(write, **arguments)

    def _put(
        self, write: str, runs: list[tuple[int, int]], offsets: np.ndarray, values: np.ndarray
    ) -> None:
        if write in self.completed:  # so these rows were sent again, and have been put already
            return
        stops = itertools.accumulate(count for _, count in runs)
        for (chunk, count), stop in zip(runs, stops, strict=True):
            self.writes[write].put(chunk, offsets[stop - count : stop], values[stop - count : stop])

    async def _complete(
        self, write: str, fill: np.ndarray | None, needed: dict[int, Any]
    ) -> tuple[str, Any]:
        self.completed.add(write)
        parts, missing = self.writes[write], {}
        for chunk in parts.sizes:
            missing[chunk] = tuple(parts.complete(chunk, fill, needed[chunk]))
            await asyncio.sleep(0)
            if write not in self.writes:
                return "ended", None
        return "ok", missing

    async def _clear_when_ended(self, write: str) -> None:
        try:
            with contextlib.suppress(OSError, RuntimeError):  # the scheduler or this worker closed
                await self._ask("wait_for_end", write=write)
        finally:
            self.completed.discard(write)
            self.writes.pop(write).clear()

    async def _ask(self, step: str, **arguments: Any) -> Any:
        call = getattr(self.worker.scheduler, CALL)
        reply = await call(method="write", arguments={"step": step, "arguments": arguments})
        return reply and reply["result"]


def take_part(key: str) -> np.ndarray:
    """The task that hands a finished chunk over to Dask. It runs again only if that is lost."""
    worker = get_worker()

    async def take() -> Any:
        if (chunk := worker.data.get(key)) is not None:
            del worker.data[key]
        return chunk

    if (chunk := _on_loop(worker, take(), lambda: None)) is None:
        raise RuntimeError(
            "These rows came from a Writer, and were lost with their Dask worker. Write them "
            "again, and save the result to files if it must outlive a worker"
        )
    return chunk


def _on_loop(worker: Any, coroutine: Coroutine[Any, Any, Any], heartbeat: Heartbeat) -> Any:
    running = asyncio.run_coroutine_threadsafe(coroutine, worker.loop.asyncio_loop)
    while not concurrent.futures.wait([running], TICK).done:
        if has_stopped(worker):
            raise ConnectionError("the worker has closed")
        heartbeat()
    return running.result()
