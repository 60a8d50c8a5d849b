"""What `publish` runs on Dask workers. It is sent there as source."""

from __future__ import annotations

import os
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import numpy as np

_FILES_COMPARED = 256


def read_npy(path: str, region: tuple[slice, ...]) -> np.ndarray:
    return np.array(np.load(path, mmap_mode="r")[region], order="C")


def read_zarr(path: str, region: tuple[slice, ...]) -> np.ndarray:
    import zarr

    return np.ascontiguousarray(zarr.open_array(Path(path), mode="r")[region])


def stamp(path: str, library: str) -> str | None:
    """Return what tells these files from others at the same path, if they can be read here."""
    files = list(islice(files_in(path), _FILES_COMPARED))
    if not find_spec(library) or not all(os.access(file, os.R_OK) for file in files):
        return None
    return ascii([(file, os.path.getsize(file), int(os.path.getmtime(file))) for file in files])


def files_in(path: str) -> Iterator[str]:
    """Yield the file at ``path`` or the files under it, in the same order on every host."""
    if os.path.isfile(path):
        yield path
    for folder, folders, names in os.walk(path):
        folders.sort()
        yield from (os.path.join(folder, name) for name in sorted(names))
