"""Gives a recipe keys that change with the files that it reads.

A cluster computes each key once. So ranks that see the same files share their chunks, and a dataset
that opens after a file has changed is not given the chunks of an older one.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import math
import operator
import os
import re
import stat
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from dask.core import reverse_dict
from dask.tokenize import tokenize
from dask.typing import DaskCollection
from dask.utils import funcname
from fsspec.core import OpenFile
from toolz import groupby, unique

from dask_torch_data._compat import readers
from dask_torch_data._compat.graph import (
    Graph,
    has_lasting_token,
    objects_in,
    with_lasting_tokens,
    with_objects_replaced,
)
from dask_torch_data._graph import stores
from dask_torch_data._graph.recipe import Recipe, is_array
from dask_torch_data._shipped.chunks import hdf5
from dask_torch_data._shipped.compat.tasks import PUBLICATION, name_of

if TYPE_CHECKING:
    import zarr

logger = logging.getLogger(__name__)

_STAMP = "files"
_MOST_LISTED = 50_000  # files of one Zarr array, of which a dataset may use only a few
_VERSIONS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified", "created")
_UNKNOWN = "unknown"  # among the stamps of a store whose changes cannot all be seen

_openings: Counter[str] = Counter()


def stamped(recipe: Recipe) -> Recipe:
    """Return the recipe with new keys for the steps that read files, and for all after them."""
    steps = groupby(name_of, recipe.graph)
    stamps: dict[str, int] = {}
    for name, keys in steps.items():
        if found := _stamps_in({key: recipe.graph[key] for key in keys}):
            if _UNKNOWN in found:
                # Each rank's first opening shares with the others' first, and so on.
                _openings[name] += 1
                found.add(str(_openings[name]))
            stamps[name] = int(tokenize(sorted(found)), 16)
    if not stamps:
        return recipe
    needs = {
        name: {name_of(one) for key in keys for one in recipe.dependencies(key)}
        for name, keys in steps.items()
    }
    users = reverse_dict(needs)
    marks: Counter[str] = Counter()
    for first, stamp in stamps.items():
        reached, pending = set(), {first}
        while pending:
            reached.add(name := pending.pop())
            marks[name] += stamp
            pending |= users[name] - reached
    new = {name: f"{_STAMP}{mark % 16**16:016x}" for name, mark in marks.items()}
    return reopened(recipe).renewed(new)


def reopened(recipe: Recipe) -> Recipe:
    """Return an equal recipe that reads what its paths hold now.

    xarray keeps files open, so a process may still have the one that had a path before.
    """

    def reopen(value: object) -> object:
        if isinstance(value, hdf5.CheckedVariable):
            return hdf5.checked_variable(reopen(value.variable), value.place, value.sent)
        if (variable := readers.file_variable(value)) and (version := _of_file(variable.path)):
            return readers.with_file_reopened(value, version[0])
        return value

    return dataclasses.replace(recipe, graph=with_objects_replaced(recipe.graph, reopen))


def state_of_files(recipe: Recipe) -> str | None:
    """Return a value that changes with the files that a recipe reads, if that can be seen."""
    found = _stamps_in(recipe.graph)
    return tokenize(sorted(found)) if found and _UNKNOWN not in found else None


def named_alike_everywhere(collections: list[DaskCollection]) -> list[DaskCollection]:
    """Return equal collections, whose keys do not depend on which process called read_parquet.

    A frame that has become an array keeps its keys. Then all do, so that common steps stay common.
    """
    renamed = [one if is_array(one) else with_lasting_tokens(one) for one in collections]
    if all(map(operator.is_, renamed, collections)):
        return collections
    systems = filter(None, map(readers.parquet_file_system, objects_in(Recipe.of(renamed).graph)))
    return renamed if all(map(has_lasting_token, systems)) else collections


def folders_read(recipe: Recipe) -> set[str]:
    """Return the folders of the Zarr arrays and of the local files that a recipe reads."""
    folders: set[str] = set()
    for value in objects_in(recipe.graph):
        if stores.is_zarr(value):
            store = readers.innermost_store(value.store)
            root = stores.folder_of(store)
            place = os.path.realpath(root) if root else getattr(store, "path", "")
            folders.add(f"{place}/{value.path}")
        elif (path := _as_path(value)) and os.sep in str(path) and _of_file(path):
            folders.add(os.path.dirname(os.path.realpath(path)))
    return folders


def without_stamps(text: str) -> str:
    return re.sub(f"{PUBLICATION}{_STAMP}[0-9a-f]{{16}}", "", text)


def _stamps_in(tasks: Graph) -> set[str]:
    def identity(value: object) -> int:
        """Every task may have its own copy of a Zarr array."""
        return id(value.metadata if stores.is_zarr(value) else value)

    return {stamp for value in unique(objects_in(tasks), identity) for stamp in _stamps_of(value)}


def _stamps_of(value: object) -> Iterator[str]:
    if path := _as_path(value):
        yield from _of_file(path)
    elif isinstance(value, hdf5.CheckedVariable):
        yield from _stamps_of(value.variable)
    elif stores.is_zarr(value):
        yield from _of_zarr(value)
    elif variable := readers.file_variable(value):
        yield from _of_file(variable.path) or [_UNKNOWN]
        if place := stores.hdf5_place(variable):
            yield from _of_parts(*place)
    elif type(value) is functools.partial and funcname(value) == hdf5.reopen_and_read.__name__:
        yield from _of_file(value.args[0]) or [_UNKNOWN]
        yield from _of_parts(*value.args)


def _as_path(value: object) -> str | os.PathLike[str] | None:
    path = value.path if isinstance(value, OpenFile) else value
    return path if isinstance(path, str | os.PathLike) else None


def _of_file(path: str | os.PathLike[str]) -> list[str]:
    """Any text that names a file counts. If it is not meant as one, that only renames a step."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        if stat.S_ISREG((found := os.stat(path)).st_mode):
            return [f"{os.path.abspath(path)} {found.st_size} {found.st_mtime} {found.st_ctime}"]
    return []


