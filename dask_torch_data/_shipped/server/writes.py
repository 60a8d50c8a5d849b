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
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

from dask.typing import Key
from distributed.protocol import Serialized

from dask_torch_data._shipped.chunks.sockets import TICK
from dask_torch_data._shipped.compat.comm import RUN_ON_WORKER
from dask_torch_data._shipped.compat.scheduler import unpacked
from dask_torch_data._shipped.server import PARTS
from dask_torch_data._shipped.server.copies import STALLED_SECONDS, Keeper, Kept, Places, logger

Failure = tuple[str, str]  # the name of an error's class, and its message

UNAVAILABLE = "DataUnavailableError"


class Plan(NamedTuple):
    """What the first rank of a write decides. It travels as a plain tuple."""

    meeting: str  # by which the other ranks find the write
    ranks: int
    sizes: Sequence[int]  # of the chunks
    suffix: str  # of their name
    copies: int
    install: bytes  # the code that a worker needs
    timeout: float


class Status(TypedDict):
    """The answer to every call of a rank."""

    failure: Failure | None
    done: bool
    leads: bool
    row: bytes | None  # pickled, once a rank has told
    version: int
    routes: list[list[tuple[str, ...]]] | None  # holders and receivers, unless the rank knows them


def disagreement(subject: str, one: str, ones: object, other: str, others: object) -> str:
    return (
        f"All ranks must write one result, but they differ in {subject}: {one} has {ones}, and "
        f"{other} has {others}. Use the Writer alike on all of them."
    )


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


class Write:
    """One result. Its ``id`` owns its tasks.

    For each chunk, ``holders`` have all of its rows so far, and ``receivers`` are getting them.
    ``version`` counts the changes to both.
    """

    def __init__(self, plan: Plan, loads: dict[str, int]) -> None:
        self.plan, self.id = plan, f"written-{uuid.uuid4().hex}{plan.suffix}"
        self.holders = _dealt(plan.sizes, loads, plan.copies)
        self.receivers: list[list[str]] = [[] for _ in plan.sizes]
        self.version = 0
        self.keys: list[Key] = []  # of its tasks, once they exist
        self.enlisted: set[str] = set()
        self.shunned_until: dict[str, float] = {}
        self.members: dict[str, Member] = {}
        self.terms: dict[str, tuple[str, Member]] = {}
        self.leader: Member | None = None
        self.row: bytes | None = None
        self.failure: Failure | None = None
        self.ended, self.ended_at = asyncio.Event(), math.inf

    def status(self, member: Member, version: int) -> Status:
        """Tell a rank how things stand. It knows the routes of ``version``."""
        routes = None
        if version != self.version:
            routes = [list(map(tuple, self.holders)), list(map(tuple, self.receivers))]
        return Status(
            failure=self.failure,
            done=self.ended.is_set(),
            leads=self.leader is member,
            row=self.row,
            version=self.version,
            routes=routes,
        )

    def admits(self, rank: int | None, started: float) -> bool:
        """A failed write waits for its late ranks, but not for a job that started after it."""
        has_rank = rank is not None and any(one.rank == rank for one in self.members.values())
        return len(self.members) < self.plan.ranks and not has_rank and started < self.ended_at

    def trouble(self, sessions: Container[str]) -> str | None:
        """Say why this write cannot end well, if it cannot."""
        now, ranks, timeout = time.monotonic(), self.plan.ranks, self.plan.timeout
        for member in [self.leader] if self.leader else self.members.values():
            if member.session not in sessions:
                return f"{member} was killed, or lost its connection. See its log"
            if now - member.heard > timeout:
                return (
                    f"{member} has been silent for {timeout:g} s, and may be frozen. If it "
                    "was only busy, raise torch-data.timeout"
                )
            waited = now - (member.finished or now)
            if len(self.members) < ranks and waited > timeout:
                return (
                    f"only {len(self.members)} of {ranks} ranks entered the Writer's block "
                    f"within {timeout:g} s. Enter it on every rank, or pass ranks=1 where one "
                    "rank predicts alone"
                )
        return None

    def drop(self, worker: str, chunks: Iterable[int]) -> None:
        for chunk in chunks:
            for workers in (self.holders[chunk], self.receivers[chunk]):
                if worker in workers:
                    workers.remove(worker)
                    self.version += 1


def _dealt(sizes: Sequence[int], loads: dict[str, int], copies: int) -> list[list[str]]:
    """Give each chunk to the workers with the fewest rows so far, the emptiest ones first."""
    heap, holders = sorted((0, load, worker) for worker, load in loads.items()), []
    for size in sizes:
        chosen = [heapq.heappop(heap) for _ in range(min(copies, len(loads)))]
        for rows, load, worker in chosen:
            heapq.heappush(heap, (rows + size, load, worker))
        holders.append([worker for _, _, worker in chosen])
    return holders


