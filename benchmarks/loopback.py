"""Raw loopback bandwidth: other processes send one buffer over and over, into one buffer here."""

import multiprocessing
import socket
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.timing import Figures, Setting

_BUFFER = 2**20


def bandwidth(setting: Setting, streams: int) -> Figures:
    """Return the rate at which the workload's bytes cross loopback, in rows."""
    work = setting.work
    share = work.rows * work.row_bytes // streams
    with socket.create_server(("127.0.0.1", 0)) as server:
        fork = multiprocessing.get_context("fork")
        for _ in range(streams):
            fork.Process(target=_send, args=(server.getsockname(),), daemon=True).start()
        lines = [server.accept()[0] for _ in range(streams)]
    with ThreadPoolExecutor(streams) as threads:

        def rate() -> float:
            start = time.perf_counter()
            list(threads.map(_receive, lines, [share] * streams))
            return work.rows / (time.perf_counter() - start)

        rates = []
        for _ in range(setting.repeats):
            setting.wait_for_turn()
            rate()
            rates.append(rate())
    return {"rows_per_second": rates}


def _send(address: tuple[str, int]) -> None:
    data = b"x" * _BUFFER
    with socket.create_connection(address) as line:
        while True:
            line.sendall(data)


def _receive(line: socket.socket, count: int) -> None:
    buffer = bytearray(_BUFFER)
    while count:
        received = line.recv_into(buffer, min(count, _BUFFER))
        if not received:
            raise ConnectionError("The sender has gone.")
        count -= received
