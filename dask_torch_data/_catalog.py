"""Names for data on a cluster. They are Dask's own published datasets."""

from __future__ import annotations

import contextlib
import numbers
import uuid
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import dask
import dask.array as da
import numpy as np
from dask.core import flatten
from dask.tokenize import tokenize
from dask.typing import DaskCollection, Key
from dask.utils import key_split
from distributed import Client, futures_of
from toolz import identity

from dask_torch_data import _config
from dask_torch_data._cluster import bounded
from dask_torch_data._cluster.client import (
    ClientLike,
    ask,
    check_name,
    listed_names,
    look_up,
    not_found,
    reaching,
    require_client,
    require_cluster,
    wait_until_submitted,
)
from dask_torch_data._cluster.endpoint import Endpoint
from dask_torch_data._compat import graph as graph_compat
from dask_torch_data._compat.client import claim, delete, optimised, put_all, time_limit
from dask_torch_data._compat.graph import futures_in
from dask_torch_data._errors import DataUnavailableError, NameExistsError
from dask_torch_data._graph.recipe import (
    Recipe,
    is_array,
    refuse_if_not_repeatable,
    with_shared_shuffles,
)
from dask_torch_data._graph.stamps import reopened
from dask_torch_data._graph.stores import make_paths_absolute
from dask_torch_data._progress import progress_bar
from dask_torch_data._shipped.compat.tasks import name_of
from dask_torch_data._sources import inputs, labelled, opener
from dask_torch_data._sources.inputs import as_collection
from dask_torch_data._sources.opener import Input, refuse_if_too_large
from dask_torch_data._sources.table import to_publish
from dask_torch_data._stores.held import PersistedBackend, wait_for_copies

if TYPE_CHECKING:
    import dask.dataframe as dd

_ATTEMPTS = 5


def publish(
    name: str | Mapping[str, object],
    data: object = ...,
    *,
    client: ClientLike = None,
    overwrite: bool = False,
    persist: bool = True,
) -> Any:
    """Put data in the cluster's memory under names that outlive this process.

    Names that are published in one call are computed together, and appear or change together. If
    computing any of them fails, this raises the cause, and all of them stay as they were.

    Parameters
    ----------
    name : str or mapping
        The name that other processes open ``data`` by, or a mapping of names to their data.
    data
        A Dask array, Series or DataFrame, its NumPy, SciPy or pandas counterpart, a tensor, or an
        ``xarray.DataArray`` or ``Dataset``. Coordinates are loaded, and kept on the scheduler.
    client : Client, cluster, address or scheduler file, optional
        By default the current client, then ``DASK_SCHEDULER_ADDRESS``.
    overwrite : bool
        Replace what has these names. Datasets that are open keep their rows.
    persist : bool
        ``False`` publishes only the recipe, for data larger than the cluster's memory.

    Returns
    -------
    The published Dask collection, which for a ``DataArray`` is its array. For a mapping, a dict of
    those.

    Examples
    --------
    >>> publish({"data": images / 255, "labels": labels})
    >>> dataset = DaskDataset("data", "labels")
    """
    given = _by_name(name, data)
    values: dict[str, dict[Hashable, DaskCollection]] = {own: {} for own in given}
    wanted: dict[tuple[str, Hashable], Input] = {}
    for own, whole in given.items():
        for key, variable in labelled.variables(whole).items():
            label = labelled.label_of(key, repr(own))
            value = inputs.as_data(variable, label, on_demand=not persist)
            values[own][key] = value = to_publish(value, label)
            if key is None or value.ndim or dask.is_dask_collection(value):  # not a plain scalar
                wanted[own, key] = Input(label, value)
    copies = _config.count("copies")
    title = " and ".join(map(repr, given))
    client = require_client(client, f"Publishing {title}")
    for own in () if overwrite else given:
        refuse_if_taken(own, client)
    require_cluster(client, values)
    for one in wanted.values():
        if not dask.is_dask_collection(one.data):
            one.data = as_collection(one.data, uuid.uuid4().hex, client)
    with bounded.computing(client):
        if persist:
            collections = _persisted(title, list(wanted.values()), client)
        else:
            collections = [_lazy(one.label, one.data) for one in wanted.values()]
        for (own, key), collection in zip(wanted, collections, strict=True):
            values[own][key] = collection
        published = {own: labelled.to_publish(given[own], values[own]) for own in given}
    _keep(collections, copies, client)
    _put(published, client, overwrite, "" if persist else uuid.uuid4().hex[:12])
    results = {own: values[own].get(None, published[own]) for own in given}
    return results[name] if isinstance(name, str) else results