class WriteService(Kept):
    """Ranks and workers `call` each coroutine by its name."""

    def __init__(self, keeper: Keeper, sessions: Container[str], pools: Mapping[str, Any]) -> None:
        super().__init__(keeper)
        self.sessions, self.pools = sessions, pools
        self.writes: dict[str, Write] = {}
        self.watching: set[asyncio.Task[None]] = set()

    async def call(self, method: str, arguments: dict[str, Any]) -> object:
        """Call a method, with the `Write` and the `Member` for their ids.

        A member is answered with the `Status`. For a write that is gone, return ``None``.
        """
        if method == "join":
            return self.join(**arguments)
        arguments = dict(arguments)  # which may be the caller's own, in a cluster of threads
        if (write := self.writes.get(arguments.pop("write"))) is None:
            return None
        if "member" not in arguments:
            return await getattr(self, method)(write, **arguments)
        member, version = write.members[arguments.pop("member")], arguments.pop("version")
        member.heard = time.monotonic()
        await getattr(self, method)(write, member, **arguments)
        return write.status(member, version)

    def join(
        self,
        plan: Plan,
        member: str,
        session: str,
        rank: int | None,
        age: float,
        subset: bytes | None,
    ) -> str | None:
        """Join the oldest write that waits for this rank, or begin one, and return its id.

        ``age`` is that of the rank's process. With no worker to go to, this asks for one and
        returns ``None``.
        """
        plan, now = Plan(*plan), time.monotonic()
        waiting = (one for one in self.writes.values() if one.plan.meeting == plan.meeting)
        if not (write := next((one for one in waiting if one.admits(rank, now - age)), None)):
            if not (loads := self.keeper.places().open):
                self.keeper.ask_for_worker()
                return None
            write = Write(plan, loads)
            self.writes[write.id] = write
            self.keeper.start()
            self.watching.add(task := asyncio.create_task(self._watch(write)))
            task.add_done_callback(self.watching.discard)
        write.members[member] = Member(session, rank, now, subset)
        return write.id

    async def agree(
        self, write: Write, member: Member, terms: dict[str, str], row: bytes | None = None
    ) -> None:
        """Fail unless other ranks gave the same ``terms``. Keep ``row`` for ranks with none."""
        for subject, mine in terms.items():
            theirs, other = write.terms.setdefault(subject, (mine, member))
            if theirs != mine:
                message = disagreement(subject, str(other), theirs, str(member), mine)
                self._end(write, ("ValueError", message))
        write.row = write.row or row

    async def status(self, write: Write, member: Member) -> None:
        """Only be heard, and answered."""

    async def examine(self, write: Write, member: Member) -> None:
        """Look for trouble now, rather than at the next regular check."""
        self._stop_if_in_trouble(write)

    async def finish(self, write: Write, member: Member) -> None:
        """Note that a rank's rows have all arrived. Unless it is the last, wait a moment."""
        member.finished = member.finished or time.monotonic()
        finished = sum(bool(one.finished) for one in write.members.values())
        if finished == write.plan.ranks and not write.leader:
            write.leader = member
        else:
            await _wait(write.ended, TICK)

    async def subsets(self, write: Write) -> list[bytes | None] | None:
        """Return the different subsets of the ranks, once they have all joined."""
        is_full = len(write.members) == write.plan.ranks
        return list({one.subset for one in write.members.values()}) if is_full else None

    async def submit(self, write: Write, recipe: Serialized, pool: str | None) -> None:
        """Start the tasks that make the result's chunks. They may use the chunks of a ``pool``."""
        keys, graph, annotations = await asyncio.to_thread(unpacked, recipe)
        if pool and pool in self.pools:
            graph = {**self.pools[pool].graph, **graph}
        annotations["workers"] = dict(zip(keys, map(list, write.holders), strict=True))
        await self.tasks.submit(write.id, keys, graph, annotations)
        write.keys = keys
        self.keeper.results.add(keys, write.plan.copies)
        if write.failure:  # meanwhile
            self.tasks.release(write.id)

    async def end(self, write: Write, member: Member, failure: Failure | None) -> None:
        """End the write. Once it has a leader, the name may exist, so only the leader can."""
        if write.leader is None or write.leader is member:
            self._end(write, failure)

    async def leave(self, write: Write, member: Member) -> None:
        member.has_left = True
        self._forget_if_over(write)

    async def enlist(self, write: Write, worker: str) -> Sequence[int] | None:
        """Give a worker the sizes of the chunks. If it asks again, it has lost what it had."""
        if worker in write.enlisted:
            write.shunned_until[worker] = math.inf
            self._lose(write, worker)
            return None
        write.enlisted.add(worker)
        return None if write.ended.is_set() else write.plan.sizes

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
            return range(len(write.plan.sizes))
        return [chunk for chunk, key in enumerate(write.keys) if not self.tasks.workers_with(key)]

    def _lose(self, write: Write, worker: str) -> None:
        write.drop(worker, range(len(write.plan.sizes)))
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
            write.plan.sizes, write.holders, write.receivers, strict=True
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
            if (lacking := write.plan.copies - len(places.staying.intersection(workers))) > 0:
                for to in sorted(rows.keys() - workers, key=rows.__getitem__)[:lacking]:
                    rows[to] += write.plan.sizes[chunk]
                    write.receivers[chunk].append(to)
                    copies.setdefault((sources[0], to), []).append(chunk)
        for (source, to), chunks in copies.items():
            write.version += 1
            self.keeper.in_background(self._copy(write, chunks, source, to))

    async def _copy(self, write: Write, chunks: list[int], source: str, to: str) -> None:
        try:
            for worker in (source, to):
                await self.keeper.call(worker, op=RUN_ON_WORKER, function=write.plan.install)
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
        is_over = (
            sum(gone) == write.plan.ranks or time.monotonic() - write.ended_at > write.plan.timeout
        )
        if is_over := is_over and write.ended.is_set():
            self.writes.pop(write.id, None)
            self.tasks.release(write.id)
        return is_over


async def _wait(event: asyncio.Event, seconds: float) -> bool:
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)
    return event.is_set()
