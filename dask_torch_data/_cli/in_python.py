"""Writes the line of Python that publishes what the command cannot read itself."""

from __future__ import annotations

import os
from pathlib import Path, PurePath
from typing import NamedTuple

from dask_torch_data._cli.files import PARQUET_SUFFIXES

# For each suffix, the modules to import and the call that reads it. Arrow's types keep integers
# exact beside a missing value.
_ARROW = "dtype_backend='pyarrow'"
_READERS = {
    ".csv": ("pandas", f"pandas.read_csv({{}}, {_ARROW})"),
    ".tsv": ("pandas", f"pandas.read_table({{}}, {_ARROW})"),
    ".orc": ("pandas", f"pandas.read_orc({{}}, {_ARROW})"),
    ".npz": ("numpy", "numpy.load({})['VARIABLE']"),
    ".nc": ("xarray", "xarray.open_dataset({})['VARIABLE']"),
    ".pt": ("torch", "torch.load({})"),
    ".zarr": ("dask.array", "dask.array.from_zarr({})"),
    **dict.fromkeys(
        [".jsonl", ".ndjson"],
        ("pandas", f"pandas.read_json({{}}, lines=True, engine='pyarrow', {_ARROW})"),
    ),
    **dict.fromkeys([".feather", ".arrow"], ("pandas", f"pandas.read_feather({{}}, {_ARROW})")),
    **dict.fromkeys(
        PARQUET_SUFFIXES, ("dask.dataframe", f"dask.dataframe.read_parquet({{}}, {_ARROW})")
    ),
}
_HINTS = {
    ".csv": ", adding sep=, decimal= or skiprows= if the file needs them",
    **dict.fromkeys([".npz", ".nc"], ", with the array's name for VARIABLE"),
}
_COMPRESSED = (".gz", ".bz2", ".xz", ".zip")


class Request(NamedTuple):
    """What the command was asked to do."""

    name: str
    scheduler: str
    overwrite: bool
    persist: bool

    def line(self, modules: list[str], data: str) -> str:
        imports = ", ".join([*modules, "dask_torch_data"])
        options = ", overwrite=True" * self.overwrite + ", persist=False" * (not self.persist)
        arguments = f"{self.name!r}, {data}, client={self.scheduler!r}{options}"
        return f"import {imports}; dask_torch_data.publish({arguments})"


def for_other_format(request: Request, path: str) -> str:
    """Return a sentence that ends with the line which publishes this file or URL."""
    name = PurePath(path.lower())
    suffix = (name.with_suffix("") if name.suffix in _COMPRESSED else name).suffix
    if "://" not in path:
        path = os.path.join(os.getcwd(), path)
        if os.path.isdir(path) or suffix in (".zarr", *PARQUET_SUFFIXES):
            suffix = ""  # it is not what its name says
    if suffix not in _READERS:
        line = request.line([], "data")
        return f"Load it in Python as an array or table called data, then run: {line}"
    module, call = _READERS[suffix]
    hint = _HINTS.get(suffix, "")
    return f"Publish it from Python{hint}: {request.line([module], call.format(repr(path)))}"


def for_encoded_zarr(request: Request, path: Path) -> str:
    """Return a sentence that ends with the line which publishes a variable as xarray reads it."""
    store = f"zarr.storage.LocalStore({str(path.parent)!r}, read_only=True)"
    data = f"xarray.open_zarr({store}, consolidated=False)[{path.name!r}]"
    line = request._replace(overwrite=True).line(["xarray", "zarr"], data)
    return f"To publish the decoded values, run this in Python: {line}"
