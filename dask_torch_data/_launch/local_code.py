"""Finds the user's own modules, which a worker's host may not have."""

from __future__ import annotations

import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from importlib.machinery import EXTENSION_SUFFIXES, PathFinder
from pathlib import Path

# Far quicker than parsing, and a false match costs at most one file too many.
_IMPORT = re.compile(r"(?:^|[:;])[ \t]*(?:from[ \t]+(\w+)|import[ \t]+([\w., \t]+))", re.MULTILINE)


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
