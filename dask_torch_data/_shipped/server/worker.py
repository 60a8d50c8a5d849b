"""The handlers that serve rows from a Dask worker's memory."""

from __future__ import annotations

import asyncio
import functools
import pickle
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import NoneType
from typing import Any, TypedDict

import numpy as np
from dask.typing import Key
from distributed import Worker
from distributed.comm import Comm
from distributed.protocol import to_serialize

from dask_torch_data._process import DaemonExecutor
from dask_torch_data._shipped.chunks.buffers import ExpiringBufferPool, Handle, can_open
from dask_torch_data._shipped.chunks.meta import (
    READABLE,
    Chunk,
    ChunkMeta,
    Opened,
    Schema,
    chunk_id,
    describe_chunk,
    opened,
    same_schema,
    schema_of,
)
from dask_torch_data._shipped.chunks.protocol import Heartbeat, answer, refusal_to_send, serve
from dask_torch_data._shipped.chunks.sockets import TICK, MessageSocket
from dask_torch_data._shipped.chunks.take import Refused, Result
from dask_torch_data._shipped.compat.comm import (
    NO_REPLY,
    add_handlers,
    detach,
    is_short_of_memory,
    is_spilled,
    run_on_loop,
)
from dask_torch_data._shipped.server import PROTOCOL, shards
from dask_torch_data._shipped.server.mapping import MapService
from dask_torch_data._shipped.server.parts import PartService

UPGRADE = f"{PROTOCOL}_upgrade"
FETCH = f"{PROTOCOL}_fetch"

# What a chunk's id stands for: its key, schema and fingerprint.
ChunkSpecs = dict[int, tuple[Key, Schema, int | None]]
# A reply that the scheduler passes on: a pickle and its bulk bytes, or a request to send instead.
Relayed = TypedDict(
    "Relayed", {"reply": bytes, "bulk": np.ndarray, "ask again": bytes}, total=False
)

_MOST_THREADS = 256  # which mostly wait
_ABANDONED_SECONDS = 10.0


def install(dask_worker: Worker) -> None:
    """Add the handlers. This is no plugin, so nothing of ours runs when a worker starts."""
    service = RowService(dask_worker)
    add_handlers(dask_worker, {UPGRADE: service.upgrade, FETCH: service.fetch})