def unpublish(name: str, *, client: ClientLike = None) -> None:
    """Remove a name. Its memory is freed once no open dataset or collection uses it."""
    check_name(name)
    client = require_client(client, f"Unpublishing {name!r}")
    if name not in listed_names(client):
        raise not_found(client, name)
    ask(client, delete, name)


def list_published(*, client: ClientLike = None) -> list[str]:
    """Return the published names, sorted."""
    return listed_names(require_client(client, "Listing names"))


def named_array(name: str, *, client: ClientLike = None, wait: float = 0) -> da.Array:
    """Return a published Dask array, waiting up to ``wait`` seconds for the name to appear."""
    return _named(name, client, wait, "array")


def named_series(name: str, *, client: ClientLike = None, wait: float = 0) -> dd.Series:
    """Return a published Dask Series, waiting up to ``wait`` seconds for the name to appear."""
    from dask_torch_data._compat.alignment import as_written  # which imports dask.dataframe

    return as_written(_named(name, client, wait, "series"))


def named_dataframe(name: str, *, client: ClientLike = None, wait: float = 0) -> dd.DataFrame:
    """Return a published Dask DataFrame, waiting up to ``wait`` seconds for the name to appear."""
    from dask_torch_data._compat.alignment import as_written  # which imports dask.dataframe

    return as_written(_named(name, client, wait, "dataframe"))


def named_xarray(name: str, *, client: ClientLike = None, wait: float = 0) -> Any:
    """Return a published ``xarray.Dataset`` or ``DataArray``, backed by the cluster's chunks.

    It has the dimensions, coordinates and attributes that were published.

    Parameters
    ----------
    name : str
    client : Client, cluster, address or scheduler file, optional
        By default the current client, then ``DASK_SCHEDULER_ADDRESS``.
    wait : float, default 0
        How many seconds to wait for the name to appear.
    """
    return _named(name, client, wait, "xarray")


def refuse_if_taken(name: str, client: Client) -> None:
    """Raise before any work is done. Only the scheduler has the last word."""
    if name in listed_names(client):
        raise _taken(name)


def put_name(name: str, published: DaskCollection, client: Client, overwrite: bool) -> None:
    """Publish a collection that is in the cluster's memory as it is."""
    _put({name: published}, client, overwrite, "")


def _by_name(name: Any, data: object) -> dict[str, object]:
    """Return the arguments of `publish` as one mapping."""
    is_mapping = isinstance(name, Mapping) and not labelled.is_dataset(name)
    for own in name if is_mapping else [name]:
        check_name(own)
    if is_mapping != (data is ...):
        got = "a mapping and more data" if is_mapping else f"only the name {name!r}"
        raise TypeError(
            f"publish takes a name and its data, or one mapping of names to data, but got {got}. "
            "Call publish('data', x) or publish({'data': x, 'labels': y})."
        )
    if not name:
        raise ValueError("publish needs a name, but the mapping is empty. Pass {'data': x}.")
    return dict(name) if is_mapping else {name: data}


def _keep(collections: list[DaskCollection], copies: int, client: Client) -> None:
    """Have the chunks that Dask could not compute again kept on several workers."""
    if keys := [future.key for future in futures_of(collections)]:
        with Endpoint.of(client).joined() as connections:
            connections.session.call_while_alive("keep", keys=keys, copies=copies)
            wait_for_copies(connections.session, keys)


def _put(values: dict[str, object], client: Client, overwrite: bool, publication_id: str) -> None:
    try:
        ask(client, put_all, values, overwrite, publication_id)
    except KeyError as error:
        raise _taken(error.args[0]) from None


def _taken(name: str) -> NameExistsError:
    return NameExistsError(
        f"The name {name!r} is already published. Pass overwrite=True to replace its data, or "
        "choose another name."
    )


def _lazy(label: str, collection: DaskCollection) -> DaskCollection:
    make_paths_absolute(collection)
    recipe = Recipe.of([collection], on_demand=True)
    refuse_if_not_repeatable(recipe, [label])
    return _with_new_keys(collection) if recipe.graph else collection


def _with_new_keys(collection: DaskCollection) -> DaskCollection:
    """Add a step that changes no value, but gives new keys to all that is derived from it.

    Otherwise what was derived before an overwrite would stand in for what is derived after it.
    """
    token = uuid.uuid4().hex
    if is_array(collection):
        key = f"{key_split(collection.name)}-{token}"
        return collection.map_blocks(identity, name=key, meta=graph_compat.meta_of(collection))
    # No index has this name. Unlike `map_partitions`, this step lets Dask pass the choice of
    # columns and rows on to the reader.
    return collection.rename_axis(index={token: token})


