"""A Dask scheduler or worker that can import neither torch nor the package.

    python -m tests.support.node [SCHEDULER_ADDRESS]

It prints its address when it is ready. Workers know ``faulty://`` and ``remote://`` paths.
"""

import asyncio
import os
import shutil
import sys
import time

import fsspec
from distributed import Scheduler, Worker
from fsspec.implementations.local import LocalFileSystem


class Absent:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name in ("torch", "dask_torch_data"):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


class Faulty(LocalFileSystem):
    """The local disk, except that a ``fault`` strikes once a file that holds ``at`` is begun."""

    protocol = "faulty"

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("faulty://")

    def _open(self, path, mode="rb", **options):
        fault, at = self.storage_options.get("fault"), self.storage_options.get("at", "")
        if fault and "w" in mode and at in path:
            with open(path, "wb") as stream:
                stream.write(b"half of it")
            if fault == "die":
                os._exit(1)
            if fault == "hang":
                time.sleep(10)
            raise OSError("the disk is full")
        return super()._open(path, mode, **options)


class Remote(fsspec.AbstractFileSystem):
    """The local disk behind only the methods that an object store brings, so with fsspec's own
    ``mv`` and ``rm``."""

    protocol = "remote"
    _disk = LocalFileSystem()
    ls, makedirs, rmdir, _open = _disk.ls, _disk.makedirs, _disk.rmdir, _disk._open
    cp_file = staticmethod(shutil.copyfile)

    def rm_file(self, path):
        (os.rmdir if os.path.isdir(path) else os.remove)(path)


async def main(scheduler=None):
    loopback = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    if scheduler:
        node = Worker(scheduler, nthreads=1, memory_limit="2GiB", **loopback)
    else:
        node = Scheduler(port=0, **loopback)
    async with node:
        print(node.address, flush=True)
        await node.finished()


if __name__ == "__main__":
    sys.meta_path.insert(0, Absent)
    fsspec.register_implementation("faulty", Faulty)
    fsspec.register_implementation("remote", Remote)
    asyncio.run(main(*sys.argv[1:]))
