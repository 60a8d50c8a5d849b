"""What fsspec's file systems for tar and zip know about their archive."""

from __future__ import annotations

from typing import Any

from fsspec.core import OpenFile


def members(archive: Any) -> dict[str, dict[str, Any]]:
    """Return the details of every member. ``ls`` goes through all of them for each folder."""
    archive.ls("")
    return archive.dir_cache


def file_of(filesystem: Any) -> OpenFile | None:
    """Return where the archive is, if this is one that was opened by its path."""
    file = getattr(filesystem, "of", None)
    return file if isinstance(file, OpenFile) else None
