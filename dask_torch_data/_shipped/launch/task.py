"""What runs on Dask workers: the task for a rank or the store, and what a worker offers.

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

import asyncio
import contextlib
import importlib.util
import ipaddress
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

import dask
import distributed
import psutil
from distributed import Scheduler, Worker
from distributed.comm import get_address_host
from distributed.versions import get_versions

from dask_torch_data._shipped.chunks.buffers import MOST_BYTES
from dask_torch_data._shipped.launch.rank import COMPLETE

# These say how to compute and read. The rest describes a host, and is taken from the worker.
CALLERS_SECTIONS = ("torch-data", "array", "dataframe", "optimization", "tokenize")
THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")

GPU_DRIVERS = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")  # NVIDIA, WSL, ROCm
PRINT_UUIDS = """
import torch
gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
print("UUIDs:", *(gpu.uuid for gpu in gpus))
"""

POLL_SECONDS = 0.05
EXIT_SECONDS = 5  # for a rank that has raised to run its exit handlers
READ_BYTES = 2**16

SendEvent = Callable[..., None]


def callers_config() -> str:
    """Return the caller's part of the ranks' configuration, as JSON."""
    sections = {name: dask.config.get(name, {}) for name in CALLERS_SECTIONS}
    return json.dumps(_plain(sections))


def rank_environment(worker: Worker, threads: int, config: str, directory: Path) -> dict[str, str]:
    """Return the worker's environment, adapted for a rank. This runs on the worker."""
    # The worker's DASK_ variables are in its configuration already, and would outrank the caller's.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("DASK_")}
    interfaces = _interfaces(get_address_host(worker.address))
    env = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", **interfaces, **inherited}
    # A nanny sets these to suit Dask's many small tasks. Other values are the user's own.
    for name in THREAD_LIMITS:
        if env.get(name, "1") == "1":
            env[name] = str(threads)
    if env.get("MALLOC_TRIM_THRESHOLD_") == "65536":
        del env["MALLOC_TRIM_THRESHOLD_"]
    return {
        **env,
        "DASK_INTERNAL_INHERIT_CONFIG": dask.config.serialize(_config(worker, config, directory)),
        "DASK_SCHEDULER_ADDRESS": worker.scheduler.address,
        "PYTHONUNBUFFERED": "1",
        "PYTHONIOENCODING": "utf-8:backslashreplace",
    }


def _interfaces(host: str) -> dict[str, str]:
    """Point gloo at the network that Dask uses; left alone, it trusts the host's name."""
    ip = socket.getaddrinfo(host, 0)[0][4][0]
    loopback = ipaddress.ip_address(ip).is_loopback
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address == ("127.0.0.1" if loopback else ip) for entry in addresses):
            # On a real network NCCL chooses better than we could.
            return {"GLOO_SOCKET_IFNAME": name} | ({"NCCL_SOCKET_IFNAME": name} if loopback else {})
    return {}


def _config(worker: Worker, callers: str, directory: Path) -> dict[str, Any]:
    config = dask.config.merge(_plain(dask.config.config), json.loads(callers))
    # These describe the worker's own connection, and the configuration that it inherited.
    for name in ("scheduler", "scheduler-address", "scheduler-file", "internal-inherit-config"):
        config.pop(dask.config.canonical_name(name, config), None)
    dask.config.set(_credentials(worker, directory), config=config)
    return config


def _plain(config: dict[str, Any]) -> dict[str, Any]:
    """Leave out the settings that JSON cannot hold, such as a thread pool."""
    kept: dict[str, Any] = {}
    for key, value in list(config.items()):
        if isinstance(value, dict):
            kept[key] = _plain(value)
        elif isinstance(value, os.PathLike):
            kept[key] = os.fspath(value)
        elif _is_json(value):
            kept[key] = value
    return kept


def _is_json(value: object) -> bool:
    try:
        json.dumps(value)
    except (TypeError, ValueError):
        return False
    return True


