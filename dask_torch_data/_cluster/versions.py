"""Refuses a scheduler or a worker whose versions cannot work with this process's.

Dask and NumPy always matter. Python matters only for a function that travels as bytecode, which can
crash another minor version, and pandas only for tables.
"""

from __future__ import annotations

import os
import types
from collections.abc import Mapping
from typing import Any

import cloudpickle
from distributed import Client
from distributed.versions import get_versions

from dask_torch_data._cluster.connect import reaching
from dask_torch_data._compat import client as client_compat
from dask_torch_data._compat import publishing
from dask_torch_data._errors import DataUnavailableError
from dask_torch_data._shipped.compat import published

Versions = Mapping[str, Any]  # by package, as Dask reports them

# How many leading parts of a version must be equal. Dask's are a year and a month.
_PARTS = {"dask": 2, "distributed": 2, "numpy": 1, "pandas": 1, "python": 2}
ALWAYS = ("dask", "distributed", "numpy")

_of_schedulers: dict[str, Versions] = {}  # by their ids


def here() -> Versions:
    return get_versions()["packages"]


def of_scheduler(client: Client) -> Versions:
    if (scheduler := client_compat.scheduler_id(client)) not in _of_schedulers:
        with reaching(client):
            _of_schedulers[scheduler] = client_compat.call_scheduler(client, "versions")["packages"]
    return _of_schedulers[scheduler]


def incompatible(package: str, own: str | None, other: str | None) -> bool:
    """Tell whether two versions are too far apart. A missing package has an error of its own."""
    parts = _PARTS.get(package, 0)
    return bool(own and other and own.split(".")[:parts] != other.split(".")[:parts])


def mismatch(who: str, theirs: Versions, sent: Any = None, *, python: bool = False) -> str | None:
    """Say why ``who`` cannot work with this process, or cannot be sent the value ``sent``.

    With ``python``, its minor version must be the same whatever is sent.
    """
    own = here()
    differing = [name for name in _PARTS if incompatible(name, own.get(name), theirs.get(name))]
    for package in differing:
        found = _both(who, package, own[package], theirs[package])
        remedy = f"Use the same version of {_title(package)} on both"
        if package in ALWAYS or (package == "python" and python):
            return f"{found}, and they cannot work together. {remedy}."
        if package == "pandas" and _Contents(sent).has_pandas:
            return f"{found}, and tables cannot pass between major versions. {remedy}."
        if package == "python" and (code := _Contents(sent).code):
            return (
                f"{found}. The function {code.co_qualname} would be sent as bytecode, which can "
                f"crash another version. {remedy}, or import the function from a module that the "
                "cluster has too."
            )
    return None


def require(who: str, theirs: Versions, sent: Any = None) -> None:
    if message := mismatch(who, theirs, sent):
        raise DataUnavailableError(message)


def require_cluster(client: Client, sent: Any = None) -> None:
    """Raise unless the scheduler and all workers can work with this process, and take ``sent``."""
    require(f"The scheduler at {client.scheduler.address}", of_scheduler(client), sent)
    for address, theirs in _ask(client, published.VERSIONS).items():
        require(f"The Dask worker at {address}", theirs, sent)


def require_loadable(client: Client, name: str) -> None:
    """Raise if unpickling what is published as ``name`` could crash this process."""
    who, theirs = f"The scheduler at {client.scheduler.address}", of_scheduler(client)
    own, other = here()["python"], theirs["python"]
    if incompatible("python", own, other) and _ask(client, published.BYTECODE, name=name):
        raise DataUnavailableError(
            f"{_both(who, 'python', own, other)}. The name {name!r} holds a function as bytecode, "
            "which can crash another version. Use the same version of Python on both, or persist "
            "the data before it is published."
        )


def _both(who: str, package: str, own: str, other: str) -> str:
    own, other = (".".join(version.split(".")[:3]) for version in (own, other))
    return f"{who} has {_title(package)} {other}, but this process has {own}"


def _title(package: str) -> str:
    return {"python": "Python", "numpy": "NumPy", "dask": "Dask"}.get(package, package)


def _ask(client: Client, handler: str, **arguments: Any) -> Any:
    with reaching(client):
        return client.sync(
            publishing.call, client, handler, **arguments, **client_compat.time_limit()
        )


class _Contents(cloudpickle.Pickler):
    """Finds what a value's pickle would hold. This runs only where versions differ."""

    def __init__(self, value: Any) -> None:
        self.code: types.CodeType | None = None
        self.has_pandas = False
        with open(os.devnull, "wb") as nowhere:
            super().__init__(nowhere, buffer_callback=lambda buffer: None)
            self.dump(value)

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, types.CodeType):
            self.code = self.code or obj
        elif isinstance(obj, type | types.FunctionType):
            self.has_pandas |= f"{obj.__module__}.".startswith(("pandas.", "dask.dataframe."))
        return super().reducer_override(obj)
