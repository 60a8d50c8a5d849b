"""A TCP proxy on this machine, with which a test cuts the network to one address."""

import contextlib
import socket
import threading


class Proxy:
    """Passes connections from ``address`` on to ``target``. It counts those ``turned_away``."""

    def __init__(self, target):
        self._target = "127.0.0.1", int(target.rpartition(":")[2])
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        self.turned_away, self._is_cut, self._sockets = 0, False, []
        self._lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *exception):
        with self.cut():
            _end(self._listener)

    @contextlib.contextmanager
    def cut(self):
        """Break every connection, and each new one."""
        with self._lock:
            self._is_cut = True
            while self._sockets:
                _end(self._sockets.pop())
        try:
            yield
        finally:
            self._is_cut = False

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                self._pass_on(self._listener.accept()[0])

    def _pass_on(self, near):
        with self._lock:
            far = socket.socket()
            if self._is_cut or far.connect_ex(self._target):
                near.settimeout(5)
                with contextlib.suppress(OSError):
                    near.recv(1)  # or Dask might take it for a failure to connect, and try again
                self.turned_away += 1
                return _end(near, far)
            self._sockets += near, far
        for pair in ((near, far), (far, near)):
            threading.Thread(target=_copy, args=pair, daemon=True).start()


def _copy(source, destination):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            destination.sendall(data)
    with contextlib.suppress(OSError):
        destination.shutdown(socket.SHUT_RDWR)


def _end(*sockets):
    for one in sockets:
        with contextlib.suppress(OSError):
            one.shutdown(socket.SHUT_RDWR)
        one.close()
