"""Imports modules that came as text. This file travels with them, and becomes their package."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.util
import json
import zlib
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any, TypedDict

_BOOTSTRAP = """
import sys, types, zlib
if bundle["package"] not in sys.modules:
    new = types.ModuleType(bundle["package"])
    new.__path__ = []
    exec(zlib.decompress(bundle["importer"]), vars(new))
    sys.meta_path.insert(0, new.SourceImporter(bundle["sources"]))
    sys.modules.setdefault(bundle["package"], new)
function = sys.modules[bundle["package"]].load(bundle, name)
"""

# With these, `inspect` shows Dask the function's arguments and whether it is a coroutine function.
_FUNCTION_ATTRIBUTES = ("__name__", "__code__", "__defaults__", "__kwdefaults__", "__annotations__")


class Bundle(TypedDict):
    package: str  # the private name of the package
    module: str  # in that package
    importer: bytes  # the text of this file, compressed
    sources: bytes  # each module's text by its name, as compressed JSON


class SourceFunction:
    """A function that pickles as source, also when a scheduler passes it on to a worker."""

    def __init__(self, function: Callable[..., Any], bundle: Bundle) -> None:
        self._function, self._bundle = function, bundle
        vars(self).update({name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES})

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        scope = {"bootstrap": _BOOTSTRAP, "bundle": self._bundle, "name": self._function.__name__}
        return eval, ("exec(bootstrap, globals()) or function", scope)

    def __dask_tokenize__(self) -> tuple[str, str]:
        return self._bundle["module"], self._function.__name__


class SourceImporter(importlib.abc.MetaPathFinder, importlib.abc.ExecutionLoader):
    """Finds the modules that were sent. A package whose own text was not needed is empty."""

    def __init__(self, sources: bytes) -> None:
        self._sources: dict[str, str] = json.loads(zlib.decompress(sources))

    def find_spec(
        self, fullname: str, path: object = None, target: object = None
    ) -> ModuleSpec | None:
        if fullname in self._sources or self.is_package(fullname):
            return importlib.util.spec_from_loader(fullname, self)
        return None

    def is_package(self, fullname: str) -> bool:
        return any(name.startswith(f"{fullname}.") for name in self._sources)

    def get_filename(self, fullname: str) -> str:
        return f"{fullname}.py"

    def get_source(self, fullname: str) -> str:
        return self._sources.get(fullname, "")


def load(bundle: Bundle, name: str) -> SourceFunction:
    return SourceFunction(getattr(importlib.import_module(bundle["module"]), name), bundle)
