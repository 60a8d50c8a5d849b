"""Starts a table's actors and calls them, always under a deadline.

Dask's ``Actor`` handle has no time-out, and by default sends every call through the scheduler. So
this module and `_shard.read_chunk` speak the workers' ``actor_execute`` request themselves.
"""

from __future__ import annotations

import asyncio
import contextlib
import uuid
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from distributed import Client, Future
from distributed.protocol import to_serialize

from dask_torch_data import _config, _shipping
from dask_torch_data._cluster import connect
from dask_torch_data._cluster.endpoint import Endpoint
from dask_torch_data._deadline import Deadline
from dask_torch_data._errors import DataUnavailableError
from dask_torch_data.embedding._shard import find_shards, new_actor

_WATCH_SECONDS = 0.5  # how long a call runs before the scheduler is asked whether it can succeed
_RETRY_SECONDS = 0.1
CLEANUP_SECONDS = 2  # how long to wait for a request that only frees space

Request = dict[str, Any]
Place = tuple[str, str]  # the key of a shard's actor, and its worker


class ShardLost(DataUnavailableError):
    """A shard's rows no longer exist."""


class _Failed(NamedTuple):
    """A request that a shard did not answer, perhaps because it is elsewhere now."""

    cause: str = ""
    is_lost: bool = False


def ask(client: Client, method: Callable[..., Awaitable[Any]], *args: Any, **kwargs: Any) -> Any:
    """Call a method of the client or of its scheduler, but give up on a silent scheduler."""
    timeout = _config.seconds("timeout")

    async def call() -> Any:
        return await method(*args, **kwargs)  # on the client's loop, its methods are awaitable

    asking = asyncio.run_coroutine_threadsafe(call(), client.loop.asyncio_loop)
    try:
        return asking.result(timeout)
    except OSError as error:
        raise DataUnavailableError(
            f"The Dask scheduler failed to answer within {timeout:g} s ({error!r}). "
            "Check that it is running."
        ) from error
    finally:
        asking.cancel()


@contextlib.contextmanager
def started(client: Client, workers: Sequence[str]) -> Iterator[list[Future]]:
    """Start a blank shard on each of ``workers``. They last only if published within the block."""
    token, timeout = uuid.uuid4().hex, _config.seconds("timeout")
    futures = [
        client.submit(
            _shipping.ByValue(new_actor),
            key=f"table-shard-{token}{index:04x}",
            actor=True,
            workers=[worker],
            priority=1_000_000,
        )
        for index, worker in enumerate(workers)
    ]
    try:
        with connect.seceded():
            for worker, future in zip(workers, futures, strict=True):
                try:
                    error = future.exception(timeout)
                except TimeoutError:
                    raise DataUnavailableError(
                        f"Starting a shard needs a free thread for a moment, but {worker} had "
                        f"none for {timeout:g} s. Try again later, or raise torch-data.timeout."
                    ) from None
                if error:
                    raise error
        with Endpoint.of(client).joined() as connections:
            connections.session.call("keep_shards", keys=[future.key for future in futures])
        yield futures
    finally:
        for future in futures:
            future.release()


