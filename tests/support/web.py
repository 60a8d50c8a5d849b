"""A web server for a folder, and a secret to send to it."""

import contextlib
import functools
import http.server
import threading
import traceback

SECRET = "0pen5esame"


class _Handler(http.server.SimpleHTTPRequestHandler):
    def send_head(self):
        if any(part in self.path for part in self.server.forbidden):
            return self.send_error(403)
        return super().send_head()

    def log_message(self, *message):
        pass


@contextlib.contextmanager
def serving(folder):
    """Yield a server with a ``host``. It refuses paths that contain anything in ``forbidden``."""
    handler = functools.partial(_Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.host, server.forbidden = f"127.0.0.1:{server.server_port}", []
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