def _credentials(worker: Worker, directory: Path) -> dict[str, object]:
    """Give a rank its worker's TLS credentials, so that no key crosses the network."""
    tls = worker.security.get_tls_config_for_role("worker")
    if not (tls["ca_file"] and tls["cert"]):
        return {}
    settings = {
        "distributed.comm.require-encryption": worker.security.require_encryption,
        "distributed.comm.tls.ciphers": tls["ciphers"],
    }
    for field, key in {"ca_file": "ca-file", "cert": "client.cert", "key": "client.key"}.items():
        value = tls[field] and os.fspath(tls[field])
        if value and "\n" in value:  # Dask's sign for the text itself, rather than a path
            file = directory / f"{field}.pem"
            file.touch(mode=0o600)
            file.write_text(value)
            value = str(file)
        settings[f"distributed.comm.tls.{key}"] = value and os.path.abspath(value)
    return settings


def is_wanted(worker: Worker, key: str) -> bool:
    """Tell whether a client still holds the future of a task that runs on ``worker``."""
    task = worker.state.tasks.get(key)
    return task is not None and task.state in ("executing", "long-running")


def drop_topic(topic: str, dask_scheduler: Scheduler) -> None:
    """The scheduler would keep a topic's last thousand events for ever."""
    dask_scheduler._broker._topics.pop(topic, None)


async def describe(dask_worker: Worker) -> dict[str, object] | None:
    """Describe the worker that this runs on, without importing torch into it."""
    if dask_worker.status.name not in ("running", "paused"):
        return None
    importlib.invalidate_caches()
    has_torch = importlib.util.find_spec("torch") is not None
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    may_have_gpus = has_torch and visible != "" and any(map(os.path.exists, GPU_DRIVERS))
    uuids = await asyncio.to_thread(_find_uuids) if may_have_gpus else []
    return {
        "id": dask_worker.id,
        "threads": dask_worker.state.nthreads,
        "python": sys.executable,
        "has_torch": has_torch,
        "gpus": identify_gpus(uuids, visible),
        "versions": get_versions()["packages"],
    }


def identify_gpus(uuids: list[str], visible: str | None) -> list[tuple[str, str]]:
    """Return each GPU's name in ``CUDA_VISIBLE_DEVICES``, and an id that no other GPU has."""
    names = visible.split(",") if visible else map(str, range(len(uuids)))
    gpus = []
    for name, uuid in zip(map(str.strip, names), uuids, strict=False):
        # Some AMD cards have no UUID, and a MIG instance may report that of its whole GPU.
        is_own = uuid.strip("0-") and uuids.count(uuid) == 1 and not name.startswith("MIG-")
        gpus.append((name, uuid if is_own else f"{socket.gethostname()}/{name}"))
    return gpus


def _find_uuids() -> list[str]:
    probe = subprocess.run([sys.executable, "-c", PRINT_UUIDS], capture_output=True, text=True)
    if probe.returncode:
        raise RuntimeError(f"torch cannot count the GPUs: {probe.stderr}")
    return probe.stdout.rpartition("UUIDs:")[2].partition("\n")[0].split()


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

    def send_event(kind: str, **details: object) -> None:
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
            plan = {**_unpack(job, directory), "backend": spec["backend"], "gpu": on_gpu}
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


def _unpack(packed: bytes, directory: Path) -> dict[str, Any]:
    """Write out the code that this host lacks, and return the job."""
    job = pickle.loads(packed)
    path, origins = [], {}
    for index, (origin, files) in enumerate(job.pop("code").items()):
        if all(_holds(Path(origin, name), source) for name, source in files.items()):
            path.append(origin)  # in place, where the files beside the code are found too
            continue
        copy = directory / f"code-{index}"
        for name, source in files.items():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            (copy / name).write_bytes(source)
        path.append(str(copy))
        origins[str(copy)] = origin
    has_cwd = os.path.isdir(job["cwd"]) and os.access(job["cwd"], os.X_OK)
    return {
        **job,
        "script": job["script"] and os.path.join(path[0], job["script"]),
        "cwd": job["cwd"] if has_cwd else None,
        "path": path,
        "origins": origins,
        "worker_path": [os.path.abspath(entry) for entry in sys.path],
    }


def _holds(file: Path, source: bytes) -> bool:
    try:
        return file.read_bytes() == source
    except OSError:
        return False


def _listen(worker: Worker) -> socket.socket:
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
