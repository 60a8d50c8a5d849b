"""A web server for a folder, and a secret to send to it."""

import contextlib
import functools
import http.server
import io
import re
import socket
import struct
import threading
import traceback

SECRET = "0pen5esame"


class _Handler(http.server.SimpleHTTPRequestHandler):
    def send_head(self):
        if any(part in self.path for part in self.server.forbidden):
            return self.send_error(403)
        if (trouble := self.server.trouble(self.path)) == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            return self.connection.close()
        if trouble:
            return self.send_error(trouble)
        if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            with open(self.translate_path(self.path), "rb") as file:
                part = file.read()[int(asked[1]) : int(asked[2]) + 1]
            self.send_response(206)
            self.send_header("Content-Length", str(len(part)))
            self.end_headers()
            return io.BytesIO(part)
        return super().send_head()

    def log_message(self, *message):
        pass


@contextlib.contextmanager
def serving(folder):
    """Yield a server with a ``host``. It refuses paths that contain anything in ``forbidden``.

    Its ``trouble(path)`` may return a status to answer with, or ``"reset"``.
    """
    handler = functools.partial(_Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.host, server.forbidden = f"127.0.0.1:{server.server_port}", []
        server.socket.listen(64)
        server.trouble = lambda path: None
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


def all_shown(error):
    """Return what a traceback, a log or a debugger would show of an error and its causes."""
    chain = [error]
    for one in chain:
        chain += {one.__cause__, one.__context__} - {None, *chain}
    return "".join("".join(traceback.format_exception(one)) + repr(one) for one in chain)
