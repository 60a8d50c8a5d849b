"""Reads part of an HDF5 dataset, and notices where a virtual one lacks a part."""

from __future__ import annotations

import contextlib
import importlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import h5py
    from xarray.backends import BackendArray
    from xarray.core.indexing import ExplicitIndexer

Options = dict[str, object]  # of h5py.File
Place = tuple[str, Options, str]  # the arguments of `opened`


def reopen_and_read(path: str, options: Options, name: str, box: tuple[slice, ...]) -> np.ndarray:
    with opened(path, options, name) as dataset:
        return read(dataset, box)


@contextlib.contextmanager
def opened(path: str, options: Options, name: str) -> Iterator[h5py.Dataset]:
    import h5py

    with h5py.File(path, "r", **options) as file:
        yield file[name]


def read(dataset: h5py.Dataset, box: tuple[slice, ...]) -> np.ndarray:
    """Strings of varying length come as text, where h5py would give bytes."""
    import h5py

    is_text = dataset.dtype.kind == "O" and h5py.check_string_dtype(dataset.dtype)
    readable = dataset.asstr("utf-8", "surrogateescape") if is_text else dataset
    values = _with_filters(readable, box, dataset.name)
    parts_of(dataset, box)
    _mend_byte_order(values, dataset.dtype)
    return values


def _mend_byte_order(values: np.ndarray, declared: np.dtype) -> None:
    """h5py gives a list of varying length with the stored bytes, but calls them native."""
    import h5py

    for name in declared.base.names or ():
        _mend_byte_order(values[name], declared.base[name])
    element = h5py.check_vlen_dtype(declared.base)
    if isinstance(element, np.dtype) and not element.isnative and values.dtype == object:
        for row in values.flat:
            if row.dtype.isnative:
                row.byteswap(inplace=True)


def checked_dataset(dataset: h5py.Dataset) -> h5py.Dataset:
    """Return an ``h5py.Dataset`` that raises where this one would fill in for a missing part."""
    import h5py

    class Checked(h5py.Dataset):
        def __getitem__(self, key: object, *args: object, **kwargs: object) -> np.ndarray:
            values = super().__getitem__(key, *args, **kwargs)
            parts_of(dataset, key if isinstance(key, tuple) else (key,))
            return values

    return Checked(dataset.id)


class CheckedVariable:
    """Like `checked_dataset`, for xarray's reader ``variable``. `checked_variable` makes one."""

    def __init__(
        self, variable: BackendArray, place: Place, sent: Callable[..., CheckedVariable]
    ) -> None:
        self.variable, self.place, self.sent = variable, place, sent
        self.shape, self.dtype = variable.shape, variable.dtype

    def __getitem__(self, key: ExplicitIndexer) -> np.ndarray:
        values = _with_filters(self.variable, key, self.place[-1])
        with opened(*self.place) as dataset:
            parts_of(dataset, key.tuple)
        return values

    def __reduce__(self) -> tuple[object, ...]:
        return self.sent, (self.variable, self.place, self.sent)


def checked_variable(
    variable: BackendArray, place: Place, sent: Callable[..., CheckedVariable]
) -> CheckedVariable:
    """``sent`` is this function as `ByValue`, since workers need not have this package."""
    from xarray.backends import BackendArray

    class Checked(CheckedVariable, BackendArray):
        pass

    return Checked(variable, place, sent)


def parts_of(dataset: h5py.Dataset, box: Sequence[object] = ()) -> list[str]:
    """Return the files that a virtual dataset takes these values from, or raise if it lacks one.

    HDF5 gives the fill value for a part that it cannot open, whatever the reason.
    """
    import h5py

    if not dataset.is_virtual:
        return []
    file, paths = dataset.file, []
    for space, given, name, _ in dataset.virtual_sources():
        if "%b" in given + name or not _reaches(box, dataset.shape, space):
            continue  # with a pattern for a name, the dataset ends where its files do
        path = file.filename if given == "." else _path_of_part(dataset, given.replace("%%", "%"))
        try:
            with contextlib.ExitStack() as stack:
                if given != ".":
                    source = stack.enter_context(h5py.File(path, "r", **options_of(file)))
                part = (file if given == "." else source)[name.replace("%%", "%")]
                paths += [path, *parts_of(part)]
        except (OSError, KeyError) as error:
            raise FileNotFoundError(
                f"A virtual HDF5 dataset needs all of its parts, but {dataset.name!r} in "
                f"{file.filename!r} cannot open {name!r} in {given!r}: {error}. Put that file "
                "back, or give every Dask worker access to it."
            ) from error
    return paths


def options_of(file: h5py.File) -> Options:
    """HDF5 refuses to open a file that this process has open with other options."""
    import h5py

    options: Options = {"swmr": file.swmr_mode}
    uses_locks, may_lack_them = locking = file.id.get_access_plist().get_file_locking()
    if locking != h5py.h5p.create(h5py.h5p.FILE_ACCESS).get_file_locking():
        options["locking"] = "best-effort" if uses_locks and may_lack_them else bool(uses_locks)
    return options


def _reaches(box: Sequence[object], shape: tuple[int, ...], space: h5py.h5s.SpaceID) -> bool:
    """Whether a box may overlap a part's place. Only slices are known not to."""
    try:
        bounds = space.get_select_bounds()
    except (RuntimeError, ValueError):  # the place has no end
        return True
    for part, size, low, high in zip(box, shape, *(bounds or ((), ())), strict=False):
        if isinstance(part, int | np.integer):
            part = slice(part % size, part % size + 1)
        if not isinstance(part, slice):
            break
        start, stop, step = part.indices(size)
        if step > 0 and (stop <= low or high < start):
            return False
    return bounds is not None


def _path_of_part(dataset: h5py.Dataset, given: str) -> str:
    """Look where HDF5 does, in its order."""
    folder = os.path.dirname(os.path.abspath(dataset.file.filename))
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", folder).split(os.pathsep)
    prefixes.append(os.fsdecode(dataset.id.get_access_plist().get_virtual_prefix()))
    real_folder = os.path.dirname(os.path.realpath(dataset.file.filename))
    first, name = ([given], os.path.basename(given)) if os.path.isabs(given) else ([], given)
    folders = [*filter(None, prefixes), folder, "", real_folder]
    return next(filter(os.path.exists, first + [os.path.join(one, name) for one in folders]), given)


def _with_filters(readable: h5py.Dataset | BackendArray, key: object, name: str) -> np.ndarray:
    """Read, if need be with the filters that importing hdf5plugin adds to this process."""
    try:
        return readable[key]
    except OSError as error:
        try:
            importlib.import_module("hdf5plugin")
        except ImportError:
            raise OSError(
                f"HDF5 cannot read {name!r}: {error}. If it is compressed with a filter such as "
                "Blosc or Zstandard, install hdf5plugin, also on the Dask workers."
            ) from error
    return readable[key]
