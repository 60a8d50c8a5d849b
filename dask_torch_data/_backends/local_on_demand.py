"""On-demand chunks with no cluster: loaded by local threads, and served to loader workers.

A loader worker never loads a chunk itself. It would read storage a second time, and some storage
libraries freeze in a forked child.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import threading
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from dask.system import CPU_COUNT
from distributed.system import MEMORY_LIMIT

from dask_torch_data import _config, _forking
from dask_torch_data._backends.base import OnDemandBackend
from dask_torch_data._backends.memory import fetch_here
from dask_torch_data._backends.request import ChunkRequest, destinations, divide, needed
from dask_torch_data._chunks.buffers import BufferPool
from dask_torch_data._chunks.kinds import opened, outline, same_outline
from dask_torch_data._chunks.leases import Leases
from dask_torch_data._chunks.meta import describe_chunk
from dask_torch_data._chunks.protocol import answer
from dask_torch_data._chunks.sockets import TICK
from dask_torch_data._chunks.take import Refused, Result
from dask_torch_data._context import Cancelled, FetchContext
from dask_torch_data._graph.recipe import Recipe
from dask_torch_data._transport.local_server import LocalClient, LocalServer

# A future for each chunk, so that a chunk that is kept holds on to none that was loaded with it.
Loads = dict[int, concurrent.futures.Future[Any]]


class LocalOnDemandBackend(OnDemandBackend):
    memory = MEMORY_LIMIT
    threads = max(CPU_COUNT, 4)

    _client: LocalClient | None  # in a child, which has none of what follows
    _server: LocalServer
    _loaders: concurrent.futures.ThreadPoolExecutor
    _loads: Loads

    def __init__(self, recipe: Recipe, labels: list[str]) -> None:
        super().__init__(recipe.keys, labels)
        self._recipe = recipe
        self._start(None)

    def reserve(self, holder: str, chunks: Sequence[int], spare: int | None) -> None:
        if self._client:
            self._client.tell(("lease", holder, list(chunks), spare))
        else:
            self._update(holder, chunks, spare)

    def fetch(self, requests: Sequence[ChunkRequest], context: FetchContext) -> None:
        chunks = needed(requests).tolist()
        if self._client is None:
            with self._loaded(chunks, context) as loads:
                fetch_here(self, requests, lambda *ask: self._find(loads, *ask), context)
            return
        for shares in divide(requests, np.zeros(len(self.keys), np.int8)).values():
            with self._client.line(context) as wire:
                wire.send(("rows", self.asks(shares), chunks, context.pool_bytes))
                reply = wire.receive(lambda _: context.check())
                if isinstance(reply, Exception):
                    raise reply
                if reply[0] != "ok":
                    raise self.refusal(shares, *reply)
                wire.fill(destinations(shares, reply[1]), lambda _: context.check())

    def close(self) -> None:
        if self._client:
            self._client.close()
            return
        self._server.close()
        self._loaders.shutdown(wait=False, cancel_futures=True)
        loads, self._loads = self._loads, {}
        for load in loads.values():
            load.cancel()

    def after_fork(self) -> None:
        self._client = LocalClient(self._path)

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        if _forking.spawning():
            return _restore, (state, None, self._path)
        return _restore, (state, self._recipe, None)

    def _start(self, parent: str | None) -> None:
        _forking.watch(self)
        if parent:
            self._path, self._client = parent, LocalClient(parent)
            return
        self._client = None
        self._lock = threading.RLock()
        self._leases = Leases(_config.seconds("timeout"))
        self._loads = {}
        self._loaders = concurrent.futures.ThreadPoolExecutor(self.threads, "torch-data-load")
        self._server = LocalServer(self._respond)
        self._path = self._server.path

    def _respond(self, request: tuple[Any, ...]) -> Result:
        if request[0] == "lease":
            self._update(*request[1:])
            return None, []
        _, asks, chunks, pool_bytes = request
        try:
            with self._loaded(chunks, FetchContext(pool_bytes=pool_bytes)) as loads:
                return answer(asks, lambda *ask: self._find(loads, *ask), BufferPool(keep=0))
        except Exception as error:
            return error, []

    def _update(self, holder: str, chunks: Sequence[int], spare: int | None) -> Loads:
        with self._lock:
            kept = self._leases.update(holder, self.sizes(chunks), spare)
            loads = {chunk: self._loads[chunk] for chunk in kept if chunk in self._loads}
            # Sources cut from one stored array have the same chunk positions: read that once.
            together: dict[Any, list[int]] = {}
            for chunk in chunks:
                if chunk not in loads or _has_failed(loads[chunk]):
                    together.setdefault(self.keys[chunk][1], []).append(chunk)
            for group in together.values():
                started: Loads = {chunk: concurrent.futures.Future() for chunk in group}
                loads.update(started)
                self._loaders.submit(self._start_loading, started)
            for load in set(self._loads.values()) - set(loads.values()):
                load.cancel()
            self._loads = loads
            return loads

    def _start_loading(self, loads: Loads) -> None:
        if wanted := {i: load for i, load in loads.items() if load.set_running_or_notify_cancel()}:
            self._load(wanted)

    def _load(self, loads: Loads) -> None:
        try:
            values = self._recipe.compute_here(list(loads), threads=False)
            results = [(value, outline(value), opened(value)) for value in values]
        except Exception as error:
            for chunk, load in loads.items():
                if len(loads) > 1:  # find the one to blame
                    self._load({chunk: load})
                else:
                    failure = self.failed(chunk, repr(error))
                    failure.__cause__ = error
                    load.set_exception(failure)
        else:
            for load, result in zip(loads.values(), results, strict=True):
                load.set_result(result)

    @contextlib.contextmanager
    def _loaded(self, chunks: list[int], context: FetchContext) -> Iterator[Loads]:
        holder = uuid.uuid4().hex
        try:
            loads = self._update(holder, chunks, context.pool_bytes // 2)
            while concurrent.futures.wait({loads[chunk] for chunk in chunks}, TICK).not_done:
                context.check()
                if any(loads[chunk].cancelled() for chunk in chunks):
                    raise Cancelled  # the dataset was closed
                with self._lock:
                    self._leases.renew(holder)
            for chunk in chunks:
                loads[chunk].result()
            yield loads
        finally:
            self._update(holder, [], context.pool_bytes // 2)

    def _find(self, loads: Loads, operation: str, names: np.ndarray) -> Iterable[Any]:
        found = []
        for position, chunk in enumerate(names.tolist()):
            value, shape, content = loads[chunk].result()
            if operation == "describe":
                content = describe_chunk(value, fingerprinted=False)
            elif not same_outline(shape, self.outlines[chunk]):
                raise Refused("misshapen", position, shape)
            found.append(content)
        return found


def _has_failed(load: concurrent.futures.Future[Any]) -> bool:
    return load.done() and (load.cancelled() or load.exception() is not None)


def _restore(
    state: dict[str, Any], recipe: Recipe | None, parent: str | None
) -> LocalOnDemandBackend:
    pool = LocalOnDemandBackend.__new__(LocalOnDemandBackend)
    vars(pool).update(state, _recipe=recipe)
    pool._start(parent)
    return pool
