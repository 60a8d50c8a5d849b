"""Serves torch's rendezvous store on a socket that already listens, as torchrun's agent does.

    store.py SOCKET_FD

No rank hosts the store, so any of them may finish first.
"""

from __future__ import annotations

import signal
import socket
import sys


def main(descriptor: int) -> None:
    from torch.distributed import TCPStore

    listener = socket.socket(fileno=descriptor)
    host, port = listener.getsockname()[:2]
    _store = TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    while True:
        signal.pause()


if __name__ == "__main__":
    main(int(sys.argv[1]))
