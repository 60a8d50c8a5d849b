"""Answers requests for rows, wherever the chunks are.

A request is a list of asks, ``(operation, chunk names, counts, arguments)``. The reply is
``("ok", one answer per ask)`` followed by the bulk bytes, or ``(reason, ask number, *details)``.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from dask_torch_data._chunks.buffers import BufferPool
from dask_torch_data._chunks.shared_writes import WORTH_DEPOSITING, deposit
from dask_torch_data._chunks.sockets import TICK, MessageSocket
from dask_torch_data._chunks.take import Refused, Result, perform

Beat = Callable[[], None]


def answer(
    asks: list[Any], find: Callable[[str, np.ndarray], Iterable[Any]], memory: BufferPool
) -> Result:
    """Answer a request. ``find`` gives summaries for ``"describe"``, else opened chunks."""
    answers, bulk = [], []
    for number, (operation, names, counts, args) in enumerate(asks):
        try:
            chunks = find(operation, names)
            if operation == "describe":
                answers.append(list(chunks))
                continue
            if operation == "wide rows" and not isinstance(chunks, list):
                operation = "rows"  # views would keep every chunk that was spilled in memory
            small, large = perform(operation, chunks, counts, args, memory)
        except Refused as refusal:
            return (refusal.args[0], number, *refusal.args[1:]), []
        except Exception as error:
            return ("failed", number, f"{type(error).__name__}: {error}"), []
        answers.append(small)
        bulk += large
    return ("ok", answers), bulk


def serve(wire: MessageSocket, respond: Callable[[Any, Beat], Result], near: bool = False) -> None:
    """Answer requests until the reader closes the connection. A ``near`` one takes deposits."""
    last = 0.0

    def beat() -> None:
        nonlocal last
        if time.monotonic() - last > TICK / 2:
            wire.beat()
            last = time.monotonic()

    def deliver(reply: Any, bulk: list[memoryview]) -> None:
        if near and sum(map(len, bulk)) >= WORTH_DEPOSITING:
            wire.send(reply)
            deposit(wire, bulk)
        else:
            wire.send(reply, bulk)

    with contextlib.suppress(OSError), contextlib.closing(wire):
        while True:
            request = wire.receive()
            last = time.monotonic()
            deliver(*respond(request, beat))