def _persisted(title: str, wanted: list[Input], client: Client) -> list[DaskCollection]:
    """Compute collections together, and return equal ones that keep their chunks in memory."""
    if not wanted:
        return []
    collections = with_shared_shuffles([one.data for one in wanted])
    frames = iter(optimised([one for one in collections if not is_array(one)]))
    collections = [one if is_array(one) else next(frames) for one in collections]
    wait_until_submitted(collections)
    recipe = Recipe.of(collections)
    if recipe.graph:
        require_cluster(client, recipe.graph)  # optimising may have added functions
        recipe = reopened(recipe).renewed(uuid.uuid4().hex[:12])
    labels = recipe.for_each_chunk([one.label for one in wanted])
    backend = PersistedBackend(recipe.keys, labels, Endpoint.of(client))
    with contextlib.closing(backend):
        if recipe.graph:
            memory = backend.cluster.session.call("capacity")["memory"]
            refuse_if_too_large(wanted, memory, "the cluster")
        with progress_bar(f"Publishing {title}", len(labels)) as report:
            backend.compute(recipe, report)
            # So that a chunk that changes from now on is noticed.
            metas = iter(backend.describe(range(len(labels))))
        held = []
        for one, collection, keys in zip(wanted, collections, recipe.outputs, strict=True):
            sizes = opener.chunk_sizes(collection, one.label, [next(metas) for _ in keys])
            held.append(_held(collection, keys, client, sizes))
    if any(one is None for one in held):
        raise DataUnavailableError(
            f"The data of {title} was lost before it could be published: the cluster was "
            "restarted, or scattered data died with its worker. Publish it again."
        )
    return held


def _held(
    like: DaskCollection,
    keys: list[Key],
    client: Client,
    sizes: Sequence[Sequence[int]] | None = None,
) -> DaskCollection | None:
    """Return a collection over ``keys`` that keeps them alive, or ``None`` if they are gone."""
    with reaching(client):
        futures = claim(client, keys)
    if futures is None:
        return None
    if not is_array(like):
        return graph_compat.frame_over(dict(zip(keys, futures, strict=True)), like)
    positions = [key[1:] for key in flatten(like.__dask_keys__())]
    name = name_of(keys[0])
    if keys != [(name, *position) for position in positions]:
        name = f"published-{tokenize(repr(keys), like.numblocks)}"
    graph = {(name, *position): future for position, future in zip(positions, futures, strict=True)}
    chunks = like.chunks if sizes is None else tuple(map(tuple, sizes))
    return da.Array(graph, name, chunks, meta=graph_compat.meta_of(like))


_KINDS: dict[str, Callable[[object], bool]] = {
    "array": lambda value: isinstance(value, da.Array),
    "series": lambda value: inputs.is_a(value, "dask.dataframe", "Series"),
    "dataframe": lambda value: inputs.is_a(value, "dask.dataframe", "DataFrame"),
    "xarray": labelled.is_xarray,
}


def _named(
    name: str, client: ClientLike, wait: float, kind: str
) -> DaskCollection | labelled.Labelled:
    check_name(name)
    if not isinstance(wait, numbers.Real) or not float(wait) >= 0:
        raise ValueError(f"wait must be 0 or more seconds, but it is {wait!r}.")
    client = require_client(client, f"Reading the name {name!r}")
    for _ in range(_ATTEMPTS):  # an overwrite may come between finding the keys and holding them
        value = look_up(client, name, wait)
        if isinstance(value, np.ndarray) or inputs.is_pandas(value):
            value = as_collection(value, tokenize(value), client)
        if kind == "xarray":
            value = labelled.restored(value)
        if not _KINDS[kind](value):
            other = next((other for other, test in _KINDS.items() if test(value)), None)
            needed = "an xarray object" if kind == "xarray" else f"a Dask {kind}"
            raise TypeError(
                f"named_{kind} needs {needed}, but {name!r} is a {type(value).__name__}. "
                f"Use {f'named_{other}' if other else 'Client.get_dataset'} instead."
            )
        lazy = labelled.collections(value)
        with bounded.computing(client):
            if not futures_in(list(lazy.values())):
                return value
            recipe = Recipe.of(list(lazy.values()))
        if not recipe.inputs:
            return value
        if recipe.graph:
            with reaching(client):
                value = client.get_dataset(name, default=value, **time_limit())
            return labelled.restored(value) if kind == "xarray" else value
        held = {
            key: _held(lazy[key], keys, client)
            for key, keys in zip(lazy, recipe.outputs, strict=True)
        }
        if all(one is not None for one in held.values()):
            return labelled.with_values(value, held)
    raise DataUnavailableError(
        f"The name {name!r} is published, but its data is gone: the cluster was restarted, or "
        "scattered data died with its worker. Publish it again with overwrite=True."
    )
