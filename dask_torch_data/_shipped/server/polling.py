"""Heartbeats for requests that come through the scheduler, which passes on one reply for each."""

from __future__ import annotations

import asyncio
import time
import uuid
from collections.abc import Callable
from typing import Any

from dask_torch_data._shipped.chunks.protocol import Heartbeat
from dask_torch_data._shipped.chunks.sockets import TICK
from dask_torch_data._shipped.chunks.take import Result
from dask_torch_data._threads import DaemonExecutor

_MOST_THREADS = 256  # which mostly wait
_ABANDONED_SECONDS = 10.0


class _Request:
    answer: asyncio.Future[Result]

    def __init__(self) -> None:
        self.asked, self.heard = time.monotonic(), 0.0

    def heartbeat(self) -> None:
        self.heard = time.monotonic()
        if self.heard - self.asked > _ABANDONED_SECONDS:
            raise ConnectionError("the reader has stopped asking")


class PolledRequests:
    """Answers in place of a heartbeat with a ticket, which the reader sends back at once."""

    def __init__(self, respond: Callable[[Any, Heartbeat], Result]) -> None:
        self._respond = respond
        self._executor = DaemonExecutor(_MOST_THREADS, "respond")
        self._tickets: dict[str, _Request] = {}

    async def answer(self, message: Any) -> Result | str:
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
            request.asked = time.monotonic()
            if (await asyncio.wait([request.answer], timeout=TICK / 2))[0]:
                return request.answer.result()
            if request.heard > request.asked:
                self._tickets[ticket := uuid.uuid4().hex] = request
                loop.call_later(_ABANDONED_SECONDS, self._tickets.pop, ticket, None)
                return ticket
