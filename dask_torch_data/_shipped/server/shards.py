"""Moves the shards of tables off workers that leave. See `embedding._shard` for their side.

A shard is known by the key of its first actor, which its table holds. Each move makes a new actor.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
import uuid
from collections import Counter
from collections.abc import Iterable
from typing import Any

from dask.utils import format_bytes

from dask_torch_data._deadline import Deadline
from dask_torch_data._shipped.chunks.sockets import TICK
from dask_torch_data._shipped.server.copies import STALLED_SECONDS, Keeper, Kept, Places, logger

_OWNER = f"table-shards-{uuid.uuid4().hex}"


class Shards(Kept):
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

    async def _call(self, at: str, actor: str, method: str, *others: str, **arguments: Any) -> Any:
        request = {
            "actor": actor,
            "function": "__call__",
            "kwargs": {"method": method, **arguments},
        }
        reply = await self.keeper.call(at, *others, op="actor_execute", **request)
        if reply["status"] != "OK":
            raise RuntimeError(f"{method} failed on {at}: {reply['exception']!r}")
        return reply["result"]
