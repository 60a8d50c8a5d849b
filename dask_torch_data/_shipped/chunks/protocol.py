"""Answers requests for rows, wherever the chunks are.

A message holds a list of operations, each ``(name, chunk ids, counts, arguments)``. The reply is
``("ok", one answer for each, chunk loads, whether chunks had been spilled, seconds in map_rows)``
followed by the bulk bytes, or else ``(reason, number of the operation, *details)``.
"""

from __future__ import annotations

import contextlib
import pickle
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from dask_torch_data._shipped.chunks.buffers import BufferPool
from dask_torch_data._shipped.chunks.extension import Kept
from dask_torch_data._shipped.chunks.meta import Opened
from dask_torch_data._shipped.chunks.sockets import (
    TICK,
    WORTH_WRITING,
    MessageSocket,
    write_to_reader,
)
from dask_torch_data._shipped.chunks.take import Refused, Result, perform

Operation = tuple[str, np.ndarray, np.ndarray, tuple[Any, ...]]
Heartbeat = Callable[[], None]  # tells the reader that its reply is being worked on


def answer(
    operations: Sequence[Operation],
    find: Callable[[str, np.ndarray], Iterable[Any]],
    buffers: BufferPool,
    chunk_loads: int = 0,
    from_disk: bool = False,
    map_rows: Callable[[Iterable[Opened], np.ndarray, tuple[Any, ...]], Result] | None = None,
) -> Result:
    """Answer a message. ``find`` gives each `ChunkMeta` for ``"describe"``, else opened chunks.

    Only Dask workers are asked for ``"map"``, which ``map_rows`` performs, and for ``"index"``,
    for which ``find`` gives the index of each table.
    """
    answers, bulk = [], []
    in_functions: float = 0
    for number, (operation, ids, counts, args) in enumerate(operations):
        try:
            chunks = find(operation, ids)
            if operation in ("describe", "index"):
                answers.append(list(chunks))
                continue
            if operation == "some columns":
                places, operation, args = args
                chunks = _with_columns(chunks, places)
            if not isinstance(chunks, list):  # views would keep every spilled chunk in memory
                operation = operation.removeprefix("wide ")
            if operation == "map" and map_rows:
                began = time.monotonic()
                small, large = map_rows(chunks, counts, args)
                in_functions += time.monotonic() - began
            else:
                small, large = perform(operation, chunks, counts, args, buffers)
        except Refused as refusal:
            return (refusal.args[0], number, *refusal.args[1:]), []
        except Exception as error:
            return ("failed", number, f"{type(error).__name__}: {error}"), []
        answers.append(small)
        bulk += large
    return ("ok", answers, chunk_loads, from_disk, in_functions), bulk


def refusal_to_send(reply: Any, error: Exception) -> tuple[str, int, str]:
    """Return what to send in place of a reply that cannot be pickled."""
    number = reply[1]  # if it is a refusal already
    if reply[0] == "ok":
        with contextlib.suppress(Exception):
            for number in range(len(reply[1])):
                pickle.dumps(reply[1][number], protocol=5)
    return "failed", number, f"a value cannot be pickled ({type(error).__name__}: {error})"


def _with_columns(tables: Iterable[list[Kept]], places: list[int]) -> Iterable[list[Kept]]:
    return ([columns[place] for place in places] for columns in tables)


def serve(
    connection: MessageSocket, respond: Callable[[Any, Heartbeat], Result], same_host: bool = False
) -> None:
    """Answer messages until the reader closes the connection.

    With ``same_host``, large replies are written into the reader's memory.
    """
    last = 0.0

    def heartbeat() -> None:
        nonlocal last
        if time.monotonic() - last > TICK / 2:
            connection.send_heartbeat()
            last = time.monotonic()

    def deliver(reply: Any, bulk: list[memoryview]) -> None:
        is_written = same_host and sum(map(len, bulk)) >= WORTH_WRITING
        try:
            connection.send(reply, bulk=() if is_written else bulk)
        except OSError:
            raise
        except Exception as error:  # from pickling, before anything was sent
            connection.send(refusal_to_send(reply, error))
        else:
            if is_written:
                write_to_reader(connection, bulk)

    with contextlib.suppress(OSError), contextlib.closing(connection):
        while True:
            message = connection.receive()
            last = time.monotonic()
            deliver(*respond(message, heartbeat))
            del message  # which may be large, and the next may be long in coming