def _of_parts(path: str, options: hdf5.Options, name: str) -> list[str]:
    with contextlib.suppress(OSError, KeyError), hdf5.opened(path, options, name) as dataset:
        try:
            return [stamp for part in hdf5.parts_of(dataset) for stamp in _of_file(part)]
        except FileNotFoundError:
            return [_UNKNOWN]
    return []


def _of_zarr(array: zarr.Array) -> list[str]:
    from zarr.storage import FsspecStore, MemoryStore, ZipStore

    from dask_torch_data._shipped.chunks.zarr import local_root, metadata_key

    store, key = readers.innermost_store(array.store), metadata_key(array)
    if isinstance(store, MemoryStore):
        return []
    if isinstance(store, ZipStore):
        return _of_file(store.path) or [_UNKNOWN]
    found, is_small = [], _files_in(array) <= _MOST_LISTED
    if root := local_root(store):
        if (found := _of_file(os.path.join(root, key))) and is_small:
            folders = os.walk(os.path.join(root, array.path), followlinks=True)
            paths = (os.path.join(folder, name) for folder, _, names in folders for name in names)
            return [stamp for path in paths for stamp in _of_file(path)]
    elif isinstance(store, FsspecStore):
        with contextlib.suppress(Exception):  # only the workers need to reach a published store
            folder = f"{store.path}/{array.path}".rstrip("/")
            store.fs.invalidate_cache()
            found = [_of_object(readers.call_file_system(store, "info", f"{store.path}/{key}"))]
            if is_small and found != [_UNKNOWN] and "http" not in store.fs.protocol:
                listed = readers.call_file_system(store, "find", folder, detail=True)
                return list(map(_of_object, listed.values())) or [_UNKNOWN]
    logger.info("The files of a Zarr array are not listed, so each opening reads it anew.")
    return [*found, _UNKNOWN]


def _files_in(array: zarr.Array) -> int:
    if hasattr(array, "write_chunk_sizes"):  # since zarr 3.2, whose chunks may differ in size
        return math.prod(map(len, array.write_chunk_sizes))
    pairs = zip(array.shape, array.shards or array.chunks, strict=True)
    return math.prod(-(-length // max(size, 1)) for length, size in pairs)


def _of_object(details: dict[str, object]) -> str:
    versions = [details[key] for key in _VERSIONS if details.get(key)]
    return f"{details['name']} {details['size']} {versions[0]}" if versions else _UNKNOWN
