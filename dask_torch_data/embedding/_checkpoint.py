"""The saved form of a table: a manifest, and a folder of ``.npy`` pieces that it lists.

Each save writes a new folder and then replaces the manifest in one step, so a reader finds either
the old save or the new one. Only the workers touch storage.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import operator
import os
import re
import uuid
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import cloudpickle
from fsspec.core import split_protocol

from dask_torch_data._errors import DataUnavailableError
from dask_torch_data._shipped.server.shards import Piece, Store
from dask_torch_data.embedding._actors import CLEANUP_SECONDS, Actors, Request
from dask_torch_data.embedding._layout import Settings

_FORMAT = "dask-torch-data table"
_VERSION = 1
_MANIFEST = "manifest.json"
_FOLDER = re.compile("rows-[0-9a-f]{32}")


def store_at(path: str | os.PathLike[str], options: Mapping[str, object] | None) -> Store:
    url = os.fspath(path)
    if not url:
        raise ValueError("path must name a folder, but it is empty. Pass a path or an fsspec URL.")
    if split_protocol(url)[0] is None:  # the workers' current directory is not the caller's
        url = os.path.abspath(os.path.expanduser(url))
    return url, dict(options or {})


def stamp(actors: Actors) -> int:
    """Return a number that stands for a table's present rows, and that a save keeps."""
    stamps = actors.call(actors.to_all(method="stamp"))
    return functools.reduce(operator.xor, stamps.values())


def stamp_from(origin: object) -> int:
    """Return the stamp of rows that ``origin`` describes in full."""
    return int(_checksum(origin)[:15], 16)


def save(actors: Actors, settings: Settings, store: Store) -> None:
    folder = f"rows-{uuid.uuid4().hex}"
    request = _request("save", store)
    jobs = [
        (shard, {**request, "start": start, "stop": stop, "file": f"{folder}/{start:012}.npy"})
        for shard, start, stop in settings.pieces(len(actors.keys))
    ]
    before = stamp(actors)
    try:
        pieces: list[Piece] = actors.run_jobs(jobs)
        is_one_moment = stamp(actors) == before
    except BaseException:
        _discard(actors, store, folder, CLEANUP_SECONDS)
        raise
    body = {"format": _FORMAT, "version": _VERSION, "settings": asdict(settings)}
    body |= {"folder": folder, "pieces": pieces}
    if is_one_moment:
        body["stamp"] = before
    content = json.dumps({**body, "sha256": _checksum(body)}, indent=1).encode()

    # Only the folder that this save supersedes is removed: another may be a save in progress.
    superseded = ""
    with contextlib.suppress(FileNotFoundError, ValueError):
        superseded = _manifest(actors, store)["folder"]
    sizes = {piece["file"]: piece["bytes"] for piece in pieces}
    commit = _request("commit", store, file=_MANIFEST, content=content, sizes=sizes)
    actors.call({0: commit}, repeatable=False)
    if _FOLDER.fullmatch(superseded):
        _discard(actors, store, superseded)


def read_manifest(actors: Actors, store: Store) -> tuple[Settings, list[Piece], int]:
    """Return a save's settings, pieces and stamp."""
    try:
        manifest = _manifest(actors, store)
    except FileNotFoundError as error:
        raise _refusal(store, f"the workers find no {_MANIFEST} there") from error
    except (OSError, ValueError) as error:
        raise _refusal(store, error) from error
    pieces = manifest["pieces"]
    return Settings(**manifest["settings"]), pieces, manifest.get("stamp", stamp_from(pieces))


def restore(actors: Actors, settings: Settings, store: Store, pieces: list[Piece]) -> None:
    bounds = settings.bounds(len(actors.keys))
    jobs = []
    for piece in pieces:
        for shard in range(len(actors.keys)):
            start, stop = max(piece["start"], bounds[shard]), min(piece["stop"], bounds[shard + 1])
            if start < stop:
                jobs.append((shard, _request("load", store, start=start, stop=stop, piece=piece)))
    try:
        actors.run_jobs(jobs)
    except OSError as error:
        raise _refusal(store, error) from error


def _request(method: str, store: Store, **arguments: object) -> Request:
    """The store is pickled apart: its options may hold functions, or what a worker cannot load."""
    return {"method": method, "store": cloudpickle.dumps(store), **arguments}


def _manifest(actors: Actors, store: Store) -> dict[str, Any]:
    content = actors.call({0: _request("read_file", store, file=_MANIFEST)})[0]
    try:
        manifest = json.loads(content)
        kind, version, checksum = manifest["format"], manifest["version"], manifest.pop("sha256")
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{_MANIFEST} is damaged, or is not a table's") from error
    if (kind, version) != (_FORMAT, _VERSION):
        raise ValueError(
            f"{_MANIFEST} is in format {kind!r}, version {version!r}, and this release reads "
            f"version {_VERSION}; a later version needs a later dask-torch-data"
        )
    if checksum != _checksum(manifest):
        raise ValueError(f"{_MANIFEST} does not match its checksum")
    return manifest


def _checksum(body: object) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()


def _refusal(store: Store, cause: object) -> DataUnavailableError:
    return DataUnavailableError(
        f"Cannot load a table from {store[0]}: {cause}. Check that the path is one given to a "
        "save that finished and that all workers can read it, or load another save."
    )


def _discard(actors: Actors, store: Store, folder: str, timeout: float | None = None) -> None:
    """Remove a folder that no manifest lists. Failing to do so costs only space."""
    request = _request("remove", store, folder=folder)
    actors.attempt({actors.last_to_answer: request}, repeatable=False, timeout=timeout)
