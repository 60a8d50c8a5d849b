"""Takes from each process what macOS lacks. Only this package loses /proc, which psutil needs."""

import mmap
import os
import socket
import sys

sys.modules["sparse"] = None  # as in ../startup

LINUX_ONLY = {
    os: "memfd_create O_PATH O_TMPFILE O_DIRECT eventfd pidfd_open pipe2 splice copy_file_range "
    "posix_fadvise posix_fallocate fdatasync sched_getaffinity sched_setaffinity "
    "preadv pwritev",  # the last two are missing from builds that also run on macOS 10
    mmap: "MADV_HUGEPAGE MADV_REMOVE MADV_DONTFORK MAP_POPULATE",
    socket: "MSG_MORE TCP_CORK TCP_QUICKACK TCP_USER_TIMEOUT SO_PEERCRED",
}
for module, names in LINUX_ONLY.items():
    for name in names.split():
        vars(module).pop(name, None)


def refuse_proc(event, arguments):
    if (
        event in ("open", "os.listdir", "os.scandir")
        and str(arguments[0]).startswith("/proc")
        and "dask_torch_data" in sys._getframe(1).f_globals.get("__name__", "")
    ):
        raise FileNotFoundError(arguments[0])


sys.addaudithook(refuse_proc)
