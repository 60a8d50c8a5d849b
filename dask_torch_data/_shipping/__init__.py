"""Sends functions of this package to schedulers and workers that do not have it installed.

A function travels as source text, since bytecode can crash another version of Python. With it go
its module and every module that this reaches through ``from dask_torch_data... import``. They are
loaded as a private package, named by a hash of their text, so that releases can share a cluster.

What is sent must run on every version of Python that Dask supports. Its classes exist only in the
private package, so its results and errors must be of built-in and NumPy types.
"""

from __future__ import annotations

import functools
import json
import pickle
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from dask_torch_data._shipping import importer, release

_FROM_PACKAGE = re.compile(rf"^( *from ){release.PACKAGE}\b", re.MULTILINE)
_IMPORT = re.compile(rf"^ *from ({release.PACKAGE}[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


class ByValue(importer.SourceFunction):
    """A module-level function that pickles as source, for ``client.run``, ``submit`` and graphs."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function, _bundle(function.__module__))


@functools.cache
def dumps(function: Callable[..., Any]) -> bytes:
    """Pickle a function of this package so that it loads without the package."""
    return pickle.dumps(ByValue(function))


@functools.cache
def _bundle(module: str) -> dict[str, Any]:
    """Return what `importer.SourceFunction` needs to load ``module`` in another process."""
    available = release.sources()
    sources: dict[str, str] = {}
    pending = {module}
    while pending:
        name = pending.pop()
        sources[name] = available[name]
        pending |= set(_imports(sources[name])) - sources.keys()
    loader = available[importer.__name__]
    package = f"_{release.PACKAGE}_{release.digest({**sources, importer.__name__: loader})}"
    renamed = {
        name.replace(release.PACKAGE, package, 1): _FROM_PACKAGE.sub(rf"\1{package}", text)
        for name, text in sources.items()
    }
    return {
        "package": package,
        "module": module.replace(release.PACKAGE, package, 1),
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
            yield submodule if submodule in release.sources() else module
