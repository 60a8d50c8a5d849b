"""The Dask task that runs a rank or the store. This runs on Dask workers.

The process lives for as long as the caller holds the task's future, so Ctrl-C, a time-out and the
caller's death all stop it in the same way. The task reports through Dask's events:

    started [port]   the process is running
    output           it wrote ``data`` to ``stream``
    raised           the user's code failed, as the rank describes it
    exited           it ended with ``code``, having neither raised nor finished
    lost             the worker is closing, or has been replaced
    ended            nothing of it is left
"""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import selectors
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, TypedDict

import distributed
from distributed.comm import get_address_host

from dask_torch_data._launch.environment import rank_environment
from dask_torch_data._launch.internals import is_wanted
from dask_torch_data._launch.job import unpack
from dask_torch_data._launch.programs.rank import COMPLETE
from dask_torch_data._shipped.chunks.system_calls import MOST_BYTES

POLL_SECONDS = 0.05
EXIT_SECONDS = 5  # for a rank that has raised to run its exit handlers
READ_BYTES = 2**16

SendEvent = Callable[..., None]


class Spec(TypedDict):
    name: str  # such as "rank 0"
    key: str  # this task's own
    topic: str  # where its events go
    worker_id: str
    programs: dict[str, bytes]
    environment: dict[str, str]
    config: str
    backend: str
    threads: int


def run_process(spec: Spec, job: bytes | None) -> bytes | None:
    """Run a rank of ``job``, or else the store. Returns the pickled result if it finished."""
    distributed.secede()
    worker = distributed.get_worker()

    def send_event(kind: str, **details: Any) -> None:
        worker.log_event(spec["topic"], {"name": spec["name"], "kind": kind, **details})

    def wanted() -> bool:
        if worker.id != spec["worker_id"] or worker.status.name in ("closing", "closed"):
            send_event("lost")
            return False
        return is_wanted(worker, spec["key"])

    with contextlib.ExitStack() as cleanup:
        cleanup.callback(send_event, "ended")
        if not wanted():
            return None
        # If the supervisor is killed with the worker, Dask removes the worker's directory later.
        directory = Path(tempfile.mkdtemp(prefix="launch-", dir=worker.local_directory)).resolve()
        cleanup.callback(shutil.rmtree, directory, ignore_errors=True)
        for name, text in spec["programs"].items():
            (directory / f"{name}.py").write_bytes(text)
        # These have no names, so the supervisor can remove the directory before we read them.
        status, failure, result = (
            cleanup.enter_context(tempfile.TemporaryFile(dir=directory)) for _ in range(3)
        )

        if job is None:
            listener = cleanup.enter_context(_listen(worker))
            supervisor = _start(directory, status, ["store.py"], [listener.fileno()])
            details = {"port": listener.getsockname()[1]}
        else:
            on_gpu = "CUDA_VISIBLE_DEVICES" in spec["environment"]
            plan = {**unpack(job, directory), "backend": spec["backend"], "gpu": on_gpu}
            (directory / "plan").write_bytes(pickle.dumps(plan))
            env = rank_environment(worker, spec["threads"], spec["config"], directory)
            options = {"env": env | spec["environment"], "cwd": plan["cwd"]}
            command = ["rank.py", str(directory / "plan")]
            shared = [failure.fileno(), result.fileno()]
            supervisor = _start(directory, status, command, shared, **options)
            details = {}
        cleanup.enter_context(supervisor)
        cleanup.callback(_kill_group, supervisor)
        send_event("started", **details)
        if _watch(supervisor, failure, wanted, send_event):
            return None
        code = int(_read(status) or supervisor.returncode)
        if (value := _read(result)).endswith(COMPLETE):  # a crash while exiting loses nothing
            return value
        if code == 0 and job is not None and plan["script"]:
            return pickle.dumps(None)
        send_event("exited", code=code)
        return None


def _listen(worker: Any) -> socket.socket:
    """Take a free port at the worker's own address. It stays open, so no other process takes it."""
    host = get_address_host(worker.address)
    family, *_, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
    return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)


def _start(
    directory: Path, status: IO[bytes], command: list[str], descriptors: list[int], **options: Any
) -> subprocess.Popen[bytes]:
    python = [sys.executable, "-P"]
    supervisor = [*python, directory / "supervisor.py", os.getpid(), directory, status.fileno()]
    supervised = [*python, directory / command[0], *command[1:], *descriptors]
    return subprocess.Popen(
        [*map(str, supervisor), *map(str, supervised)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        pass_fds=[status.fileno(), *descriptors],
        start_new_session=True,
        **options,
    )


def _watch(
    supervisor: subprocess.Popen[bytes],
    failure: IO[bytes],
    wanted: Callable[[], bool],
    send_event: SendEvent,
) -> bool:
    """Pass on output until the supervisor ends. Tell whether the rank raised or was stopped."""
    assert supervisor.stdout and supervisor.stderr
    raised_at = None
    stopped = False
    with selectors.DefaultSelector() as pipes:
        pipes.register(supervisor.stdout, selectors.EVENT_READ, "stdout")
        pipes.register(supervisor.stderr, selectors.EVENT_READ, "stderr")
        while True:
            if ended := supervisor.poll() is not None:
                _kill_group(supervisor)
            had_output = _forward(pipes, send_event)
            if raised_at is None and (report := _read(failure)).endswith(b"\n"):
                raised_at = time.monotonic()
                send_event("raised", **json.loads(report))
            if ended and not had_output:
                return stopped or raised_at is not None
            if not stopped and (
                time.monotonic() > raised_at + EXIT_SECONDS if raised_at else not wanted()
            ):
                stopped = True
                supervisor.terminate()
            time.sleep(POLL_SECONDS / 5 if had_output else POLL_SECONDS)


def _forward(pipes: selectors.BaseSelector, send_event: SendEvent) -> bool:
    ready = pipes.select(0)
    for pipe, _ in ready:
        if data := os.read(pipe.fd, READ_BYTES):
            send_event("output", stream=pipe.data, data=data)
        else:
            pipes.unregister(pipe.fd)
    return bool(ready)


def _read(file: IO[bytes]) -> bytes:
    """Read a whole file without moving its position, which the writer shares."""
    parts, offset, size = [], 0, os.fstat(file.fileno()).st_size
    while part := os.pread(file.fileno(), min(size - offset, MOST_BYTES), offset):
        parts.append(part)
        offset += len(part)
    return b"".join(parts)


def _kill_group(supervisor: subprocess.Popen[bytes]) -> None:
    """Kill the processes that are left if the supervisor itself was killed."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(supervisor.pid, signal.SIGKILL)
