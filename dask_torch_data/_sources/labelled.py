"""The labels of xarray objects: dimension names, coordinates and attributes."""

from __future__ import annotations

import pickle
from collections.abc import Hashable, Mapping
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph

from dask_torch_data._compat import graph as graph_compat
from dask_torch_data._shipped.chunks.meta import as_labels
from dask_torch_data._sources.inputs import is_a

_FEW_VARIABLES = 16

AxisLabels = dict[Hashable, dict[Hashable, np.ndarray]]  # by dimension, and then by coordinate


def is_xarray(value: Any) -> bool:
    return is_a(value, "xarray", "DataArray", "Dataset")


def is_dataset(value: Any) -> bool:
    return is_a(value, "xarray", "Dataset")


def variables(data: Any) -> dict[Hashable, Any]:
    """Return a ``Dataset``'s variables by name, and any other value under the key ``None``."""
    if not is_dataset(data):
        return {None: data}
    if (half := len(names := list(data)) // 2) < _FEW_VARIABLES:
        return dict(data.items())  # which looks at all variables for each of them
    return variables(data[names[:half]]) | variables(data[names[half:]])


def collections(data: Any) -> dict[Hashable, Any]:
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
    return labels[0] if (labels := _labels_of(data)) else None


def axis_labels(data: Any, known: dict[int, np.ndarray]) -> AxisLabels:
    """Return the labels of an xarray object, or of a Dask array that was published as one.

    A dimension has its index or, if it has none, its other coordinates that are not lazy. ``known``
    keeps the labels of each coordinate by its ``id``, since the variables of a Dataset share them.
    """
    if not is_xarray(data):
        labels = _labels_of(data) or ()
        return labels[2] if len(labels) > 2 else {}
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


def loaded_coords(data: Any) -> Any:
    """Return a ``Dataset`` of the coordinates alone, in this process's memory."""
    coords = data.coords.to_dataset().compute()
    coords.attrs = {}
    return coords


def values_of(coord: Any) -> np.ndarray:
    """Return a coordinate's values. Times with a zone, which NumPy lacks, are pandas' objects."""
    has_zone = getattr(coord.dtype, "tz", None) is not None
    return np.asarray(coord.to_index(), object) if has_zone else coord.values


def along(values: Any, like: Any, dims: list[Hashable]) -> Any:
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


def with_values(like: Any, values: Mapping[Hashable, Any]) -> Any:
    """Return ``like`` with other values for some of its `variables`."""
    if not is_xarray(like):
        return values[None]
    if not is_dataset(like):
        return like.copy(deep=False, data=values[None]) if values else like
    return like.assign(_with_data(like, values))


def to_publish(like: Any, values: Mapping[Hashable, Any]) -> Any:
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


def restored(published: Any) -> Any:
    """Return the ``DataArray`` that `to_publish` was given, and any other value as it is."""
    if not (labels := _labels_of(published)):
        return published
    import xarray

    coords, name, attrs, encoding = pickle.loads(labels[1])
    data = xarray.DataArray(published, coords.coords, labels[0], attrs=attrs)
    data.name, data.encoding = name, encoding
    return data


def _with_data(dataset: Any, values: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
    return {name: dataset.variables[name].copy(data=own) for name, own in values.items()}


def _labels_of(data: Any) -> tuple[Any, ...] | None:
    layer = data.dask.layers.get(_key(data)) if isinstance(data, da.Array) else None
    return pickle.loads(layer[_key(data)]) if layer else None


def _key(array: da.Array) -> str:
    return f"xarray-labels-{array.name}"
