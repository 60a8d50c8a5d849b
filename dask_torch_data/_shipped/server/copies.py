"""Moves data between workers: to keep what Dask cannot compute again, and to spread `map_rows`.

The `Keeper` has one loop, which compares where things are with where they should be, and starts
the missing copies. A worker that is about to leave no longer counts as a place, and waits until it
has no only copy. Dask's memory manager is kept from dropping the copies.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Coroutine, Iterable
from typing import Any, NamedTuple

from dask.typing import Key
from dask.utils import format_bytes

from dask_torch_data._process import Deadline
from dask_torch_data._shipped.chunks.sockets import TICK
from dask_torch_data._shipped.compat import placement
from dask_torch_data._shipped.compat.placement import Capacity, Placement
from dask_torch_data._shipped.compat.scheduler import Tasks
from dask_torch_data._shipped.server import PROTOCOL

logger = logging.getLogger("distributed.scheduler.torch_data")

STALLED_SECONDS = 30.0  # with no progress, after which copying is given up
_CLOSING_SECONDS = 10.0  # for a worker to go once it may. If it is still there, it stays.
_OWNER = f"table-shards-{uuid.uuid4().hex}"


class Places(NamedTuple):
    staying: set[str]  # the workers on which a copy counts
    open: dict[str, int]  # those of them that are not paused, and the bytes that each holds


class Kept(ABC):
    """One kind of thing that is kept: results, the rows of writes, or the shards of tables."""

    def __init__(self, keeper: Keeper) -> None:
        self.keeper, self.tasks, self.placement = keeper, keeper.tasks, keeper.placement
        keeper.kinds.append(self)

    @abstractmethod
    def tend(self, places: Places) -> bool:
        """Start the copies that are missing, and tell whether there still is anything to keep."""

    @abstractmethod
    def holders(self) -> Iterable[Iterable[str]]:
        """Yield for each thing the workers that have the whole of it."""

    def spared(self) -> set[str]:
        """Return the workers that Dask would take for idle, although they are not."""
        return {worker for workers in self.holders() for worker in workers}

    def only_on(self, workers: set[str], staying: set[str]) -> int:
        """Return how many things would be lost with ``workers``."""
        return sum(
            staying.isdisjoint(own) and not workers.isdisjoint(own) for own in self.holders()
        )

    def forget(self, worker: str) -> None:  # noqa: B027
        """Note that a worker has gone."""


class Keeper:
    def __init__(self, tasks: Tasks) -> None:
        self.tasks, self.placement = tasks, Placement(tasks.scheduler)
        self.kinds: list[Kept] = []
        self.results = Results(self)
        self._leaving: dict[str, float] = {}  # and until when that is believed
        self._needed_until = 0.0
        self._tending: asyncio.Task[None] | None = None
        self._copying: set[asyncio.Task[None]] = set()

    def start(self) -> None:
        """Call this when there is something new to keep. Until then, the scheduler is as it was."""
        placement.listen(self.tasks.scheduler, f"{PROTOCOL}_keeper", self)
        if self._tending is None or self._tending.done():
            self._tending = asyncio.create_task(self._keep_tending())

    def places(self) -> Places:
        now = time.monotonic()
        staying = {one for one in self.placement.answering() if self._leaving.get(one, 0) < now}
        loads = self.placement.loads()
        return Places(staying, {one: load for one, load in loads.items() if one in staying})

    def ask_for_worker(self) -> None:
        self._needed_until = time.monotonic() + 4 * TICK
        self.start()

    def in_background(self, copy: Coroutine[object, object, None]) -> None:
        self._copying.add(task := asyncio.create_task(copy))
        task.add_done_callback(self._copying.discard)

    async def call(self, worker: str, *others: str, op: str, **arguments: object) -> Any:
        """Send a worker a message, and wait for as long as it and the ``others`` are alive."""
        reply = asyncio.ensure_future(self.placement.send(worker, op, **arguments))
        try:
            while not (await asyncio.wait([reply], timeout=TICK))[0]:
                if silent := {worker, *others} - self.placement.alive():
                    raise ConnectionError(f"{min(silent)} does not answer")
            return reply.result()
        finally:
            reply.cancel()

    def copies_of(self, key: Key) -> int:
        return self.results.copies.get(key, 0)

    def spared(self) -> set[str]:
        return {worker for kind in self.kinds for worker in kind.spared()}

    def has_anything(self) -> bool:
        return any(any(kind.holders()) for kind in self.kinds)

    def needs_worker(self) -> bool:
        return time.monotonic() < self._needed_until

    async def before_leaving(self, workers: set[str], *, can_wait: bool) -> bool:
        has_warned = False
        while can_wait and workers & self.placement.alive():
            # Of workers whose lifetimes end together, one must stay to take what the others have.
            is_last = not self.places().open.keys() - workers
            if not (is_last and self.has_anything()) and not await self._empty(workers):
                return True
            if not has_warned:
                has_warned = True
                logger.warning(
                    "%s stays beyond its lifetime, until another worker can take the data of "
                    "dask-torch-data that would be lost with it.",
                    min(workers),
                )
            self.ask_for_worker()
            await asyncio.sleep(TICK)
        if stuck := set(await self._empty(workers)):
            # A cluster that closes asks in the same words as one that is scaled to no workers.
            delay = 0 if self.places().staying - workers else _CLOSING_SECONDS
            asyncio.get_running_loop().call_later(delay, self._report_refusal, workers)
        return stuck <= {self.results}  # Dask itself refuses, if it cannot move a result either

    def _report_refusal(self, workers: set[str]) -> None:
        if self.placement.is_open():
            logger.warning(
                "%s could not be retired: no other worker could take what dask-torch-data cannot "
                "compute again. cluster.scale closes workers even so, which loses that data. Keep "
                "a worker that has memory to spare, or use cluster.adapt.",
                ", ".join(sorted(workers)),
            )

    def after_leaving(self, worker: str) -> None:
        self._leaving.pop(worker, None)
        for kind in self.kinds:
            kind.forget(worker)

    async def _empty(self, workers: set[str]) -> list[Kept]:
        """Copy what only these workers have, and return the kinds for which that is impossible."""
        self._leaving |= dict.fromkeys(workers, math.inf)
        before: dict[Kept, int] = {}
        deadline = Deadline(STALLED_SECONDS)
        while True:
            staying = self.places().staying
            left = {kind: count for kind in self.kinds if (count := kind.only_on(workers, staying))}
            if not left:
                break
            self._tend()
            if left != before or self._copying:
                before = left
                deadline.renew()
            can_go_on = self._copying or self.results.asked or self.placement.is_any_starting()
            if deadline.expired or not can_go_on:
                break
            await asyncio.sleep(TICK / 5)
        until = 0 if left else time.monotonic() + _CLOSING_SECONDS
        self._leaving |= dict.fromkeys(workers & self._leaving.keys(), until)
        return list(left)

    def _tend(self) -> bool:
        places = self.places()
        return sum(kind.tend(places) for kind in self.kinds) > 0

    async def _keep_tending(self) -> None:
        while self.placement.is_open() and self._tend():
            await asyncio.sleep(TICK)


class Results(Kept):
    """Results that Dask holds. Its own workers copy them, when they are asked to."""

    def __init__(self, keeper: Keeper) -> None:
        super().__init__(keeper)
        self.copies: dict[Key, int] = {}
        self.asked: dict[Key, list[str]] = {}  # the workers that are getting a copy

    def add(self, keys: Iterable[Key], copies: int) -> None:
        if new := {key: max(copies, self.copies.get(key, 0)) for key in keys}:
            self.copies |= new
            self.keeper.start()

    async def wait(self, keys: list[Key], seconds: float) -> int:
        """Wait a moment for the copies of ``keys``, and return how many are still missing."""
        deadline = Deadline(seconds)
        pause = 0.01 + len(keys) / 20_000  # since each round asks again for all that are missing
        while True:
            missing = self._copy(keys, self.keeper.places())
            if not missing or deadline.expired:
                return missing
            await asyncio.sleep(pause := pause * 1.5)

    def tend(self, places: Places) -> bool:
        self._copy(list(self.copies), places)
        return bool(self.copies)

    def holders(self) -> Iterable[Iterable[str]]:
        return map(self.tasks.workers_with, self.copies)

    def spared(self) -> set[str]:
        return set()

    def _copy(self, keys: list[Key], places: Places) -> int:
        """Ask for the copies that results lack, and return how many are on their way."""
        missing, requests = 0, defaultdict(list)
        for key in filter(self.copies.__contains__, keys):
            holders, asked = self.tasks.workers_with(key), self.asked.pop(key, [])
            lacking = self.copies[key] - len(places.staying.intersection(holders))
            if not holders and self.tasks.failure(key):
                del self.copies[key]
            elif not holders:
                missing += lacking
            elif lacking > 0 and (others := places.open.keys() - holders):
                ranked = sorted((one not in asked, places.open[one], one) for one in others)
                self.asked[key] = [worker for _, _, worker in ranked[:lacking]]
                for worker in self.asked[key]:
                    places.open[worker] += self.tasks.nbytes(key)
                    requests[worker].append(key)
        for worker, own in requests.items():
            self.placement.copy(own, worker)
        return missing + sum(map(len, requests.values()))


class Shards(Kept):
    """Each is known by the key of its first actor, which its table holds. A move makes another."""

    def __init__(self, keeper: Keeper) -> None:
        super().__init__(keeper)
        self._actors: dict[str, str] = {}  # the key of each shard's present actor
        self._is_moving = False  # one at a time, so that each sees the room that the last has left
        self._shunned_until: dict[str, dict[str, float]] = {}  # by shard, then by worker

    def add(self, shards: list[str]) -> None:
        self._actors |= {shard: shard for shard in shards}
        self.keeper.start()

    def find(self, shard: str) -> tuple[str, str] | None:
        """Return the key of a shard's actor and its worker, unless it is lost."""
        workers = self.tasks.workers_with(actor := self._actors.get(shard, shard))
        return (actor, workers[0]) if workers else None

    def holders(self) -> Iterable[Iterable[str]]:
        return map(self.tasks.workers_with, self._actors.values())

    def tend(self, places: Places) -> bool:
        leaving = self.placement.alive() - places.staying
        for shard in list(self._actors):
            if not (self.tasks.is_wanted(shard) and (found := self.find(shard))):
                self.tasks.release(_OWNER, [self._actors.pop(shard)])
                self._shunned_until.pop(shard, None)
            elif found[1] in leaving and not self._is_moving:
                shunned, now = self._shunned_until.setdefault(shard, {}), time.monotonic()
                if others := [one for one in places.open if shunned.get(one, 0) < now]:
                    self._is_moving = True
                    self.keeper.in_background(self._move(shard, *found, self._emptiest(others)))
        if not self._actors and not self._is_moving:
            self.tasks.release(_OWNER)
        return bool(self._actors)

    def _emptiest(self, workers: list[str]) -> str:
        shards = Counter(worker for own in self.holders() for worker in own)
        return min(workers, key=shards.__getitem__)

    async def _move(self, shard: str, old: str, source: str, to: str) -> None:
        new = f"table-shard-{uuid.uuid4().hex}"
        try:
            if (nbytes := await self._call(source, old, "nbytes")) > self.placement.room(to):
                raise MemoryError(f"it has no room for {format_bytes(nbytes)}")
            await self._start(new, shard, to)
            await self._call(to, new, "take_over", source, worker=source, key=old)
            if to not in self.keeper.places().staying or shard not in self._actors:
                raise ConnectionError("it is leaving too, or the table was dropped")
            self._actors[shard] = new
            self.placement.end_actor(old, _OWNER)
        except Exception as error:
            logger.warning("%s could not take a table's shard from %s: %r", to, source, error)
            self._shunned_until.get(shard, {})[to] = time.monotonic() + STALLED_SECONDS
            self.placement.end_actor(new, _OWNER)
            with contextlib.suppress(Exception):  # its worker has gone, or its table
                await self._call(source, old, "stay")
        finally:
            self._is_moving = False

    async def _start(self, key: str, like: str, worker: str) -> None:
        await self.placement.start_actor(key, like, worker, _OWNER)
        deadline = Deadline(STALLED_SECONDS)
        while not self.tasks.workers_with(key):
            if deadline.expired or worker not in self.keeper.places().open:
                raise TimeoutError(f"{worker} had no free thread for it")
            await asyncio.sleep(TICK / 25)

    async def _call(
        self, at: str, actor: str, method: str, *others: str, **arguments: object
    ) -> Any:
        request = {
            "actor": actor,
            "function": "__call__",
            "kwargs": {"method": method, **arguments},
        }
        reply = await self.keeper.call(at, *others, op="actor_execute", **request)
        if reply["status"] != "OK":
            raise RuntimeError(f"{method} failed on {at}: {reply['exception']!r}")
        return reply["result"]