class RowService:
    """Finds chunks by id, verifies each once, and answers from threads of its own.

    It refers to chunks only weakly, so Dask stays free to move, spill and release them.
    """

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.verified: dict[int, Callable[[], object]] = {}
        self.services: dict[str, Callable[[dict[str, Any], Heartbeat], object]] = {
            "parts": PartService(worker).respond,
            "shards": functools.partial(shards.respond, worker),
        }
        self.connections: set[MessageSocket] = set()
        self.buffers = ExpiringBufferPool(keep=8)  # for one reader's four fetches of two sources
        self.mapping = MapService(worker)
        self.polled = PolledRequests(self.respond)

    async def upgrade(self, comm: Comm, handle: Handle | None = None) -> object:
        """Turn this comm into a `MessageSocket`, and say if the reader's memory can be opened."""
        same_host = handle is not None and can_open(handle)
        await comm.write({"same_host": same_host})
        connection = MessageSocket(detach(comm), ticking=False)
        self.connections.add(connection)
        threading.Thread(
            target=self._serve, args=(connection, same_host), name=UPGRADE, daemon=True
        ).start()
        return NO_REPLY

    async def fetch(self, request: bytes) -> Relayed:
        """Answer one request in Dask's own format, which the scheduler can pass on.

        If that takes long, the answer is a request to send instead, as ``"ask again"``.
        """
        result = await self.polled.answer(pickle.loads(request))
        if isinstance(result, str):
            return {"ask again": pickle.dumps(result)}
        reply, bulk = result
        try:
            pickled = pickle.dumps(reply, protocol=5)
        except Exception as error:
            pickled, bulk = pickle.dumps(refusal_to_send(reply, error)), []
        joined = self.buffers.empty((sum(map(len, bulk)),), np.dtype(np.uint8))
        np.concatenate([joined[:0], *bulk], out=joined)
        return {"reply": pickled, "bulk": to_serialize(joined)}

    def respond(self, request: Any, heartbeat: Heartbeat) -> Result:
        """Answer a reader's operations and their `ChunkSpecs`, or a dict for another service."""
        if isinstance(request, dict):
            return self.services[request.pop("service")](request, heartbeat), []
        operations, specs = request
        if is_short_of_memory(self.worker):
            self.buffers.clear()

        def find(operation: str, ids: np.ndarray) -> Iterable[object]:
            if operation == "describe":
                return (self._describe(specs[id_][0], heartbeat) for id_ in ids.tolist())
            if operation == "index":
                if not specs:
                    raise Refused("send specs")
                return (self._look_up(specs[id_][0], heartbeat).index for id_ in ids.tolist())
            chunks = [self.verified.get(id_, _nothing)() for id_ in ids.tolist()]
            if NoneType not in map(type, chunks):
                return chunks
            if not specs:
                raise Refused("send specs")
            return self._verify_each(ids.tolist(), specs, heartbeat)

        map_rows = functools.partial(self.mapping.perform, heartbeat)
        # A chunk that was spilled must be verified again, so it is among the specs.
        from_disk = any(is_spilled(self.worker, spec[0]) for spec in specs.values())
        return answer(operations, find, self.buffers, from_disk=from_disk, map_rows=map_rows)

    def _serve(self, connection: MessageSocket, same_host: bool) -> None:
        try:
            serve(connection, self.respond, same_host)
        finally:
            self.connections.discard(connection)

    def _describe(self, key: Key, heartbeat: Heartbeat) -> ChunkMeta:
        chunk = self._look_up(key, heartbeat)
        meta = describe_chunk(chunk, content := opened(chunk))
        if meta["schema"][0] in READABLE and meta["schema"][1]:
            self._remember(chunk_id(key, meta), chunk, content)
        return meta

    def _verify_each(
        self, ids: list[int], specs: ChunkSpecs, heartbeat: Heartbeat
    ) -> Iterator[object]:
        for position, id_ in enumerate(ids):
            if (content := self.verified.get(id_, _nothing)()) is None:
                key, expected, fingerprint = specs[id_]
                chunk = self._look_up(key, heartbeat)
                if not same_schema(schema_of(chunk), expected):
                    raise Refused("changed", position, schema_of(chunk))
                content = opened(chunk)
                meta = None if fingerprint is None else describe_chunk(chunk, content)
                if meta and meta["fingerprint"] != fingerprint:
                    raise Refused("changed", position)
                self._remember(id_, chunk, content)
            yield content

    def _remember(self, id_: int, chunk: Chunk, content: Opened) -> None:
        self.verified[id_] = weakref.ref(chunk) if content is chunk else lambda: content
        weakref.finalize(chunk, self.verified.pop, id_, None).atexit = False

    def _look_up(self, key: Key, heartbeat: Heartbeat) -> Any:
        """Get a chunk on the event loop, the only place where it may be read back from disk."""

        async def get() -> object:
            return self.worker.data[key]

        heartbeat()
        try:
            return run_on_loop(self.worker, get())
        except (KeyError, OSError, RuntimeError):
            raise Refused("missing") from None


def _nothing() -> None:
    return None


class _Request:
    answer: asyncio.Future[Result]
    heard = 0.0
    is_abandoned = False

    def heartbeat(self) -> None:
        self.heard = time.monotonic()
        if self.is_abandoned:
            raise ConnectionError("the reader has stopped asking")


class PolledRequests:
    """Answers in place of a heartbeat with a ticket, which the reader sends back at once."""

    def __init__(self, respond: Callable[[object, Heartbeat], Result]) -> None:
        self._respond = respond
        self._executor = DaemonExecutor(_MOST_THREADS, "respond")
        self._tickets: dict[str, _Request] = {}

    async def answer(self, message: object) -> Result | str:
        """Return the answer to a message or a ticket, or else a new ticket."""
        loop = asyncio.get_running_loop()
        if not isinstance(message, str):
            request = _Request()
            request.answer = loop.run_in_executor(
                self._executor, self._respond, message, request.heartbeat
            )
        elif message in self._tickets:
            request = self._tickets.pop(message)
        else:
            return ("missing", 0), []  # it has expired, so the reader should start again
        while True:
            asked = time.monotonic()
            if (await asyncio.wait([request.answer], timeout=TICK / 2))[0]:
                return request.answer.result()
            if request.heard > asked:
                self._tickets[ticket := uuid.uuid4().hex] = request
                loop.call_later(_ABANDONED_SECONDS, self._expire, ticket)
                return ticket

    def _expire(self, ticket: str) -> None:
        if request := self._tickets.pop(ticket, None):
            request.is_abandoned = True
