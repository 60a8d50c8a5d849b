"""Packs a function or a script, with the user's own modules, for hosts that have none of it."""

from __future__ import annotations

import dis
import importlib.resources
import io
import linecache
import numbers
import os
import pickle
import re
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.machinery import EXTENSION_SUFFIXES, PathFinder
from pathlib import Path

import cloudpickle

# Far quicker than parsing, and a false match costs at most one file too many.
_IMPORT = re.compile(r"(?:^|[:;])[ \t]*(?:from[ \t]+(\w+)|import[ \t]+([\w., \t]+))", re.MULTILINE)


def pack(target: object, args: Sequence[object], kwargs: Mapping[str, object] | None) -> bytes:
    """Return the job as a pickle of built-in types, so a Dask worker loads none of its code."""
    if isinstance(args, str | bytes) or not isinstance(args, Sequence):
        raise TypeError(f"args must be a tuple or a list, but it is {args!r}. Pass args=(value,).")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a mapping, but it is {kwargs!r}. Pass a dict.")
    if isinstance(target, str | os.PathLike):
        job = _script(Path(target), args, kwargs)
    elif callable(target):
        job = _function(target, tuple(args), dict(kwargs or {}))
    else:
        raise TypeError(
            f"target must be a function or a script's path, but it is {target!r}. "
            "Pass the function itself, and its arguments as args=."
        )
    return pickle.dumps({**job, "cwd": os.getcwd()})


def programs(main: str) -> dict[str, bytes]:
    """Return the text of the program ``main``, and of its supervisor."""
    folder = importlib.resources.files("dask_torch_data._shipped.launch")
    return {name: (folder / f"{name}.py").read_bytes() for name in ("supervisor", main)}


def _script(
    path: Path, args: Sequence[object], kwargs: Mapping[str, object] | None
) -> dict[str, object]:
    if kwargs:
        raise ValueError(
            f"A script takes only command-line arguments, but kwargs is {kwargs!r}. "
            "Pass them as args=['--name', 'value']."
        )
    for arg in args:
        if not isinstance(arg, str | os.PathLike | numbers.Real):
            raise TypeError(
                f"A script's arguments must be strings, paths or numbers, but one is {arg!r}. "
                "To pass objects, launch a function."
            )
    try:
        script = path.expanduser().resolve()
        source = script.read_bytes()
    except OSError as error:
        raise ValueError(
            f"The script must be a readable file on this machine, but {str(path)!r} is not "
            f"({error.strerror}). Correct the path, and pass the script's arguments as args=."
        ) from None
    code = collect(imported_by(source), first=script.parent)
    code[str(script.parent)][script.name] = source
    argv = [os.fsdecode(arg) if isinstance(arg, os.PathLike) else str(arg) for arg in args]
    return {"script": script.name, "argv": argv, "code": code}


def _function(
    function: object, args: tuple[object, ...], kwargs: dict[str, object]
) -> dict[str, object]:
    call = io.BytesIO()
    pickler = _RecordingPickler(call)
    try:
        pickler.dump((function, args, kwargs))
        pickler.dump(dict(pickler.definitions))
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError, ValueError) as error:
        raise TypeError(
            "The function, its arguments and the globals it uses must be picklable, but they are "
            f"not ({error}). Make such things as clients, locks and open files inside the function."
        ) from error
    code = collect(name.partition(".")[0] for name in pickler.modules)
    return {"script": None, "call": call.getvalue(), "cells": pickler.cells, "code": code}


class _RecordingPickler(cloudpickle.Pickler):
    """Records the modules that a pickle needs, and what it takes from a notebook or main script."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.modules: set[str] = set()
        self.definitions: dict[str, object] = {}
        self.cells: dict[str, list[str]] = {}

    def reducer_override(self, obj: object) -> object:
        if isinstance(obj, types.ModuleType):
            self.modules.add(obj.__name__)
        elif isinstance(obj, types.CodeType):
            self.cells[obj.co_filename] = linecache.getlines(obj.co_filename)
            steps = dis.get_instructions(obj)
            self.modules.update(step.argval for step in steps if step.opname == "IMPORT_NAME")
            # cloudpickle drops the file's name, which tracebacks need to show the source.
            make, fields = self.dispatch_table[types.CodeType](obj)
            return make, tuple(obj.co_filename if f == "<dynamic-code>" else f for f in fields)
        elif isinstance(obj, type | types.FunctionType):
            self.modules.add(str(obj.__module__))
            own = vars(sys.modules["__main__"]).get(obj.__qualname__) is obj
            if own and obj.__module__ == "__main__":
                self.definitions[obj.__qualname__] = obj
        return super().reducer_override(obj)


def imported_by(source: bytes) -> set[str]:
    """Return the top-level names in the absolute imports of ``source``."""
    return {
        module.split()[0].partition(".")[0]
        for parent, listed in _IMPORT.findall(source.decode("utf-8-sig", "replace"))
        for module in (parent or listed).split(",")
        if module.strip()
    }


def collect(names: Iterable[str], first: Path | None = None) -> dict[str, dict[str, bytes]]:
    """Read the local modules among ``names``, and those that they import in turn.

    Returns the files under each local directory of the import path, which begins with ``first``.
    """
    path = [os.path.abspath(entry) for entry in ([first] if first else []) + list(sys.path)]
    found: dict[str, dict[str, bytes]] = {
        entry: {} for entry in path if _is_local(Path(entry)) or Path(entry) == first
    }
    seen: set[str] = set()
    pending = set(names)
    while pending:
        seen.add(name := pending.pop())
        for location in _locations(name, path):
            if (files := found.get(str(location.parent))) is None:
                continue
            for file in _sources(location):
                source = files[str(file.relative_to(location.parent))] = file.read_bytes()
                pending |= imported_by(source) - seen
    return found


def _is_local(directory: Path) -> bool:
    return (
        directory.is_dir()
        and not {"site-packages", "dist-packages"} & set(directory.parts)
        and not directory.is_relative_to(sysconfig.get_path("stdlib"))
        and directory != Path(sysconfig.get_path("scripts"))
    )


def _locations(name: str, path: list[str]) -> list[Path]:
    """Return the file or the directories that ``import name`` would use."""
    if not name.isidentifier() or name == "__main__":
        return []
    if (spec := PathFinder.find_spec(name, path)) is None:
        return []
    if spec.origin is None:  # a namespace package
        return [Path(entry, name) for entry in path if Path(entry, name).is_dir()]
    return [Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)]


def _sources(location: Path) -> list[Path]:
    files = list(_walk(location)) if location.is_dir() else [location]
    if any(file.name.endswith(tuple(EXTENSION_SUFFIXES)) for file in files):
        return []  # half of a compiled package would hide the worker's installation of it
    return [file for file in files if file.suffix == ".py" and file.is_file()]


def _walk(package: Path) -> Iterator[Path]:
    for directory, children, files in os.walk(package):
        children[:] = filter(str.isidentifier, children)
        yield from (Path(directory, file) for file in files)
