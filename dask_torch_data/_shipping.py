"""Sends our code to schedulers and workers that do not have this package."""

from __future__ import annotations

import functools
import hashlib
import inspect
import os
import pickle
import sys
import threading
from collections.abc import Callable
from typing import Any

import cloudpickle

_registering = threading.Lock()
os.register_at_fork(
    before=_registering.acquire,
    after_in_parent=_registering.release,
    after_in_child=_registering.release,
)


class ByValue:
    """A function that pickles as its code, for ``client.run``, ``client.submit`` and graphs.

    Everything that the function uses from this package travels with it, so it should use little.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.__name__ = function.__name__
        self.__signature__ = inspect.signature(function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (dumps(self._function),)

    def __dask_tokenize__(self) -> tuple[str, str]:
        return self._function.__qualname__, _digest(self._function.__module__)


@functools.cache
def dumps(function: Callable[..., Any]) -> bytes:
    """Pickle a function of this package so that loading it imports nothing of ours."""
    package = sys.modules[__package__]
    with _registering:
        cloudpickle.register_pickle_by_value(package)
        try:
            return cloudpickle.dumps(function)
        finally:
            cloudpickle.unregister_pickle_by_value(package)


@functools.cache
def _digest(module: str) -> str:
    return hashlib.sha256(inspect.getsource(sys.modules[module]).encode()).hexdigest()