class Actors:
    """The shards of one table, as seen from one client."""

    def __init__(self, client: Client, name: str, keys: Sequence[str], workers: Sequence[str]):
        self.client, self.name, self.keys = client, name, keys
        self._places: list[Place] = list(zip(keys, workers, strict=True))  # as last heard
        self._direct: dict[str, bool] = {}  # the route to each worker that last answered

    def attempt(
        self, requests: Mapping[int, Request], *, repeatable: bool, timeout: float | None = None
    ) -> dict[int, Any]:
        """Send each shard its request, all at once, and return each one's result or error.

        A request that is not ``repeatable`` is sent again only after its shard has moved.
        """
        if not requests:
            return {}
        timeout = timeout or _config.seconds("timeout")
        gathering = asyncio.run_coroutine_threadsafe(
            self._gather(requests, repeatable, timeout), self.client.loop.asyncio_loop
        )
        try:
            return gathering.result(timeout + 1)
        except TimeoutError:  # the client was closed meanwhile, and its loop with it
            return {shard: self._unanswered(shard, "the client stopped") for shard in requests}
        finally:
            gathering.cancel()

    def call(self, requests: Mapping[int, Request], *, repeatable: bool = True) -> dict[int, Any]:
        """Like `attempt`, but raise if any shard failed."""
        outcomes = self.attempt(requests, repeatable=repeatable)
        if error := worst_error(outcomes.values()):
            raise error
        return outcomes

    def run_jobs(self, jobs: Sequence[tuple[int, Request]]) -> list[Any]:
        """Run ``(shard, request)`` jobs, one at a time on each shard, and return their results."""
        queues: dict[int, list[int]] = {}
        for position, (shard, _) in enumerate(jobs):
            queues.setdefault(shard, []).append(position)
        results = [None] * len(jobs)
        for heads in zip_longest(*queues.values()):
            positions = [position for position in heads if position is not None]
            outcomes = self.call(dict(jobs[position] for position in positions), repeatable=False)
            for position in positions:
                results[position] = outcomes[jobs[position][0]]
        return results

    def free(self) -> None:
        """Empty the shards now. Dask frees them too, but until then they would accept pushes."""
        requests = {shard: {"method": "free"} for shard in range(len(self.keys))}
        self.attempt(requests, repeatable=True, timeout=CLEANUP_SECONDS)

    def responsive(self) -> int | None:
        """Return a shard whose worker answered its last request, if there is one."""
        return next((i for i, place in enumerate(self._places) if place[1] in self._direct), None)

    def failure_message(self, shard: int, cause: str) -> str:
        return (
            f"Cannot reach shard {shard} of table {self.name!r} on worker {self._places[shard][1]} "
            f"({cause}). If the worker is only slow, raise torch-data.timeout. If it is gone, "
            f"restore the last save with ShardedTable.load(path, {self.name!r}, overwrite=True)."
        )

    async def _gather(
        self, requests: Mapping[int, Request], repeatable: bool, timeout: float
    ) -> dict[int, Any]:
        def start(shard: int) -> asyncio.Task[Any]:
            place = places[shard] = self._places[shard]
            return asyncio.create_task(self._outcome(place, requests[shard], repeatable, timeout))

        def cancel(shard: int) -> None:
            if tasks[shard].cancel():  # not awaited: closing a frozen worker's connection can block
                self._direct.pop(places[shard][1], None)

        places: dict[int, Place] = {}
        tasks = {shard: start(shard) for shard in requests}
        deadline = Deadline(timeout)
        outcomes: dict[int, Any] = {}
        try:
            while len(outcomes) < len(tasks) and not deadline.expired:
                waiting = {shard: task for shard, task in tasks.items() if shard not in outcomes}
                await asyncio.wait(waiting.values(), timeout=min(deadline.left, _WATCH_SECONDS))
                ended = {shard: task.result() for shard, task in waiting.items() if task.done()}
                outcomes |= {one: own for one, own in ended.items() if not isinstance(own, _Failed)}
                for shard, place in (await self._find(waiting.keys() - outcomes)).items():
                    if place and place != places[shard]:
                        cancel(shard)
                        self._places[shard] = place
                        tasks[shard] = start(shard)
                    elif place is None or (shard in ended and ended[shard].is_lost):
                        outcomes[shard] = self._lost(shard)
                    elif shard in ended:
                        outcomes[shard] = self._unanswered(shard, ended[shard].cause)
        finally:
            for shard in tasks:
                cancel(shard)
        for shard in tasks.keys() - outcomes.keys():
            outcomes[shard] = self._unanswered(shard, f"no answer within {timeout:g} s")
        return outcomes

    async def _find(self, shards: set[int]) -> dict[int, Place | None]:
        """Return where the scheduler says that ``shards`` are, or nothing if it is silent."""
        if not shards:
            return {}
        if self.client.status == "running":
            asking = find_shards(self.client, [self.keys[shard] for shard in shards])
            with contextlib.suppress(OSError):
                found = await asyncio.wait_for(asking, _WATCH_SECONDS)
                return dict(zip(shards, found, strict=True))
        await asyncio.sleep(_RETRY_SECONDS)
        return {}

    async def _outcome(
        self, place: Place, request: Request, repeatable: bool, timeout: float
    ) -> Any:
        worker = place[1]
        while True:
            sent = False
            try:
                if (direct := self._direct.get(worker)) is None:
                    direct = self._direct[worker] = await self._probe(place, timeout)
                sent = True
                reply = await self._send(place, request, direct)
            except Exception as error:
                self._direct.pop(worker, None)
                if not isinstance(error, OSError) or (sent and not repeatable):
                    return _Failed(repr(error), is_lost=isinstance(error, KeyError))
            else:
                if reply["status"] == "OK":
                    return reply["result"]
                if isinstance(reply["exception"], ReferenceError):
                    return _Failed(is_lost=True)
                if not isinstance(reply["exception"], BlockingIOError):  # or it is moving
                    return reply["exception"]
            await asyncio.sleep(_RETRY_SECONDS)

    async def _probe(self, place: Place, timeout: float) -> bool:
        """Tell whether a worker answers directly, or only through the scheduler."""
        within = min(_config.seconds("connect-timeout"), timeout / 2)
        if await self._answers_directly(place, within):
            return True
        await self._send(place, {"method": "ping"}, False)
        return await self._answers_directly(place, _WATCH_SECONDS)  # it may only have been busy

    async def _answers_directly(self, place: Place, within: float) -> bool:
        if self.client.direct_to_workers is not False:
            with contextlib.suppress(OSError):
                await asyncio.wait_for(self._send(place, {"method": "ping"}, True), within)
                return True
        return False

    async def _send(self, place: Place, request: Request, direct: bool) -> dict[str, Any]:
        arguments = {
            name: value if isinstance(value, str) else to_serialize(value)
            for name, value in request.items()
        }
        message = {"actor": place[0], "function": "__call__", "kwargs": arguments}
        if direct:
            return await self.client.rpc(place[1]).actor_execute(**message)
        message["op"] = "actor_execute"
        return await self.client.scheduler.proxy(worker=place[1], msg=message)

    def _unanswered(self, shard: int, cause: str) -> DataUnavailableError:
        return DataUnavailableError(self.failure_message(shard, cause))

    def _lost(self, shard: int) -> ShardLost:
        return ShardLost(
            f"Shard {shard} of table {self.name!r} was lost from worker {self._places[shard][1]}. "
            f"Restore the last save with ShardedTable.load(path, {self.name!r}, overwrite=True)."
        )


def worst_error(outcomes: Iterable[Any]) -> Exception | None:
    """Return one of the errors among ``outcomes``: a loss if there is one."""
    errors = [outcome for outcome in outcomes if isinstance(outcome, Exception)]
    return max(errors, key=lambda error: isinstance(error, ShardLost), default=None)
