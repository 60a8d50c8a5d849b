"""Sends functions of this package to schedulers and workers that do not have it installed.

A function travels as source text, since bytecode can crash another version of Python. With it go
its module and every module that this reaches through ``from dask_torch_data... import``. They are
loaded as a private package, named by a hash of their text, so that releases can share a cluster.

What is sent must run on every version of Python that Dask supports. Its classes exist only in the
private package, so its results and errors must be of built-in and NumPy types.
"""

from __future__ import annotations

import functools
import hashlib
import json
import pickle
import re
import zlib
from collections.abc import Callable, Iterator
from importlib import resources
from typing import TYPE_CHECKING

from dask_torch_data._shipping import importer

if TYPE_CHECKING:
    from importlib.resources.abc import Traversable

PACKAGE = "dask_torch_data"


@functools.cache
def module_texts() -> dict[str, str]:
    """Return each module's text, read once so that an upgrade cannot mix two releases."""
    return dict(_read(resources.files(PACKAGE), PACKAGE))


def digest(texts: dict[str, str]) -> str:
    return hashlib.sha256(json.dumps(texts, sort_keys=True).encode()).hexdigest()[:12]


def _read(folder: Traversable, package: str) -> Iterator[tuple[str, str]]:
    for entry in folder.iterdir():
        stem = entry.name.removesuffix(".py")
        if entry.name.endswith(".py") and stem.isidentifier():
            name = package if stem == "__init__" else f"{package}.{stem}"
            yield name, entry.read_text(encoding="utf-8")
        elif entry.name.isidentifier() and entry.is_dir():
            yield from _read(entry, f"{package}.{entry.name}")


if __name__.startswith(f"{PACKAGE}."):  # and not a copy that was sent, which has no files
    module_texts()  # now, while they are those that were imported


_FROM_PACKAGE = re.compile(rf"^( *from ){PACKAGE}\b", re.MULTILINE)
_IMPORT = re.compile(rf"^ *from ({PACKAGE}[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


class ByValue(importer.SourceFunction):
    """A module-level function that pickles as source, for ``client.run``, ``submit`` and graphs."""

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__(function, _bundle(function.__module__))


@functools.cache
def dumps(function: Callable[..., object]) -> bytes:
    """Pickle a function of this package so that it loads without the package."""
    return pickle.dumps(ByValue(function))


@functools.cache
def _bundle(module: str) -> importer.Bundle:
    """Return what `importer.SourceFunction` needs to load ``module`` in another process."""
    available = module_texts()
    sources: dict[str, str] = {}
    pending = {module}
    while pending:
        name = pending.pop()
        sources[name] = available[name]
        pending |= set(_imports(sources[name])) - sources.keys()
    loader = available[importer.__name__]
    package = f"_{PACKAGE}_{digest({**sources, importer.__name__: loader})}"
    renamed = {
        name.replace(PACKAGE, package, 1): _FROM_PACKAGE.sub(rf"\1{package}", text)
        for name, text in sources.items()
    }
    return {
        "package": package,
        "module": module.replace(PACKAGE, package, 1),
        "importer": zlib.compress(loader.encode()),
        "sources": zlib.compress(json.dumps(renamed, sort_keys=True).encode()),
    }


def _imports(source: str) -> Iterator[str]:
    """Yield the modules of this package that ``source`` imports, or imports names from.

    This does not use `ast.parse`, which can fail on Python 3.11 if two threads call it at once.
    """
    for module, names in _IMPORT.findall(source):
        for name in re.findall(r"(?:^|[(,])\s*(\w+)", names):
            submodule = f"{module}.{name}"
            yield submodule if submodule in module_texts() else module
