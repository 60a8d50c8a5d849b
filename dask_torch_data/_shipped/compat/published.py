"""Handlers that change or read several published datasets at one moment, and tell of versions.

This is apart from `_shipped.compat.scheduler` because it must load under any version of Dask.
"""

from __future__ import annotations

import re
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from dask.utils import stringify
from distributed.protocol.compression import decompress

if TYPE_CHECKING:
    from dask.typing import Key
    from distributed import Scheduler
    from distributed.protocol import Serialized

PUT, GET = "torch_data_names_v1_put", "torch_data_names_v1_get"
HISTORY = "torch_data_names_v1_history"
VERSIONS, BYTECODE = "torch_data_names_v1_versions", "torch_data_names_v1_bytecode"

_CODE_OBJECT = re.compile(rb"_builtin_type.{,24}CodeType", re.DOTALL)  # as cloudpickle writes one

_IDS = "torch-data-editions"  # where every release looks for the id of a name's publication


def publication_ids(scheduler: Scheduler) -> set[str]:
    """Return the ids of what the names stand for now."""
    ids, names = scheduler.get_metadata([_IDS], {}), scheduler.extensions["publish"].datasets
    return {ids[name] for name in names if name in ids}


def add_name_handlers(dask_scheduler: Scheduler) -> None:
    if HISTORY in dask_scheduler.handlers:
        return
    datasets = dask_scheduler.extensions["publish"].datasets
    versions: list[tuple[Key, list[Key], float]] = []  # each one's name, keys and time

    def is_current(name: Key, keys: list[Key]) -> bool:
        return name in datasets and datasets[name]["keys"] is keys

    def nbytes(key: Key) -> int:
        task = dask_scheduler.tasks.get(key)
        return task.get_nbytes() * len(task.who_has or ()) if task else 0

    def forget_freed() -> None:
        versions[:] = [one for one in versions if is_current(*one[:2]) or any(map(nbytes, one[1]))]

    def history() -> list[tuple[Key, float | None, int]]:
        """Return each name, when it was published if it still is, and its old versions' bytes."""
        forget_freed()
        counted = {key for entry in datasets.values() for key in entry["keys"]}
        times, old = {}, dict.fromkeys((name for name, _, _ in versions), 0)
        for name, keys, when in versions:
            if is_current(name, keys):
                times[name] = when
            old[name] += sum(map(nbytes, set(keys) - counted))
            counted.update(keys)
        return [(name, times.get(name), old[name]) for name in old]

    def put(
        entries: Sequence[tuple[Key, Serialized, Sequence[Key]]],
        overwrite: bool,
        publication_id: str,
    ) -> list[Key]:
        """Publish each name, value and its keys. If names are taken, only return those."""
        if not overwrite and (taken := [name for name, _, _ in entries if name in datasets]):
            return taken
        forget_freed()
        for name, data, keys in entries:
            versions.append((name, keys := list(keys), time.time()))
            owner = f"published-{stringify(name)}"
            replaced = set(datasets[name]["keys"]) - set(keys) if name in datasets else ()
            dask_scheduler.client_desires_keys(keys, owner)
            dask_scheduler.client_releases_keys(replaced, owner)
            datasets[name] = {"data": data, "keys": keys}
            if isinstance(name, str):
                dask_scheduler.set_metadata([_IDS, name], publication_id)
        return []

    def get(names: Sequence[str]) -> dict[str, list[Serialized | str]]:
        """Return the value and the publication id of those names that exist."""
        return {
            name: [datasets[name]["data"], dask_scheduler.get_metadata([_IDS, name], "")]
            for name in names
            if name in datasets
        }

    def holds_bytecode(name: str) -> bool:
        """Tell whether what is published as ``name`` holds bytecode, without unpickling it."""
        if name not in datasets:
            return False
        header, frames = datasets[name]["data"].header, datasets[name]["data"].frames
        if "compression" in header:
            frames = decompress(header, frames)
        return any(_CODE_OBJECT.search(frame) for frame in frames)

    def distinct_versions() -> dict[str, dict[str, str | None]]:
        """Return the packages of one worker of each kind. None is asked, since it may be frozen."""
        found: dict[str, dict[str, str | None]] = {}
        for address, worker in dask_scheduler.workers.items():
            if worker.versions["packages"] not in found.values():
                found[address] = worker.versions["packages"]
        return found

    dask_scheduler.handlers.update({PUT: put, GET: get, HISTORY: history})
    dask_scheduler.handlers.update({VERSIONS: distinct_versions, BYTECODE: holds_bytecode})
