"""One attempt at a fetch: a request to each Dask worker, and its reply."""

from __future__ import annotations

import concurrent.futures
import time
from typing import TYPE_CHECKING, Any

from dask_torch_data._backends.request import WorkerRequest, destinations
from dask_torch_data._chunks.sockets import TICK
from dask_torch_data._context import FetchContext
from dask_torch_data._transport.connection import NearWire
from dask_torch_data._transport.pool import Line
from dask_torch_data._transport.session import SchedulerLost

if TYPE_CHECKING:
    from dask_torch_data._backends.cluster import ClusterBackend

_SUSPICIOUS_SILENCE = 2.0


class RetryableError(Exception):
    """A worker did not deliver, and the scheduler may know a better one."""

    def __init__(self, worker: str, cause: str, silence: float = 0.0) -> None:
        self.worker, self.cause, self.silence = worker, cause, silence


def exchange(
    backend: ClusterBackend, shares_of: dict[int, list[WorkerRequest]], context: FetchContext
) -> None:
    """Send every worker its request, and only then receive the replies."""
    connections, workers = backend.connections, backend.locations.workers
    requests = [
        _Request(backend, workers[holder], shares, context) for holder, shares in shares_of.items()
    ]
    borrowed = {request: connections.borrow(request.worker) for request in requests}
    lines = []
    try:
        for request in requests:
            if isinstance(line := borrowed[request], concurrent.futures.Future):
                line = borrowed[request] = connections.link.wait(line, request.on_silence)
                connections.warn_of_detours()
            request.send(line)
            lines.append(line)
        for request, line in zip(requests, lines, strict=True):
            request.receive(line)
            del borrowed[request]
            connections.give_back(request.worker, line)
    except OSError as error:
        connections.forget(request.worker)
        backend.locations.suspect(request.worker)
        raise RetryableError(request.worker, f"the connection failed ({error})") from error
    finally:
        for line in borrowed.values():
            connections.discard(line)


class _Request:
    """What one worker is asked for."""

    def __init__(
        self,
        backend: ClusterBackend,
        worker: str,
        shares: list[WorkerRequest],
        context: FetchContext,
    ) -> None:
        self.worker = worker
        self._backend, self._shares, self._context = backend, shares, context
        self._asks = backend.asks(shares)
        self._last_heard = 0.0

    def send(self, line: Line) -> None:
        # A worker remembers chunks by their fingerprints, so it seldom needs their tickets.
        fingerprinted = self._backend.fingerprints[self._shares[0].chunks[0]] is not None
        tickets = {} if fingerprinted else self._tickets()
        line.send((self._asks, tickets), on_silence=self.on_silence)
        self._context.counters.add(requests=1)

    def receive(self, line: Line) -> None:
        before = line.received
        reply = line.receive(self.on_silence)
        if reply[0] == "send tickets":
            line.send((self._asks, self._tickets()), on_silence=self.on_silence)
            reply = line.receive(self.on_silence)
        if reply[0] == "missing":
            raise RetryableError(
                self.worker, "it does not have a chunk that the scheduler lists there"
            )
        if reply[0] != "ok":
            raise self._backend.refusal(self._shares, *reply)
        fill = line.collect if isinstance(line, NearWire) else line.fill
        fill(destinations(self._shares, reply[1]), self.on_silence)
        self._context.counters.add(bytes_fetched=line.received - before)

    def on_silence(self, silence: float) -> None:
        """While the worker is silent, look for another that has its chunks."""
        backend, worker, timeout = self._backend, self.worker, self._context.timeout
        self._context.check()
        if silence <= TICK:
            self._last_heard = time.monotonic() - silence
        silence = time.monotonic() - self._last_heard  # with the time spent on the scheduler
        if silence >= timeout:
            raise RetryableError(worker, "it does not answer, and may be frozen", silence)
        link, keys = backend.connections.link, [backend.keys[chunk] for chunk in self._chunks()]
        try:
            within = min(silence, timeout - silence)
            copies = link.call("locate", keys=keys, needed=0, wait=0, within=within)["workers"]
        except SchedulerLost:
            return  # the worker may answer yet
        if any(worker not in holders for holders in copies):
            raise RetryableError(worker, "it has left the cluster", silence)
        suspicious = silence >= min(_SUSPICIOUS_SILENCE, timeout / 4)
        if suspicious and all(backend.locations.has_other(worker, others) for others in copies):
            backend.locations.suspect(worker)
            raise RetryableError(worker, "it does not answer", silence)

    def _chunks(self) -> list[int]:
        return [chunk for share in self._shares for chunk in share.chunks.tolist()]

    def _tickets(self) -> dict[int, Any]:
        """Say what the chunks' names stand for."""
        backend = self._backend
        return {
            int(backend.names[i]): (backend.keys[i], backend.outlines[i], backend.fingerprints[i])
            for i in self._chunks()
        }
