"""Keeps the benchmarks off the network.

The suite runs in a network namespace of its own that has only loopback. No peer can call home
from there, and the interface's byte counter sees the benchmark's traffic alone.
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

import psutil

QUIET_PEERS = {
    "DO_NOT_TRACK": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "RAY_DATA_USAGE_DISABLED": "1",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # else Ray finds its address by a route to public DNS
    "RAY_USAGE_STATS_ENABLED": "0",
}

_MARK = "BENCHMARKS_NAMESPACE"
_UNSHARE = ["unshare", "--map-root-user", "--net"]
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def enter() -> None:
    """Start this program again in a new namespace, if the system allows one."""
    os.environ.update(QUIET_PEERS)
    if _is_ours():
        with socket.socket() as sock:
            fcntl.ioctl(sock, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    elif shutil.which("unshare") and not subprocess.run([*_UNSHARE, "true"]).returncode:
        os.environ[_MARK] = _namespace()
        os.execvp("unshare", [*_UNSHARE, sys.executable, *sys.orig_argv[1:]])


def is_isolated() -> bool:
    return _is_ours() and [name for name, nic in psutil.net_if_stats().items() if nic.isup] == [
        "lo"
    ]


def loopback_bytes() -> int:
    """Return all that has crossed loopback, with headers, requests and heartbeats."""
    return psutil.net_io_counters(pernic=True)["lo"].bytes_recv


def _is_ours() -> bool:
    return os.environ.get(_MARK, _namespace()) != _namespace()


def _namespace() -> str:
    return os.readlink("/proc/self/ns/net")
