"""The handler through which readers hold, load and locate chunks.

Readers use it in place of a ``Client``, which a forked loader worker cannot have. What a reader
holds is tied to one connection, so it is freed however that reader's process ends.
"""

from __future__ import annotations

import asyncio
import contextlib
import pickle
import time
import uuid
import zlib
from collections.abc import Callable

from dask.typing import Key
from distributed import Scheduler
from distributed.comm import Comm
from distributed.protocol import Serialized

from dask_torch_data._shipped.chunks.leases import Leases
from dask_torch_data._shipped.compat.comm import NO_REPLY, add_handlers, outlast_silence
from dask_torch_data._shipped.compat.published import publication_ids
from dask_torch_data._shipped.compat.scheduler import Capacity, Tasks, unpacked
from dask_torch_data._shipped.compat.tasks import reads_for, shuffles_behind
from dask_torch_data._shipped.server import CALL, PROTOCOL
from dask_torch_data._shipped.server.copies import Keeper, Shards, Spreader
from dask_torch_data._shipped.server.writes import WriteService

ATTACH = f"{PROTOCOL}_attach"
# The methods that every reader of a name calls with the same keys. Those come pickled, and are
# only unpickled for the first.
SHARED = ("hold", "summary", "shuffles")


def install(dask_scheduler: Scheduler) -> None:
    service = ChunkService(Tasks(dask_scheduler))
    add_handlers(dask_scheduler, {ATTACH: service.attach, CALL: service.call})


class Pool:
    """The chunks of one recipe that are in memory now, shared by all of its readers."""

    def __init__(self, tasks: Tasks, name: str, recipe: Serialized, timeout: float) -> None:
        self.tasks, self.name = tasks, f"{name}-{PROTOCOL}"  # no other version frees its chunks
        self.keys, self.graph, self.annotations = unpacked(recipe)
        self.leases = Leases(timeout)
        self.owners: set[str] = set()
        self.metas: dict[str, bytes] = {}
        self.updating = asyncio.Lock()

    async def update(self, owner: str, chunks: dict[int, int], spare: int | None) -> int:
        """Replace a lease, and return the number of reads of storage that this starts."""
        async with self.updating:
            wanted = dict.fromkeys(self.keys[i] for i in self.leases.update(owner, chunks, spare))
            held = self.tasks.held(self.name)
            self.tasks.release(self.name, held - wanted.keys())
            reads = 0
            if new := [key for key in map(self.keys.__getitem__, chunks) if key not in held]:
                reads = sum(not self.tasks.known(key) for key in reads_for(self.graph, new))
                await self.tasks.submit(self.name, new, self.graph, self.annotations)
            if not self.owners:
                self.tasks.release(self.name)
            return max(reads, len(new))


class Held:
    """Keys that are held and described once, however many readers hold them."""

    def __init__(self, tasks: Tasks, keys: list[Key]) -> None:
        self.tasks, self.keys, self.name = tasks, keys, f"torch-data-held-{uuid.uuid4().hex}"
        self.owners: set[str] = set()
        self._is_unmoved: Callable[[], bool] = lambda: False
        self._summary: bytes | None = None

    def add(self, owner: str) -> bool:
        """Hold the keys for ``owner`` too, and tell whether all of them are still in memory."""
        self.owners.add(owner)
        if self._is_unmoved():
            return True
        self.tasks.hold(self.name, self.keys)
        self._is_unmoved, self._summary = self.tasks.watch(self.keys), None
        return False

    def summary(self) -> bytes | None:
        if not self._summary and self._is_unmoved():
            metas = [self.tasks.meta(key, PROTOCOL, None) for key in self.keys]
            if all(metas):
                workers = list(map(self.tasks.workers_with, self.keys))
                self._summary = zlib.compress(pickle.dumps((workers, metas)), 1)
        return self._summary


