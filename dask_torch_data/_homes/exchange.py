"""One attempt at a fetch: a request to each Dask worker, and its reply."""

from __future__ import annotations

import concurrent.futures
import time
from typing import TYPE_CHECKING, Any

from dask_torch_data._cluster.link import SchedulerLost
from dask_torch_data._cluster.nearby import NearWire
from dask_torch_data._cluster.routes import Line
from dask_torch_data._errand import Errand
from dask_torch_data._homes.gather import Share, destinations
from dask_torch_data._remote.wire import TICK

if TYPE_CHECKING:
    from dask_torch_data._homes.cluster import OnCluster

_SUSPICIOUS_SILENCE = 2.0


class Setback(Exception):
    """A worker did not deliver, and the scheduler may know a better one."""

    def __init__(self, worker: str, cause: str, silence: float = 0.0) -> None:
        self.worker, self.cause, self.silence = worker, cause, silence


def exchange(home: OnCluster, shares_of: dict[int, list[Share]], errand: Errand) -> None:
    """Send every worker its request, and only then receive the replies."""
    routes, workers = home.routes, home.placement.workers
    requests = [
        _Request(home, workers[holder], shares, errand) for holder, shares in shares_of.items()
    ]
    borrowed = {request: routes.borrow(request.worker) for request in requests}
    lines = []
    try:
        for request in requests:
            if isinstance(line := borrowed[request], concurrent.futures.Future):
                line = borrowed[request] = routes.link.wait(line, request.on_silence)
                routes.warn_of_detours()
            request.send(line)
            lines.append(line)
        for request, line in zip(requests, lines, strict=True):
            request.receive(line)
            del borrowed[request]
            routes.give_back(request.worker, line)
    except OSError as error:
        routes.forget(request.worker)
        home.placement.suspect(request.worker)
        raise Setback(request.worker, f"the connection failed ({error})") from error
    finally:
        for line in borrowed.values():
            routes.discard(line)


class _Request:
    """What one worker is asked for."""

    def __init__(self, home: OnCluster, worker: str, shares: list[Share], errand: Errand) -> None:
        self.worker = worker
        self._home, self._shares, self._errand = home, shares, errand
        self._asks = home.asks(shares)
        self._last_heard = 0.0

    def send(self, line: Line) -> None:
        # A worker remembers chunks by their fingerprints, so it seldom needs their tickets.
        fingerprinted = self._home.fingerprints[self._shares[0].chunks[0]] is not None
        tickets = {} if fingerprinted else self._tickets()
        line.send((self._asks, tickets), on_silence=self.on_silence)
        self._errand.meter.add(requests=1)

    def receive(self, line: Line) -> None:
        before = line.received
        reply = line.receive(self.on_silence)
        if reply[0] == "send tickets":
            line.send((self._asks, self._tickets()), on_silence=self.on_silence)
            reply = line.receive(self.on_silence)
        if reply[0] == "missing":
            raise Setback(self.worker, "it does not have a chunk that the scheduler lists there")
        if reply[0] != "ok":
            raise self._home.refusal(self._shares, *reply)
        fill = line.collect if isinstance(line, NearWire) else line.fill
        fill(destinations(self._shares, reply[1]), self.on_silence)
        self._errand.meter.add(bytes_fetched=line.received - before)

    def on_silence(self, silence: float) -> None:
        """While the worker is silent, look for another that has its chunks."""
        home, worker, timeout = self._home, self.worker, self._errand.timeout
        self._errand.check()
        if silence <= TICK:
            self._last_heard = time.monotonic() - silence
        silence = time.monotonic() - self._last_heard  # with the time spent on the scheduler
        if silence >= timeout:
            raise Setback(worker, "it does not answer, and may be frozen", silence)
        link, keys = home.routes.link, [home.keys[chunk] for chunk in self._chunks()]
        try:
            within = min(silence, timeout - silence)
            copies = link.call("locate", keys=keys, needed=0, wait=0, within=within)["workers"]
        except SchedulerLost:
            return  # the worker may answer yet
        if any(worker not in holders for holders in copies):
            raise Setback(worker, "it has left the cluster", silence)
        suspicious = silence >= min(_SUSPICIOUS_SILENCE, timeout / 4)
        if suspicious and all(home.placement.has_other(worker, others) for others in copies):
            home.placement.suspect(worker)
            raise Setback(worker, "it does not answer", silence)

    def _chunks(self) -> list[int]:
        return [chunk for share in self._shares for chunk in share.chunks.tolist()]

    def _tickets(self) -> dict[int, Any]:
        """Say what the chunks' names stand for."""
        home = self._home
        return {
            int(home.names[i]): (home.keys[i], home.outlines[i], home.fingerprints[i])
            for i in self._chunks()
        }
