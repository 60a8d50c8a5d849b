"""One attempt at a fetch: a message to each process that has chunks, and its reply.

Chunks that this process has are answered here, by the code that a worker runs. See
`_shipped.chunks.protocol` for the messages.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dask_torch_data._cluster.connections import (
    Connection,
    ConnectionFailed,
    InProcessConnection,
    RetryableError,
)
from dask_torch_data._cluster.shared_memory import private_buffers
from dask_torch_data._context import FetchContext
from dask_torch_data._shipped.chunks.buffers import BufferPool
from dask_torch_data._shipped.chunks.protocol import answer
from dask_torch_data._shipped.chunks.sockets import OnSilence
from dask_torch_data._stores.base import AsOne, ChunkBackend, ChunkRequest, WorkerRequest, divide

Find = Callable[[str, np.ndarray], list[Any]]  # gives opened chunks for an operation


class Peer(NamedTuple):
    """A process that has chunks, and what it is asked for."""

    address: str
    connection: Connection
    parts: list[WorkerRequest]
    on_silence: OnSilence | None


def exchange(backend: ChunkBackend, peers: Sequence[Peer], context: FetchContext) -> float:
    """Send all messages before receiving any reply, so that the peers work at the same time.

    Return the most seconds that one of them spent on the functions of `map_rows`.
    After an error the connections may be in the middle of a reply, and must be closed.
    """
    try:
        for peer in peers:
            peer.connection.send(backend.message(peer.parts, context), peer.on_silence)
            context.counters.add(requests=1)
        return max([_receive(backend, peer, context) for peer in peers], default=0.0)
    except OSError as error:
        raise ConnectionFailed(peer.address, error) from error


def exchange_with_one(
    backend: ChunkBackend,
    requests: Sequence[ChunkRequest],
    connection: Connection,
    context: FetchContext,
    on_silence: OnSilence | None = None,
) -> None:
    """Fetch from the one process that has all of the chunks."""
    for parts in divide(requests, np.zeros(len(backend.keys), np.int8)).values():
        exchange(backend, [Peer("", connection, parts, on_silence)], context)


def fetch_here(
    backend: ChunkBackend,
    requests: Sequence[ChunkRequest],
    find: Find,
    as_one: AsOne,
    context: FetchContext,
) -> None:
    """Fetch from chunks that this process has. Where they can, requests only refer to the rows."""
    copied = []
    for request in requests:
        may_refer = request.may_refer and len(request.used)
        if nbytes := may_refer and request.refer_to(find(request.operation, request.used), as_one):
            context.counters.add(bytes_fetched=nbytes)
        else:
            copied.append(request)
    for parts in divide(copied, np.zeros(len(backend.keys), np.int8)).values():
        nbytes = _answer(backend, parts, find, BufferPool(keep=0))
        context.counters.add(bytes_fetched=nbytes)
    context.counters.add(requests=any(len(request.used) for request in requests))


def answer_here(
    backend: ChunkBackend, parts: list[WorkerRequest], chunk: Callable[[int], Any]
) -> None:
    """Answer from opened chunks that this process has."""

    def find(operation: str, chunks: np.ndarray) -> list[Any]:
        return list(map(chunk, chunks.tolist()))

    _answer(backend, parts, find, private_buffers)


def _answer(
    backend: ChunkBackend, parts: list[WorkerRequest], find: Find, buffers: BufferPool
) -> int:
    here = InProcessConnection(lambda message: answer(message, find, buffers))
    here.send([part.request.message(part.chunks, part.counts, part.run) for part in parts], None)
    status, *details = here.receive(None)
    if status != "ok":
        raise backend.error_for(parts, status, *details)
    here.receive_bulk(_destinations(parts, details[0]), None)
    return here.received


def _destinations(parts: list[WorkerRequest], answers: list[Any]) -> list[memoryview]:
    pairs = zip(parts, answers, strict=True)
    return [view for part, one in pairs for view in part.request.receive(part.run, one)]


def _receive(backend: ChunkBackend, peer: Peer, context: FetchContext) -> float:
    address, connection, parts, on_silence = peer
    before = connection.received
    status, *details = connection.receive(on_silence)
    if status == "send specs":
        connection.send(backend.message(parts, context, with_specs=True), on_silence)
        status, *details = connection.receive(on_silence)
    if status == "missing":
        raise RetryableError(address, "it does not have a chunk that the scheduler lists there")
    if status != "ok":
        raise backend.error_for(parts, status, *details)
    answers, chunk_loads, from_disk, in_functions = details
    connection.receive_bulk(_destinations(parts, answers), on_silence)
    context.counters.add(bytes_fetched=connection.received - before, chunk_loads=chunk_loads)
    if from_disk:
        warnings.warn(
            "A Dask worker is short of memory and has spilled chunks to disk. Reading them back "
            "is several times slower. Give the workers more memory, or read with persist=False, "
            "shuffle='block' and a smaller pool_bytes.",
            stacklevel=1,
        )
    return in_functions
