"""Runs a command, and stops all of its processes when the command or the Dask worker ends.

    supervisor.py WORKER_PID DIRECTORY STATUS_FD COMMAND...

This is a process of its own because a killed worker cannot clean up, and a rank that is stuck in
native code cannot notice anything. SIGTERM asks it to stop the command.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
import sys
import time

import psutil

GRACE_SECONDS = 3
POLL_SECONDS = 0.05
PR_SET_CHILD_SUBREAPER = 36


def main(worker: int, directory: str, status: int, command: list[str]) -> None:
    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, frame: signals.append(number))
    if sys.platform == "linux":  # orphans become our children, so they can still be found
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        child = subprocess.Popen(command, close_fds=False)
        while not signals and os.getppid() == worker:
            pid, state = os.waitpid(-1, os.WNOHANG)  # adopted orphans are ours to reap too
            if pid == child.pid:
                os.write(status, str(os.waitstatus_to_exitcode(state)).encode())
                break
            if not pid:
                time.sleep(POLL_SECONDS)
    finally:
        end_descendants()
        shutil.rmtree(directory, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)  # where orphans are not adopted, they are still in our group


def end_descendants() -> None:
    send(signal.SIGTERM)
    deadline = time.monotonic() + GRACE_SECONDS
    while has_children():
        if time.monotonic() > deadline:
            send(signal.SIGKILL)
        time.sleep(POLL_SECONDS)


def send(number: int) -> None:
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def has_children() -> bool:
    """Reap the children that have ended, and tell whether any is left."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], int(sys.argv[3]), sys.argv[4:])
