"""Serves a folder over HTTP on loopback, and waits before each answer as an object store does."""

import contextlib
import functools
import multiprocessing
import time
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from typing import Any


class _Server(ThreadingHTTPServer):
    request_queue_size = 256
    delay = 0.0


class _Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def send_head(self) -> Any:
        time.sleep(self.server.delay)
        return super().send_head()

    def copyfile(self, source: Any, outputfile: Any) -> None:
        with contextlib.suppress(ConnectionError):
            self.connection.sendfile(source)

    def log_message(self, *args: Any) -> None:
        pass


def serve(folder: str, delay: float) -> str:
    """Return the folder's URL. A child serves it for as long as this process lives."""
    with _Server(("127.0.0.1", 0), functools.partial(_Handler, directory=folder)) as server:
        server.delay = delay
        fork = multiprocessing.get_context("fork")
        fork.Process(target=server.serve_forever, daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}"
