"""The ways to reach a process that has chunks. All are used alike: see `Connection`."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

import numpy as np

from dask_torch_data._cluster import shared_memory
from dask_torch_data._cluster.session import SchedulerSession
from dask_torch_data._shipped.chunks.shared_writes import WORTH_WRITING, Destination
from dask_torch_data._shipped.chunks.sockets import TICK, MessageSocket, OnSilence
from dask_torch_data._shipped.chunks.take import Result


class RetryableError(Exception):
    """A worker did not deliver, perhaps after ``silence`` seconds. Another one may."""

    def __init__(self, worker: str, cause: str, silence: float = 0.0) -> None:
        self.worker, self.cause, self.silence = worker, cause, silence


class ConnectionFailed(RetryableError):
    def __init__(self, worker: str, error: OSError) -> None:
        super().__init__(worker, f"the connection failed ({error})")


class Connection(Protocol):
    """Carries one message at a time, then its reply, and then the reply's bulk bytes.

    A `MessageSocket` is the plain kind, to a Dask worker or to a parent's `LocalServer`.
    """

    received: int  # bytes so far

    def send(self, message: Any, on_silence: OnSilence | None) -> None: ...

    def receive(self, on_silence: OnSilence | None) -> Any: ...

    def receive_bulk(self, views: Sequence[memoryview], on_silence: OnSilence | None) -> None: ...


class SharedMemoryConnection(MessageSocket):
    """A socket to a worker on this host, which writes bulk bytes straight to their place."""

    def receive_bulk(
        self, views: Sequence[memoryview], on_silence: OnSilence | None = None
    ) -> None:
        if sum(map(len, views)) < WORTH_WRITING:
            return super().receive_bulk(views, on_silence)
        views = list(filter(len, views))
        found = list(shared_memory.locate(views))
        destinations: list[Destination] = [
            (segment.handle if segment else None, offset, len(view))
            for view, (segment, offset) in zip(views, found, strict=True)
        ]
        written_to, request = {segment for segment, _ in found if segment}, object()
        for segment in written_to:
            segment.writers.add(request)
        self.send(destinations, on_silence)
        if self.receive(on_silence):  # or writing failed, and everything comes through the socket
            self.received += sum(length for handle, _, length in destinations if handle)
            views = [view for view, (segment, _) in zip(views, found, strict=True) if not segment]
        for segment in written_to:  # never after an error, since the worker may yet wake up
            segment.writers.remove(request)
        super().receive_bulk(views, on_silence)


class ProxyConnection:
    """Reaches a worker through the scheduler. ``forward`` takes a pickled message there."""

    def __init__(
        self, session: SchedulerSession, forward: Callable[[bytes], Coroutine[Any, Any, Any]]
    ) -> None:
        self._session, self._forward = session, forward
        self._pending: Future[Any] = Future()
        self._bulk = np.empty(0, np.uint8)
        self._silence = 0.0  # since the worker was last heard from
        self.received = 0

    def send(self, message: Any, on_silence: OnSilence | None) -> None:
        self._pending = self._session.start(self._ask(pickle.dumps(message, protocol=5)))

    def receive(self, on_silence: OnSilence | None) -> Any:
        def each_tick(_: float) -> None:
            self._silence += TICK
            if on_silence:
                on_silence(self._silence)

        self._silence = 0.0
        reply = self._session.wait(self._pending, each_tick)
        self._bulk = reply["bulk"]
        self.received += len(reply["reply"]) + len(self._bulk)
        return pickle.loads(reply["reply"])

    def receive_bulk(self, views: Sequence[memoryview], on_silence: OnSilence | None) -> None:
        start = 0
        for view in filter(len, views):
            np.asarray(view)[:] = self._bulk[start : (start := start + len(view))]

    def abort(self) -> None:
        self._pending.cancel()

    async def _ask(self, request: bytes) -> Any:
        while "ask again" in (reply := await self._forward(request)):
            request, self._silence = reply["ask again"], -TICK  # so the next tick is a heartbeat
        return reply


class InProcessConnection:
    """Answers in the calling thread, for chunks that are in this process."""

    def __init__(self, respond: Callable[[Any], Result]) -> None:
        self._respond = respond
        self.received = 0

    def send(self, message: Any, on_silence: OnSilence | None) -> None:
        self._reply, self._bulk = self._respond(message)

    def receive(self, on_silence: OnSilence | None) -> Any:
        return self._reply

    def receive_bulk(self, views: Sequence[memoryview], on_silence: OnSilence | None) -> None:
        self.received += sum(map(len, self._bulk))
        rest, left = iter(self._bulk), memoryview(b"")
        for view in views:  # which are cut at other places than the bulk bytes
            while view:
                left = left or next(rest)
                size = min(len(view), len(left))
                view[:size] = left[:size]
                view, left = view[size:], left[size:]
