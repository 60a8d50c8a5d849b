"""The source of this package."""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Iterator
from importlib import resources
from typing import Any

PACKAGE = "dask_torch_data"


@functools.cache
def sources() -> dict[str, str]:
    """Return each module's text, read once so that an upgrade cannot mix two releases."""
    return dict(_read(resources.files(PACKAGE), PACKAGE))


def digest(texts: dict[str, str]) -> str:
    return hashlib.sha256(json.dumps(texts, sort_keys=True).encode()).hexdigest()[:12]


def _read(folder: Any, package: str) -> Iterator[tuple[str, str]]:
    for entry in folder.iterdir():
        stem = entry.name.removesuffix(".py")
        if entry.name.endswith(".py") and stem.isidentifier():
            name = package if stem == "__init__" else f"{package}.{stem}"
            yield name, entry.read_text(encoding="utf-8")
        elif entry.name.isidentifier() and entry.is_dir():
            yield from _read(entry, f"{package}.{entry.name}")


if __name__.startswith(f"{PACKAGE}."):  # and not a copy that was sent, which has no files
    sources()  # now, while they are those that were imported
