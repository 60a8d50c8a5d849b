"""The variables and the Dask configuration that a rank starts with."""

from __future__ import annotations

import ipaddress
import json
import os
import socket
from pathlib import Path
from typing import Any

import dask
import psutil
from distributed.comm import get_address_host

# These say how to compute and read. The rest describes a host, and is taken from the worker.
CALLERS_SECTIONS = ("torch-data", "array", "dataframe", "optimization", "tokenize")
THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def callers_config() -> str:
    """Return the caller's part of the ranks' configuration, as JSON."""
    sections = {name: dask.config.get(name, {}) for name in CALLERS_SECTIONS}
    return json.dumps(_plain(sections))


def rank_environment(worker: Any, threads: int, config: str, directory: Path) -> dict[str, str]:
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


def _config(worker: Any, callers: str, directory: Path) -> dict[str, Any]:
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


def _is_json(value: Any) -> bool:
    try:
        json.dumps(value)
    except (TypeError, ValueError):
        return False
    return True


def _credentials(worker: Any, directory: Path) -> dict[str, Any]:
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