class ChunkService:
    """Readers reach its other coroutines through `call`, by their names."""

    def __init__(self, tasks: Tasks) -> None:
        self.tasks = tasks
        self.holds: dict[str, set[str]] = {}  # by session
        self.reports: dict[str, tuple[float, dict[str, object]]] = {}  # the last of each session
        self.held: dict[bytes, Held] = {}  # by their pickled keys
        self.lineages: dict[bytes, list[str]] = {}
        self.pools: dict[str, Pool] = {}
        # What was measured of published recipes outlives their pools. By the pool's name.
        self.measured: dict[str, tuple[set[str], dict[str, bytes]]] = {}
        self.spreader = Spreader(tasks)
        self.keeper = Keeper(tasks)
        self.shards = Shards(self.keeper)
        self.writes = WriteService(self.keeper, self.holds, self.pools)

    async def attach(self, comm: Comm, session: str, timeout: float) -> object:
        """Keep a session open for as long as this comm is."""
        outlast_silence(comm, timeout)
        self.holds[session] = set()
        try:
            with contextlib.suppress(OSError):
                await comm.write({"idle_timeout": self.tasks.idle_timeout()})
                await comm.read()
        finally:
            self.reports.pop(session, None)
            for owner in self.holds.pop(session):
                await self.release(session, owner)
        for pool in list(self.pools.values()):
            for owner in pool.leases.owners():
                if owner.startswith(session):
                    await pool.update(owner, {}, None)
        return NO_REPLY

    async def call(self, method: str, arguments: dict[str, object]) -> dict[str, object]:
        return {"result": await getattr(self, method)(**arguments)}

    async def hold(self, session: str, owner: str, keys: bytes) -> list[Key]:
        """Keep ``keys`` alive, and return those that do not exist."""
        held = self.held.get(keys) or Held(self.tasks, pickle.loads(keys))
        if session in self.holds:
            self.holds[session].add(owner)
            if self.held.setdefault(keys, held).add(owner):
                return []
        return [key for key in held.keys if not self.tasks.known(key)]

    async def summary(self, keys: bytes) -> bytes | None:
        """Return the workers and metadata of keys that have just been held, if all have both."""
        return self.held[keys].summary() if keys in self.held else None

    async def compute(self, session: str, owner: str, recipe: Serialized) -> None:
        """Add the results of ``recipe`` to what ``owner`` holds."""
        keys, graph, annotations = await asyncio.to_thread(unpacked, recipe)
        await self.tasks.submit(owner, keys, graph, annotations)
        self.tasks.retry(keys)  # what has failed already did so for an earlier caller
        if owner not in self.holds.get(session, ()):  # the reader left meanwhile
            self.tasks.release(owner)

    async def open_pool(
        self,
        owner: str,
        pool: str,
        recipe: Serialized | None,
        publications: list[str],
        timeout: float,
    ) -> None:
        """Let readers lease the chunks of ``recipe`` for as long as ``owner`` exists."""
        if not any(owner in owners for owners in self.holds.values()):  # it left meanwhile
            return
        if pool not in self.pools and recipe is not None:
            self.pools[pool] = Pool(self.tasks, pool, recipe, timeout)
            if all(publications):
                self.pools[pool].metas = self.measured.setdefault(pool, (set(publications), {}))[1]
        if pool in self.pools:
            self.pools[pool].owners.add(owner)

    async def release(self, session: str, owner: str) -> None:
        self.holds.get(session, set()).discard(owner)
        self.tasks.release(owner)
        for keys, held in list(self.held.items()):
            held.owners.discard(owner)
            if not held.owners:
                del self.held[keys]
                self.tasks.release(held.name)
                self.lineages.clear()
        for name, pool in list(self.pools.items()):
            pool.owners.discard(owner)
            if not pool.owners:
                del self.pools[name]
                self.tasks.release(pool.name)
        if self.measured:
            current = publication_ids(self.tasks.scheduler)
            self.measured = {name: one for name, one in self.measured.items() if one[0] <= current}

    async def gone(self, owners: list[str]) -> list[str]:
        """Return those of ``owners`` that no session has any more."""
        return list(set(owners).difference(*self.holds.values()))

    async def lease(
        self, pool: str, owner: str, chunks: dict[int, int], spare: int | None
    ) -> int | None:
        """Like `Pool.update`, but return ``None`` if the pool no longer exists."""
        started = await self.pools[pool].update(owner, chunks, spare) if pool in self.pools else 0
        return started if pool in self.pools else None

    async def locate(self, keys: list[Key], needed: int, wait: float) -> dict[str, object]:
        """Say where ``keys`` are, waiting a moment for the first ``needed`` of them."""
        deadline, pause = time.monotonic() + wait, 0.002
        for key in keys[:needed]:  # one at a time, so that a poll costs the same for any number
            while not (self.tasks.workers_with(key) or self.tasks.failure(key)):
                if time.monotonic() + pause > deadline:
                    break
                await asyncio.sleep(pause := min(pause * 1.3, 0.1))
        workers = list(map(self.tasks.workers_with, keys))
        pending = [number for number in range(needed) if not workers[number]]
        for number in pending:
            if failure := self.tasks.failure(keys[number]):
                return {"failure": (number, *failure)}
        advancing = self.tasks.advancing(keys[i] for i in pending)
        return {"workers": workers, "advancing": advancing, "has_workers": self.tasks.has_workers()}

    async def inspect(self, keys: list[Key]) -> dict[str, object]:
        """Like `locate`, with the metadata and sizes of ``keys`` at that same moment."""
        return {
            **await self.locate(keys, len(keys), wait=0),
            "metas": [self.tasks.meta(key, PROTOCOL, None) for key in keys],
            "nbytes": list(map(self.tasks.nbytes, keys)),
        }

    async def unfinished(self, keys: list[Key]) -> int:
        """Return the number of tasks that must still run for ``keys``."""
        return self.tasks.count_unfinished(keys)

    async def obtainable(self, keys: list[Key]) -> bool:
        """Tell whether live workers have all of ``keys``, or are working towards them."""
        return all(map(self.tasks.on_live_worker, keys)) or self.tasks.advancing(keys)

    async def retry(self, keys: list[Key]) -> None:
        self.tasks.retry(keys)

    async def metas(
        self, pool: str | None, keys: list[Key], metas: list[bytes | None]
    ) -> list[bytes | None]:
        """Record the first reader's pickled `ChunkMeta` of each chunk, and return that."""
        if pool is None:
            pairs = zip(keys, metas, strict=True)
            return [self.tasks.meta(key, PROTOCOL, meta) for key, meta in pairs]
        kept = self.pools[pool].metas if pool in self.pools else {}
        return [
            kept.setdefault(key, meta) if meta else kept.get(key)
            for key, meta in zip(keys, metas, strict=True)
        ]

    async def other_metas(self, keys: list[Key]) -> list[list[bytes]]:
        """Return what readers of other versions have recorded of each chunk."""
        found = map(self.tasks.metas, keys)
        return [[meta for version, meta in own.items() if version != PROTOCOL] for own in found]

    async def spread(self, keys: list[Key], wait: float) -> None:
        await self.spreader.spread(tuple(keys), wait)

    async def keep(self, keys: list[Key], copies: int) -> None:
        """Keep ``copies`` of those of ``keys`` that Dask may be unable to compute again."""
        results = self.keeper.results
        results.add(self.tasks.made_from(keys, results.copies), copies)

    async def missing_copies(self, keys: list[Key], wait: float) -> int:
        return await self.keeper.results.wait(keys, wait)

    async def keep_shards(self, keys: list[str]) -> None:
        self.shards.add(keys)

    async def find_shard(self, key: str) -> tuple[str, str] | None:
        return self.shards.find(key)

    async def write(self, step: str, arguments: dict[str, object]) -> object:
        return await self.writes.call(step, arguments)

    async def shuffles(self, keys: bytes) -> list[str]:
        if (found := self.lineages.get(keys)) is None:
            found = sorted(shuffles_behind(own := pickle.loads(keys), self.tasks.dependencies))
            if all(map(self.tasks.known, own)):
                self.lineages[keys] = found
        return found

    async def capacity(self) -> Capacity:
        return self.tasks.capacity()

    async def report(self, session: str, report: dict[str, object]) -> None:
        if report.pop("is_active"):
            self.tasks.stay_awake()
        if not report.pop("is_loader_worker") and session in self.holds:
            self.reports[session] = time.monotonic(), report

    async def readers(self) -> list[dict[str, object]]:
        """Return the last report of each reader, with its age in seconds."""
        return [{**one, "age": time.monotonic() - came} for came, one in self.reports.values()]