class Chunk(NamedTuple):
    key: Key
    nbytes: int
    worker: str
    may_move: bool


class Move(NamedTuple):
    chunk: Chunk
    to: str


class Spreader:
    """A row's function runs where the row is, so the worker with the most rows sets the pace.

    Dask leaves more chunks on the workers that start first, and none on those that join later.
    """

    def __init__(self, tasks: Tasks) -> None:
        self._tasks, self._placement = tasks, Placement(tasks.scheduler)
        self._running: dict[tuple[Key, ...], asyncio.Task[None]] = {}  # which all ranks wait for

    async def spread(self, keys: tuple[Key, ...], wait: float) -> None:
        """Move chunks, and go on in the background if that takes more than ``wait`` seconds."""
        if (task := self._running.get(keys)) is None:
            task = self._running[keys] = asyncio.create_task(self._spread(keys))
            task.add_done_callback(lambda _: self._running.pop(keys))
        await asyncio.wait([task], timeout=wait)

    async def _spread(self, keys: tuple[Key, ...]) -> None:
        chunks = [
            Chunk(key, self._tasks.nbytes(key), workers[0], not self._placement.is_restricted(key))
            for key in keys
            if len(workers := self._tasks.workers_with(key)) == 1  # readers share several copies
        ]
        moves = await asyncio.to_thread(plan_moves, chunks, self._placement.capacities())
        deadline, pause = Deadline(STALLED_SECONDS), 0.005
        while not deadline.expired:
            running, count = self._placement.capacities(), len(moves)
            moves = [move for move in moves if move.to in running and not self._advance(move)]
            if not moves:
                return
            if len(moves) < count:
                deadline.renew()
            await asyncio.sleep(pause := min(pause * 1.5, 1))

    def _advance(self, move: Move) -> bool:
        """Take a move's next step, and tell whether it is over."""
        workers = self._tasks.workers_with(move.chunk.key)
        if move.chunk.worker not in workers:
            return True
        if has_arrived := move.to in workers:
            self._placement.drop(move.chunk.key, move.chunk.worker)
        else:
            self._placement.copy([move.chunk.key], move.to)
        return has_arrived


def plan_moves(chunks: list[Chunk], workers: dict[str, Capacity]) -> list[Move]:
    """Take chunks from the worker with the most bytes for each thread, as long as that helps."""
    held = dict.fromkeys(workers, 0)
    free = {worker: capacity.free_bytes for worker, capacity in workers.items()}
    movable: dict[str, list[Chunk]] = {worker: [] for worker in workers}  # the smallest last
    for chunk in sorted(chunks, key=lambda chunk: -chunk.nbytes):
        if chunk.worker in workers:
            held[chunk.worker] += chunk.nbytes
            movable[chunk.worker] += [chunk] if chunk.may_move else []

    def load(worker: str, more: int = 0) -> float:
        return (held[worker] + more) / workers[worker].threads

    moves = []
    while workers and movable[busiest := max(workers, key=load)]:
        chunk = movable[busiest].pop()
        loads = {one: load(one, chunk.nbytes) for one in workers if free[one] >= chunk.nbytes}
        if not loads or min(loads.values()) >= load(busiest):
            break
        to = min(loads, key=loads.__getitem__)
        held[busiest] -= chunk.nbytes
        held[to] += chunk.nbytes
        free[to] -= chunk.nbytes
        moves.append(Move(chunk, to))
    return moves
