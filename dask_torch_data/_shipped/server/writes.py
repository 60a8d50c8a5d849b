"""Where the ranks of a `Writer` meet on the scheduler, so that they all end in the same way.

No row passes through here. A write is open until every rank has finished. Then one rank, the
leader, turns the workers' parts into a collection, and ends the write as done or as failed.

Ranks send each row to all workers that hold its chunk. A new holder is listed first, and then gets
the earlier rows from another. A rank sends its rows again if the list has changed meanwhile, so
each row is either among those that are copied, or reaches the new holder itself.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import heapq
import math
import time
import uuid
from collections.abc import Container, Iterable, Mapping
from typing import Any

from dask_torch_data._shipped.chunks.sockets import TICK
from dask_torch_data._shipped.compat.comm import RUN_ON_WORKER
from dask_torch_data._shipped.compat.scheduler import unpacked
from dask_torch_data._shipped.server import PARTS
from dask_torch_data._shipped.server.copies import STALLED_SECONDS, Keeper, Kept, Places, logger

Failure = tuple[str, str]  # the name of an error's class, and its message

UNAVAILABLE = "DataUnavailableError"


@dataclasses.dataclass
class Member:
    """A rank that has entered the block."""

    session: str
    rank: int | None
    heard: float
    subset: bytes | None  # a bit for each row, unless it has them all
    finished: float | None = None
    has_left: bool = False

    def __str__(self) -> str:
        return "another process" if self.rank is None else f"rank {self.rank}"


@dataclasses.dataclass
class Write:
    """One result. Its ``id`` owns its tasks.

    For each chunk, ``holders`` have all of its rows so far, and ``receivers`` are getting them.
    ``version`` counts the changes to both. ``install`` is the code that a worker needs for that.
    """

    id: str
    meeting: str
    ranks: int
    sizes: list[int]
    holders: list[list[str]]
    receivers: list[list[str]]
    copies: int
    install: bytes
    timeout: float
    version: int = 0
    keys: list[Any] = dataclasses.field(default_factory=list)  # of its tasks, once they exist
    shunned_until: dict[str, float] = dataclasses.field(default_factory=dict)
    members: dict[str, Member] = dataclasses.field(default_factory=dict)
    terms: dict[str, tuple[Any, Member]] = dataclasses.field(default_factory=dict)
    enlisted: set[str] = dataclasses.field(default_factory=set)
    leader: Member | None = None
    failure: Failure | None = None
    row: bytes | None = None
    ended: asyncio.Event = dataclasses.field(default_factory=asyncio.Event)
    ended_at: float = float("inf")

    def admits(self, rank: int | None, started: float) -> bool:
        """A failed write waits for its late ranks, but not for a job that started after it."""
        has_rank = rank is not None and any(one.rank == rank for one in self.members.values())
        return len(self.members) < self.ranks and not has_rank and started < self.ended_at

    def trouble(self, sessions: Container[str]) -> str | None:
        """Say why this write cannot end well, if it cannot."""
        now = time.monotonic()
        for member in [self.leader] if self.leader else self.members.values():
            if member.session not in sessions:
                return f"{member} was killed, or lost its connection. See its log"
            if now - member.heard > self.timeout:
                return (
                    f"{member} has been silent for {self.timeout:g} s, and may be frozen. If it "
                    "was only busy, raise torch-data.timeout"
                )
            waited = now - (member.finished or now)
            if len(self.members) < self.ranks and waited > self.timeout:
                return (
                    f"only {len(self.members)} of {self.ranks} ranks entered the Writer's block "
                    f"within {self.timeout:g} s. Enter it on every rank, or pass ranks=1 where one "
                    "rank predicts alone"
                )
        return None

    def drop(self, worker: str, chunks: Iterable[int]) -> None:
        for chunk in chunks:
            for workers in (self.holders[chunk], self.receivers[chunk]):
                if worker in workers:
                    workers.remove(worker)
                    self.version += 1


def _dealt(sizes: list[int], loads: dict[str, int], copies: int) -> list[list[str]]:
    """Give each chunk to the workers with the fewest rows so far, the emptiest ones first."""
    heap, holders = sorted((0, load, worker) for worker, load in loads.items()), []
    for size in sizes:
        chosen = [heapq.heappop(heap) for _ in range(min(copies, len(loads)))]
        for rows, load, worker in chosen:
            heapq.heappush(heap, (rows + size, load, worker))
        holders.append([worker for _, _, worker in chosen])
    return holders


class WriteService(Kept):
    def __init__(self, keeper: Keeper, sessions: Container[str], pools: Mapping[str, Any]) -> None:
        super().__init__(keeper)
        self.sessions, self.pools = sessions, pools
        self.writes: dict[str, Write] = {}
        self.watching: set[asyncio.Task[None]] = set()

    async def call(self, method: str, arguments: dict[str, Any]) -> Any:
        """Call a method, with the `Write` for its id. For one that is gone, return ``None``."""
        if "write" in arguments:
            if arguments["write"] not in self.writes:
                return None
            arguments = {**arguments, "write": self.writes[arguments["write"]]}
        return await getattr(self, method)(**arguments)

    async def join(
        self,
        member: str,
        session: str,
        meeting: str,
        rank: int | None,
        ranks: int,
        age: float,
        sizes: list[int],
        copies: int,
        install: bytes,
        subset: bytes | None,
        suffix: str,
        timeout: float,
    ) -> dict[str, Any] | None:
        """Join the oldest write of this ``meeting`` that waits for this rank, or begin one.

        ``age`` is that of the rank's process. A new write's id ends with ``suffix``. With no
        worker to go to, this asks for one and returns ``None``.
        """
        now = time.monotonic()
        waiting = (one for one in self.writes.values() if one.meeting == meeting)
        if not (write := next((one for one in waiting if one.admits(rank, now - age)), None)):
            if not (loads := self.keeper.places().open):
                self.keeper.ask_for_worker()
                return None
            name = f"written-{uuid.uuid4().hex}{suffix}"
            holders = _dealt(sizes, loads, copies)
            write = Write(
                name,
                meeting,
                ranks,
                list(sizes),
                holders,
                [[] for _ in sizes],
                copies,
                install,
                timeout,
            )
            self.writes[write.id] = write
            self.keeper.start()
            self.watching.add(task := asyncio.create_task(self._watch(write)))
            task.add_done_callback(self.watching.discard)
        write.members[member] = Member(session, rank, now, subset)
        return {"write": write.id, **await self.routes(write, member)}

    async def agree(
        self, write: Write, member: str, terms: dict[str, str], row: bytes | None = None
    ) -> dict[str, Any]:
        """Fail unless other ranks gave the same ``terms``. Keep ``row`` for ranks with none."""
        this = write.members[member]
        for subject, mine in terms.items():
            theirs, other = write.terms.setdefault(subject, (mine, this))
            if theirs != mine:
                message = (
                    f"All ranks must write one result, but they differ in {subject}: {other} has "
                    f"{theirs}, and {this} has {mine}. Use the Writer alike on all of them."
                )
                self._end(write, ("ValueError", message))
        write.row = write.row or row
        return await self.status(write, member)

    async def status(self, write: Write, member: str) -> dict[str, Any]:
        write.members[member].heard = time.monotonic()
        return {
            "failure": write.failure,
            "done": write.ended.is_set(),
            "leads": write.leader is write.members[member],
            "row": write.row,
            "version": write.version,
        }

    async def routes(self, write: Write, member: str) -> dict[str, Any]:
        """Return the status with the workers of each chunk."""
        routes = {"holders": write.holders, "receivers": write.receivers}
        copied = {name: list(map(tuple, workers)) for name, workers in routes.items()}
        return {**await self.status(write, member), **copied}

    async def subsets(self, write: Write, member: str) -> dict[str, Any]:
        """Return the status with the different subsets of the ranks, once they have all joined."""
        subsets = {one.subset for one in write.members.values()}
        is_full = len(write.members) == write.ranks
        return {**await self.status(write, member), "subsets": list(subsets) if is_full else None}

    async def examine(self, write: Write, member: str) -> dict[str, Any]:
        """Return the status as of now, rather than as of the last regular check."""
        write.members[member].heard = time.monotonic()
        self._stop_if_in_trouble(write)
        return await self.status(write, member)

    async def finish(self, write: Write, member: str) -> dict[str, Any]:
        """Note that a rank's rows have all arrived. Unless it is the last, wait a moment."""
        this = write.members[member]
        this.finished = this.finished or time.monotonic()
        finished = sum(bool(one.finished) for one in write.members.values())
        if finished == write.ranks and not write.leader:
            write.leader = this
        else:
            await _wait(write.ended, TICK)
        return await self.status(write, member)

    async def submit(self, write: Write, recipe: Any, pool: str | None) -> None:
        """Start the tasks that make the result's chunks. They may use the chunks of a ``pool``."""
        keys, graph, annotations = await asyncio.to_thread(unpacked, recipe)
        if pool and pool in self.pools:
            graph = {**self.pools[pool].graph, **graph}
        annotations["workers"] = dict(zip(keys, map(list, write.holders), strict=True))
        await self.tasks.submit(write.id, keys, graph, annotations)
        write.keys = keys
        self.keeper.results.add(keys, write.copies)
        if write.failure:  # meanwhile
            self.tasks.release(write.id)

    async def end(self, write: Write, member: str, failure: Failure | None) -> None:
        """End the write. Once it has a leader, the name may exist, so only the leader can."""
        if write.leader is None or write.leader is write.members[member]:
            self._end(write, failure)

    async def leave(self, write: Write, member: str) -> None:
        write.members[member].has_left = True
        self._forget_if_over(write)

    async def enlist(self, write: Write, worker: str) -> list[int] | None:
        """Give a worker the sizes of the chunks. If it asks again, it has lost what it had."""
        if worker in write.enlisted:
            write.shunned_until[worker] = math.inf
            self._lose(write, worker)
            return None
        write.enlisted.add(worker)
        return None if write.ended.is_set() else write.sizes

    async def wait_for_end(self, write: Write) -> None:
        await write.ended.wait()

    def holders(self) -> Iterable[Iterable[str]]:
        return (one.holders[chunk] for one in self._open() for chunk in self._waiting(one))

    def tend(self, places: Places) -> bool:
        for write in self._open():
            self._tend(write, places)
        return bool(self._open())

    def forget(self, worker: str) -> None:
        for write in self._open():
            write.enlisted.discard(worker)
            write.shunned_until.pop(worker, None)
            self._lose(write, worker)

    def _open(self) -> list[Write]:
        return [write for write in self.writes.values() if not write.ended.is_set()]

    def _waiting(self, write: Write) -> Iterable[int]:
        """Return the chunks that Dask does not hold yet."""
        if not write.keys:
            return range(len(write.sizes))
        return [chunk for chunk, key in enumerate(write.keys) if not self.tasks.workers_with(key)]

    def _lose(self, write: Write, worker: str) -> None:
        write.drop(worker, range(len(write.sizes)))
        if not all(write.holders[chunk] for chunk in self._waiting(write)):
            self._stop(
                write,
                f"the Dask worker at {worker} was lost, with the last copy of some rows. See its "
                "log, and write the result again",
            )

    def _tend(self, write: Write, places: Places) -> None:
        now, alive = time.monotonic(), self.placement.alive()
        rows = {one: 0 for one in places.open if write.shunned_until.get(one, 0) < now}
        for size, holders, receivers in zip(
            write.sizes, write.holders, write.receivers, strict=True
        ):
            for worker in rows.keys() & (holders + receivers):
                rows[worker] += size
        copies: dict[tuple[str, str], list[int]] = {}
        for chunk in self._waiting(write):
            if not (sources := [one for one in write.holders[chunk] if one in alive]):
                continue
            for silent in set(write.holders[chunk]) - alive:
                write.drop(silent, [chunk])
            if write.keys:
                self.tasks.restrict(write.keys[chunk], sources)
            workers = sources + write.receivers[chunk]
            if (lacking := write.copies - len(places.staying.intersection(workers))) > 0:
                for to in sorted(rows.keys() - workers, key=rows.__getitem__)[:lacking]:
                    rows[to] += write.sizes[chunk]
                    write.receivers[chunk].append(to)
                    copies.setdefault((sources[0], to), []).append(chunk)
        for (source, to), chunks in copies.items():
            write.version += 1
            self.keeper.in_background(self._copy(write, chunks, source, to))

    async def _copy(self, write: Write, chunks: list[int], source: str, to: str) -> None:
        try:
            for worker in (source, to):
                await self.keeper.call(worker, op=RUN_ON_WORKER, function=write.install)
            request = {"write": write.id, "row": write.row, "chunks": chunks, "source": source}
            copied = await self.keeper.call(to, source, op=PARTS, step="copy", **request)
        except Exception as error:
            copied = []
            if {source, to} <= self.placement.answering() and not write.ended.is_set():
                logger.warning("%s could not copy a Writer's rows from %s: %r", to, source, error)
                write.shunned_until[to] = time.monotonic() + STALLED_SECONDS
        whole = [
            one for one in copied if to in write.receivers[one] and source in write.holders[one]
        ]
        write.drop(to, chunks)
        for chunk in whole:
            write.holders[chunk].append(to)
            if write.keys and not write.ended.is_set():
                self.tasks.restrict(write.keys[chunk], write.holders[chunk])

    async def _watch(self, write: Write) -> None:
        while not await _wait(write.ended, TICK / 2):
            self.tasks.stay_awake()
            self._stop_if_in_trouble(write)
        while not self._forget_if_over(write):
            await asyncio.sleep(TICK)

    def _stop_if_in_trouble(self, write: Write) -> None:
        if cause := write.trouble(self.sessions):
            self._stop(write, cause)

    def _stop(self, write: Write, cause: str) -> None:
        self._end(write, (UNAVAILABLE, f"The result was discarded, because {cause}."))

    def _end(self, write: Write, failure: Failure | None) -> None:
        if write.ended.is_set():
            return
        write.failure, write.ended_at = failure, time.monotonic()
        write.ended.set()
        if failure:
            self.tasks.release(write.id)
        else:  # or a chunk that is lost later would wait for ever for its worker to come back
            for key in write.keys:
                self.tasks.restrict(key, [])

    def _forget_if_over(self, write: Write) -> bool:
        gone = [one.has_left or one.session not in self.sessions for one in write.members.values()]
        is_over = sum(gone) == write.ranks or time.monotonic() - write.ended_at > write.timeout
        if is_over := is_over and write.ended.is_set():
            self.writes.pop(write.id, None)
            self.tasks.release(write.id)
        return is_over


async def _wait(event: asyncio.Event, seconds: float) -> bool:
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)
    return event.is_set()
