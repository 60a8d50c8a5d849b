"""The labels of xarray objects: dimension names, coordinates and attributes."""

from __future__ import annotations

import pickle
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import dask
import dask.array as da
import numpy as np
import toolz
from dask.highlevelgraph import HighLevelGraph
from dask.typing import DaskCollection

from dask_torch_data._compat import graph as graph_compat
from dask_torch_data._shipped.chunks.meta import as_labels
from dask_torch_data._sources.inputs import is_a

if TYPE_CHECKING:
    import xarray as xr

_FEW_VARIABLES = 16

AxisLabels = dict[Hashable, dict[Hashable, np.ndarray]]  # by dimension, and then by coordinate
Labelled: TypeAlias = "xr.DataArray | xr.Dataset"


class _Published(NamedTuple):
    """The labels of a ``DataArray`` that was published. They are stored as a plain tuple."""

    dims: tuple[Hashable, ...]
    pickled: bytes  # its coordinates, name, attributes and encoding, which take xarray to load
    axis_labels: AxisLabels | None = None  # which earlier releases did not store


def is_xarray(value: object) -> bool:
    return is_a(value, "xarray", "DataArray", "Dataset")


def is_dataset(value: object) -> bool:
    return is_a(value, "xarray", "Dataset")


def variables(data: Any) -> dict[Hashable, Any]:
    """Return a ``Dataset``'s variables by name, and any other value under the key ``None``."""
    if not is_dataset(data):
        return {None: data}
    if (half := len(names := list(data)) // 2) < _FEW_VARIABLES:
        return dict(data.items())  # which looks at all variables for each of them
    return variables(data[names[:half]]) | variables(data[names[half:]])


def collections(data: Any) -> dict[Hashable, DaskCollection]:
    """Return the Dask collections that hold the values of `variables`, for those that have one."""
    lazy = {name: one for name, one in variables(data).items() if dask.is_dask_collection(one)}
    if not is_xarray(data):
        return lazy
    return {name: one.data for name, one in lazy.items() if one.variable.chunks is not None}


def label_of(variable: Hashable, label: str) -> str:
    """Return what to call one of `variables` in an error, given what to call all of them."""
    return label if variable is None else f"{variable!r} of {label}"


def dims_of(data: Any) -> tuple[Hashable, ...] | None:
    """Return the dimensions of a ``DataArray``, or of a Dask array that was published as one."""
    if is_a(data, "xarray", "DataArray"):
        return data.dims
    return labels.dims if (labels := _labels_of(data)) else None


def axis_labels(data: Labelled | da.Array, known: dict[int, np.ndarray]) -> AxisLabels:
    """Return the labels of an xarray object, or of a Dask array that was published as one.

    A dimension has its index or, if it has none, its other coordinates that are not lazy. ``known``
    keeps the labels of each coordinate by its ``id``, since the variables of a Dataset share them.
    """
    if not is_xarray(data):
        return (labels.axis_labels or {}) if (labels := _labels_of(data)) else {}
    found: AxisLabels = {}
    coords = data.coords.variables
    for name, coord in coords.items():
        if coord.ndim == 1 and coord.chunks is None:
            (dim,) = coord.dims
            if name == dim or dim not in coords:
                if id(coord) not in known:
                    known[id(coord)] = as_labels(coord.to_index())
                found.setdefault(dim, {})[name] = known[id(coord)]
    return found


def loaded_coords(data: Labelled) -> xr.Dataset:
    """Return a ``Dataset`` of the coordinates alone, in this process's memory."""
    coords = data.coords.to_dataset().compute()
    coords.attrs = {}
    for one in coords.variables.values():  # or they could not be saved in another format of Zarr
        one.encoding = toolz.dissoc(one.encoding, "compressor", "compressors", "filters")
    return coords


def values_of(coord: xr.Variable) -> np.ndarray:
    """Return a coordinate's values. Times with a zone, which NumPy lacks, are pandas' objects."""
    has_zone = getattr(coord.dtype, "tz", None) is not None
    return np.asarray(coord.to_index(), object) if has_zone else coord.values


def along(values: xr.DataArray, like: Labelled, dims: list[Hashable]) -> xr.Variable:
    """Return a ``DataArray`` with ``dims`` first, if it lies on the same grid as ``like``."""
    for dim in (dim for dim in dims if dim in values.dims):
        own, theirs = values.indexes.get(dim), like.indexes.get(dim)
        differs = own is not None and theirs is not None and not own.equals(theirs)
        if differs or values.sizes[dim] != like.sizes[dim]:
            raise ValueError(
                f"values must lie on the source's grid, but their {dim!r} differs. Call "
                "reindex_like(source) on them, or pass their .data to go by position."
            )
    if not set(dims) & set(values.dims):
        raise ValueError(
            f"values must have one of the dimensions {dims}, but they have {list(values.dims)}. "
            "Rename them."
        )
    lacking = [dim for dim in dims if dim not in values.dims]
    return values.variable.set_dims([*lacking, *values.dims]).transpose(*dims, ...)


def with_values(
    like: Labelled | DaskCollection, values: Mapping[Hashable, DaskCollection]
) -> Labelled | DaskCollection:
    """Return ``like`` with other values for some of its `variables`."""
    if not is_xarray(like):
        return values[None]
    if not is_dataset(like):
        return like.copy(deep=False, data=values[None]) if values else like
    return like.assign(_with_data(like, values))


def to_publish(like: Any, values: Mapping[Hashable, DaskCollection]) -> xr.Dataset | DaskCollection:
    """Return what to keep under a name: the ``values`` of `variables`, and the labels of ``like``.

    A ``DataArray`` is kept as a plain Dask array, which a reader with no xarray can open. Its
    labels are a value in the graph that no task needs, so they come and go with the name.
    """
    if is_dataset(like):
        whole = loaded_coords(like).assign(_with_data(like, values))
        whole.attrs, whole.encoding = like.attrs, like.encoding
        return whole
    array = values[None]
    if not is_xarray(like):
        return array
    coords = loaded_coords(like)
    labels = pickle.dumps((coords, like.name, like.attrs, like.encoding))
    layer = {_key(array): pickle.dumps((like.dims, labels, axis_labels(coords, {})))}
    graph = HighLevelGraph.from_collections(_key(array), layer, dependencies=[array])
    return da.Array(graph, array.name, array.chunks, meta=graph_compat.meta_of(array))


def restored(published: xr.Dataset | DaskCollection) -> Labelled | DaskCollection:
    """Return the ``DataArray`` that `to_publish` was given, and any other value as it is."""
    if not (labels := _labels_of(published)):
        return published
    import xarray

    coords, name, attrs, encoding = pickle.loads(labels.pickled)
    data = xarray.DataArray(published, coords.coords, labels.dims, attrs=attrs)
    data.name, data.encoding = name, encoding
    return data


def _with_data(
    dataset: xr.Dataset, values: Mapping[Hashable, DaskCollection]
) -> dict[Hashable, xr.Variable]:
    return {name: dataset.variables[name].copy(data=own) for name, own in values.items()}


def _labels_of(data: object) -> _Published | None:
    layer = data.dask.layers.get(_key(data)) if isinstance(data, da.Array) else None
    return _Published(*pickle.loads(layer[_key(data)])[:3]) if layer else None


def _key(array: da.Array) -> str:
    return f"xarray-labels-{array.name}"
