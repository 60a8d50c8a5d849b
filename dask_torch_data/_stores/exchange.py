"""One attempt at a fetch: a message to each process that has chunks, and its reply.

Chunks that this process has are answered here, by the code that a worker runs. See
`_shipped.chunks.protocol` for the messages.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from dask_torch_data._cluster.connections import Connection, ConnectionFailed, RetryableError
from dask_torch_data._context import FetchContext
from dask_torch_data._shipped.chunks.buffers import BufferPool
from dask_torch_data._shipped.chunks.protocol import Operation, answer
from dask_torch_data._shipped.chunks.sockets import OnSilence
from dask_torch_data._stores.base import (
    AsOne,
    ChunkBackend,
    ChunkRequest,
    WorkerRequest,
    divide,
)

T = TypeVar("T")
Find = Callable[[str, np.ndarray], list[object]]  # gives opened chunks for an operation


class Peer(NamedTuple):
    """A process that has chunks, and what it is asked for."""

    address: str
    connection: Connection
    parts: list[WorkerRequest]
    message: Callable[[bool], object]  # asks for the parts. See `ChunkRequest.message`.
    on_silence: OnSilence


def exchange(backend: ChunkBackend, peers: Sequence[Peer], context: FetchContext) -> float:
    """Fetch the peers' parts. Return the most seconds that one spent on `map_rows`' functions."""
    context.counters.add(requests=len(peers))
    return max(send_and_receive(peers, lambda peer: _receive(backend, peer, context)), default=0.0)


def send_and_receive(peers: Sequence[Peer], receive: Callable[[Peer], T]) -> list[T]:
    """Send all messages before receiving any reply, so that the peers work at the same time.

    After an error the connections may be in the middle of a reply, and must be closed.
    """
    replies = []
    try:
        for peer in peers:
            peer.connection.send(peer.message(False), peer.on_silence)
        for peer in peers:  # no comprehension, whose variable would not tell who has failed
            replies.append(receive(peer))
    except OSError as error:
        raise ConnectionFailed(peer.address, error) from error
    return replies


def _receive(backend: ChunkBackend, peer: Peer, context: FetchContext) -> float:
    address, connection, parts, message, on_silence = peer
    before = connection.received
    status, *details = connection.receive(on_silence)
    if status == "send specs":
        connection.send(message(True), on_silence)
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


def fetch_here(
    backend: ChunkBackend,
    requests: Sequence[ChunkRequest],
    find: Find,
    as_one: AsOne | None,
    context: FetchContext,
) -> None:
    """Fetch from chunks that this process has.

    With ``as_one``, the chunks may be kept, so requests only refer to the rows where they can.
    """
    copied, nbytes = [], 0
    for request in requests:
        referred = 0
        if as_one and request.may_refer and len(request.used):
            referred = request.refer_to(find(request.operation, request.used), as_one)
        if not referred:
            copied.append(request)
        nbytes += referred
    if parts := undivided(backend, copied):
        nbytes += answer_here(backend, parts, find, BufferPool(keep=0))
    context.counters.add(bytes_fetched=nbytes, requests=any(len(one.used) for one in requests))


def answer_here(
    backend: ChunkBackend, parts: list[WorkerRequest], find: Find, buffers: BufferPool
) -> int:
    """Answer from chunks that this process has, and return the bytes that were copied."""
    (status, *details), bulk = answer(operations_of(parts), find, buffers)
    if status != "ok":
        raise backend.error_for(parts, status, *details)
    rest, left = iter(bulk), memoryview(b"")
    for view in _destinations(parts, details[0]):  # which are cut at other places than the bulk
        while view:
            left = left or next(rest)
            size = min(len(view), len(left))
            view[:size] = left[:size]
            view, left = view[size:], left[size:]
    return sum(map(len, bulk))


def undivided(backend: ChunkBackend, requests: Sequence[ChunkRequest]) -> list[WorkerRequest]:
    """Return the requests' parts for a process that has all of the chunks."""
    return divide(requests, np.zeros(len(backend.keys), np.int8)).get(0, []) if requests else []


def operations_of(parts: list[WorkerRequest]) -> list[Operation]:
    """Return the operations for a process that knows the chunks by their numbers."""
    return [request.message(chunks, counts, run) for request, run, chunks, counts in parts]


def _destinations(parts: list[WorkerRequest], answers: list[object]) -> list[memoryview]:
    pairs = zip(parts, answers, strict=True)
    return [view for part, one in pairs for view in part.request.receive(part.run, one)]
