"""Where the ranks of a `Writer` meet on the scheduler, so that they all end in the same way.

No row passes through here. A write is open until every rank has finished. Then one rank, the
leader, turns the workers' parts into a collection, and ends the write as done or as failed.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import itertools
import time
import uuid
from collections.abc import Container, Mapping
from typing import Any

from dask_torch_data._chunks.sockets import TICK
from dask_torch_data._compat.scheduler import Tasks, unpacked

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
    """One result. Its ``id`` owns its tasks, and ``workers`` has an address for each chunk."""

    id: str
    meeting: str
    ranks: int
    sizes: list[int]
    workers: list[str]
    timeout: float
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

    def trouble(self, sessions: Container[str], workers: Container[str]) -> str | None:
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
        for worker in dict.fromkeys(self.workers):
            if worker not in workers:
                return _lost(worker)
        return None


def _lost(worker: str) -> str:
    return (
        f"the Dask worker at {worker} was lost, with the rows that were sent to it. See its log, "
        "and write the result again"
    )


class WriteService:
    def __init__(self, tasks: Tasks, sessions: Container[str], pools: Mapping[str, Any]) -> None:
        self.tasks, self.sessions, self.pools = tasks, sessions, pools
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
        near: list[Any],
        subset: bytes | None,
        suffix: str,
        timeout: float,
    ) -> dict[str, Any] | None:
        """Join the oldest write of this ``meeting`` that waits for this rank, or begin one.

        ``age`` is that of the rank's process. Chunks go to the workers that have the keys ``near``.
        A new write's id ends with ``suffix``. With no worker to go to, this returns ``None``.
        """
        now = time.monotonic()
        waiting = (one for one in self.writes.values() if one.meeting == meeting)
        if not (write := next((one for one in waiting if one.admits(rank, now - age)), None)):
            if not (workers := self.tasks.capacity()["workers"]):
                return None
            places = zip(near, itertools.cycle(workers))
            chosen = [(self.tasks.workers_with(key) or [other])[0] for key, other in places]
            name = f"written-{uuid.uuid4().hex}{suffix}"
            write = Write(name, meeting, ranks, list(sizes), chosen, timeout)
            self.writes[write.id] = write
            self.watching.add(task := asyncio.create_task(self._watch(write)))
            task.add_done_callback(self.watching.discard)
        write.members[member] = Member(session, rank, now, subset)
        return {"write": write.id, "workers": write.workers}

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
        }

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
        await self.tasks.submit(write.id, keys, graph, annotations)
        if write.failure:  # meanwhile
            self.tasks.release(write.id)

    async def end(self, write: Write, member: str, failure: Failure | None) -> None:
        """End the write. Once it has a leader, the name may exist, so only the leader can."""
        if write.leader is None or write.leader is write.members[member]:
            self._end(write, failure)

    async def leave(self, write: Write, member: str) -> None:
        write.members[member].has_left = True
        self._forget_if_over(write)

    async def enlist(self, write: Write, worker: str) -> list[tuple[int, int]] | None:
        """Give a worker the sizes of its chunks. If it asks again, it has lost what it had."""
        if worker in write.enlisted:
            self._stop(write, _lost(worker))
        write.enlisted.add(worker)
        places = enumerate(zip(write.workers, write.sizes, strict=True))
        own = [(chunk, size) for chunk, (address, size) in places if address == worker]
        return None if write.ended.is_set() else own

    async def wait_for_end(self, write: Write) -> None:
        await write.ended.wait()

    async def _watch(self, write: Write) -> None:
        while not await _wait(write.ended, TICK / 2):
            self.tasks.stay_awake()
            self._stop_if_in_trouble(write)
        while not self._forget_if_over(write):
            await asyncio.sleep(TICK)

    def _stop_if_in_trouble(self, write: Write) -> None:
        if cause := write.trouble(self.sessions, set(self.tasks.capacity()["workers"])):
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
            self.tasks.run_anywhere(self.tasks.held(write.id))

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
