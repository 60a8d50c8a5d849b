"""Reads part of an HDF5 dataset. This runs where the chunk is needed."""

from __future__ import annotations

from typing import Any


def reopen_and_read(path: str, options: dict[str, Any], name: str, box: tuple[slice, ...]) -> Any:
    import h5py

    with h5py.File(path, "r", **options) as file:
        return read(file[name], box)


def read(dataset: Any, box: tuple[slice, ...]) -> Any:
    """Strings of varying length come as text, where h5py would give bytes."""
    import h5py

    is_text = dataset.dtype.kind == "O" and h5py.check_string_dtype(dataset.dtype)
    return (dataset.asstr("utf-8") if is_text else dataset)[box]
