"""Looks up Dask's published datasets."""

from __future__ import annotations

import difflib
from typing import Any

from distributed import Client

from dask_torch_data._cluster import versions
from dask_torch_data._cluster.connect import reaching
from dask_torch_data._compat import client as client_compat
from dask_torch_data._compat import publishing
from dask_torch_data._deadline import Deadline
from dask_torch_data._errors import NameNotFoundError


def check(name: Any) -> None:
    if not isinstance(name, str):
        raise TypeError(
            f"A name must be a string, but it is a {type(name).__name__}: {name!r:.80}."
        )
    if not name:
        raise ValueError("A name must not be empty. Pass one such as 'images'.")


def listed(client: Client) -> list[str]:
    with reaching(client):
        names = client_compat.call_scheduler(client, "publish_list")
    return sorted(name for name in names if isinstance(name, str))


def history(client: Client) -> dict[Any, tuple[float | None, int]]:
    with reaching(client):
        return client.sync(publishing.history, client, **client_compat.time_limit())


def look_up(client: Client, name: str, wait: float = 0) -> Any:
    """Return what is published as ``name``. Its futures are only keys, and hold nothing."""
    return look_up_all(client, [name], wait)[name][0]


def look_up_all(client: Client, names: list[str], wait: float = 0) -> dict[str, tuple[Any, str]]:
    """Return what is published under each name at one moment, as `look_up` would.

    With each value comes an id, which tells this publication of a recipe from an earlier one.
    """
    for name in names:
        check(name)
    deadline = Deadline(wait)
    with reaching(client):
        while True:
            for name in names:
                versions.require_loadable(client, name)
            found = client.sync(publishing.get_all, client, names, **client_compat.time_limit())
            if not (missing := [name for name in names if name not in found]):
                return found
            if not deadline.pause(longest=0.05):
                raise not_found(client, missing[0], wait)


def not_found(client: Client, name: str, waited: float = 0) -> NameNotFoundError:
    others = listed(client)
    nearest = difflib.get_close_matches(name, others, n=5, cutoff=0)
    there = f"The nearest names are {nearest}." if others else "Nothing is published there."
    return NameNotFoundError(
        f"The name {name!r} is not published on {client.scheduler.address}"
        f"{f' after {waited:g} s' if waited else ''}. {there} "
        "Correct the name, or publish it first."
    )
