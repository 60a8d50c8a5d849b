"""The handlers that serve rows from a Dask worker's memory."""

from __future__ import annotations

import asyncio
import concurrent.futures
import pickle
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import NoneType
from typing import Any

import numpy as np
from distributed.core import Status
from distributed.protocol import to_serialize

from dask_torch_data._chunks.buffers import BufferPool
from dask_torch_data._chunks.kinds import opened, outline, same_outline
from dask_torch_data._chunks.meta import READABLE, ChunkMeta, describe_chunk, identity
from dask_torch_data._chunks.protocol import Beat, answer, serve
from dask_torch_data._chunks.shared_writes import Door, can_open
from dask_torch_data._chunks.sockets import TICK, MessageSocket, detach
from dask_torch_data._chunks.take import Refused, Result
from dask_torch_data._server import PROTOCOL

UPGRADE = f"{PROTOCOL}_upgrade"
ASK = f"{PROTOCOL}_ask"

# What a chunk's name stands for: its key, outline and fingerprint.
Tickets = dict[int, tuple[Any, Any, int | None]]


def install(dask_worker: Any) -> None:
    """Add the handlers. This is no plugin, so nothing of ours runs when a worker starts."""
    if UPGRADE not in dask_worker.handlers:
        service = RowService(dask_worker)
        dask_worker.handlers.update({UPGRADE: service.upgrade, ASK: service.ask})


class RowService:
    """Finds chunks by name, verifies each once, and answers from threads of its own.

    It refers to chunks only weakly, so Dask stays free to move, spill and release them.
    """

    def __init__(self, worker: Any) -> None:
        self.worker = worker
        self.loop = asyncio.get_running_loop()
        self.verified: dict[int, Callable[[], Any]] = {}
        self.wires: set[MessageSocket] = set()
        self.memory = BufferPool()

    async def upgrade(self, comm: Any, door: Door | None = None) -> Status:
        """Turn this comm into a `MessageSocket`, and say whether the reader's memory can be opened."""
        near = door is not None and can_open(door)
        await comm.write("near" if near else "far")
        wire = MessageSocket(detach(comm), ticking=False)
        self.wires.add(wire)
        threading.Thread(target=self._serve, args=(wire, near), name=UPGRADE, daemon=True).start()
        return Status.dont_reply

    async def ask(self, request: bytes) -> dict[str, Any]:
        """Answer one request in Dask's own format, which the scheduler can pass on."""
        reply, bulk = await asyncio.to_thread(self.respond, pickle.loads(request), lambda: None)
        joined = self.memory.empty((sum(map(len, bulk)),), np.dtype(np.uint8))
        np.concatenate([joined[:0], *bulk], out=joined)
        return {"reply": pickle.dumps(reply, protocol=5), "bulk": to_serialize(joined)}

    def respond(self, request: tuple[list[Any], Tickets], beat: Beat) -> Result:
        asks, tickets = request

        def find(operation: str, names: np.ndarray) -> Iterable[Any]:
            if operation == "describe":
                return (self._describe(tickets[name][0], beat) for name in names.tolist())
            chunks = [self.verified.get(name, _nothing)() for name in names.tolist()]
            if NoneType not in map(type, chunks):
                return chunks
            if not tickets:
                raise Refused("send tickets")
            return self._one_by_one(names.tolist(), tickets, beat)

        return answer(asks, find, self.memory)

    def _serve(self, wire: MessageSocket, near: bool) -> None:
        try:
            serve(wire, self.respond, near)
        finally:
            self.wires.discard(wire)
            if not self.wires:
                self.memory.clear()

    def _describe(self, key: Any, beat: Beat) -> ChunkMeta:
        chunk = self._look_up(key, beat)
        summary = describe_chunk(chunk)
        if summary["outline"][0] in READABLE and summary["outline"][1]:
            self._remember(identity(key, summary), chunk)
        return summary

    def _one_by_one(self, names: list[int], tickets: Tickets, beat: Beat) -> Iterator[Any]:
        for position, name in enumerate(names):
            if (content := self.verified.get(name, _nothing)()) is None:
                key, expected, fingerprint = tickets[name]
                chunk = self._look_up(key, beat)
                if not same_outline(outline(chunk), expected):
                    raise Refused("misshapen", position, outline(chunk))
                if fingerprint is not None and describe_chunk(chunk)["fingerprint"] != fingerprint:
                    raise Refused("changed", position)
                content = self._remember(name, chunk)
            yield content

    def _remember(self, name: int, chunk: Any) -> Any:
        content = opened(chunk)
        self.verified[name] = weakref.ref(chunk) if content is chunk else lambda: content
        weakref.finalize(chunk, self.verified.pop, name, None).atexit = False
        return content

    def _look_up(self, key: Any, beat: Beat) -> Any:
        """Get a chunk on the event loop, the only place where it may be read back from disk."""

        async def get() -> Any:
            return self.worker.data[key]

        beat()
        try:
            lookup = asyncio.run_coroutine_threadsafe(get(), self.loop)
            while not concurrent.futures.wait([lookup], TICK).done:
                if self.worker.status in (Status.closed, Status.failed):
                    raise Refused("missing")
            return lookup.result()
        except (KeyError, OSError, RuntimeError):
            raise Refused("missing") from None


def _nothing() -> None:
    return None
