"""Opens a dataset's inputs: looks names up, chooses where chunks are kept, and computes them."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import dask
from dask.utils import format_bytes
from distributed import Client, futures_of
from distributed.system import MEMORY_LIMIT

from dask_torch_data._backends.base import ChunkBackend
from dask_torch_data._backends.cluster import DataGone
from dask_torch_data._backends.cluster_on_demand import ClusterOnDemandBackend
from dask_torch_data._backends.local_on_demand import LocalOnDemandBackend
from dask_torch_data._backends.memory import MemoryBackend
from dask_torch_data._backends.persisted import PersistedBackend
from dask_torch_data._chunks.meta import ChunkMeta
from dask_torch_data._compat import graph as graph_compat
from dask_torch_data._compat.tuning import without_tuning
from dask_torch_data._errors import DataUnavailableError, TooLargeError
from dask_torch_data._graph import pairing
from dask_torch_data._graph.direct_reads import with_direct_reads
from dask_torch_data._graph.recipe import Recipe
from dask_torch_data._sources import (
    dimensions,
    inputs,
    labelled,
    metadata,
    precompute,
    shards,
    windowed,
)
from dask_torch_data._sources.map_rows import Mapped, MappedRows
from dask_torch_data._sources.source import Source
from dask_torch_data._sources.table_columns import TableColumns
from dask_torch_data._sources.windows import Windows
from dask_torch_data._transport import bounded, connect, names, versions
from dask_torch_data._transport.endpoint import Endpoint

_ATTEMPTS = 5

# A source for each variable of an ``xarray.Dataset``, or for any other input one under ``None``.
Opened = dict[Hashable, Source]


@dataclasses.dataclass(eq=False)
class Input:
    """Data to open. ``publication_id`` tells publications of one recipe apart."""

    label: str
    data: Any
    on_demand: bool = False
    publication_id: str = ""
    is_mapped: bool = False


def open_sources(
    given: Sequence[tuple[str, Any]], client: Any, persist: bool | None
) -> list[Opened]:
    """Open inputs, each given with what to call it unless it is a name."""
    for attempts_left in reversed(range(_ATTEMPTS)):
        try:
            return _open(given, client, persist)
        except DataGone as error:  # unless a name was overwritten just now, it stays that way
            if not attempts_left:
                raise DataUnavailableError(*error.args) from None
    raise AssertionError("unreachable")


def refuse_if_too_large(wanted: Sequence[Input], memory: int, whose: str) -> None:
    nbytes = sum(metadata.least_bytes(one.data) for one in wanted)
    if memory and nbytes > memory:
        raise TooLargeError(
            f"Persisted data must fit in memory, but {' with '.join(one.label for one in wanted)} "
            f"takes at least {format_bytes(nbytes)}, and {whose} has {format_bytes(memory)}. Pass "
            "persist=False to read chunks on demand, and shuffle='block' to the sampler. If more "
            "workers are on their way, wait for them first."
        )


def _open(given: Sequence[tuple[str, Any]], client: Any, persist: bool | None) -> list[Opened]:
    published: dict[str, tuple[Any, str]] = {}
    arguments = []
    for label, value in given:
        if not isinstance(base := _unwrapped(value)[0], str):
            arguments.append(_Argument(label, value, base))
            continue
        client = connect.require_client(client, f"Reading the name {base!r}")
        if base not in published:
            published[base] = names.look_up(client, base), names.publication_id(client, base)
        arguments.append(_Argument(repr(base), value, *published[base]))
    # A published array is plain data, unless it stands beside a source that goes by dimensions.
    by_dimensions = any(one.goes_by_dimensions for one in arguments)
    dimensions.check_sources(
        [one.with_labels() for one in arguments if by_dimensions or one.name is None]
    )

    unique: dict[Any, Input] = {}  # the same data given twice is opened once
    chosen = [one.inputs(persist, unique) for one in arguments]
    for one in unique.values():
        inputs.refuse_if_rowless(one.data, one.label)
    lazy = [one for one in unique.values() if dask.is_dask_collection(one.data)]
    here = [one for one in unique.values() if one not in lazy]
    with contextlib.ExitStack() as undo:
        client = _client_for(lazy, client) if lazy else None
        opener = _Opener(client, undo)
        if client and (functions := [one.function for one in arguments if one.function]):
            versions.require_cluster(client, functions)
        opener.open_collections(lazy)
        opener.open_in_memory(here)
        opened = [
            argument.view({key: opener.sources[one] for key, one in own.items()})
            for argument, own in zip(arguments, chosen, strict=True)
        ]
        _check_lengths([source for own in opened for source in own.values()])
        undo.pop_all()
    return opened


class _Argument:
    """One of a dataset's sources as it was given, and the ``data`` that its views are over."""

    def __init__(self, label: str, value: Any, data: Any, publication_id: str = "") -> None:
        self.label, self._publication_id = label, publication_id
        base, self._views = _unwrapped(value)
        self.name = base if isinstance(base, str) else None
        self.function = value.function if isinstance(value, MappedRows) else None
        self.innermost: Any = self._views[0] if self._views else None
        self.data, self.goes_by_dimensions = data, labelled.is_dataset(data)
        if self.function and labelled.is_dataset(data):
            raise TypeError(
                f"map_rows takes one array or table, but {label} is a Dataset. "
                "Pass one of its variables."
            )
        if isinstance(self.innermost, Windows):
            if self.innermost._rule.dims:
                self.data, self.goes_by_dimensions = self.with_labels()[2], True
            self.innermost._rule.check_dims(self.data, label)

    def with_labels(self) -> tuple[str, Any, Any]:
        return self.label, self.innermost, labelled.restored(self.data) if self.name else self.data

    def inputs(self, persist: bool | None, unique: dict[Any, Input]) -> dict[Hashable, Input]:
        """Return what to open for each variable. Add to ``unique`` what is not there yet."""
        on_demand = not persist if self.name else persist is False
        found: dict[Hashable, Input] = {}
        is_table = isinstance(self.innermost, TableColumns)
        variables = {None: self.data} if is_table else labelled.variables(self.data)
        for key, value in variables.items():
            label = labelled.label_of(key, self.label)
            data = inputs.as_data(value, label, on_demand and not self.name)
            if key is not None and not data.ndim:
                data = data[None]  # as a row of its own, which comes with every window
            identity = graph_compat.name_of(data) if dask.is_dask_collection(data) else id(data)
            one = Input(label, data, on_demand, self._publication_id)
            found[key] = one = unique.setdefault((self.name, identity), one)
            one.is_mapped |= self.function is not None
            if is_table:
                one.data = self.innermost.to_open(one.data, one.label)
        return found

    def view(self, opened: Opened) -> Opened:
        variables = labelled.variables(self.data)
        for key, source in opened.items():
            source.dims = source.dims or labelled.dims_of(variables[key])
        for view in self._views:
            if isinstance(view, TableColumns):
                opened = {None: view.view(opened[None])}
            elif view is self.innermost and view._rule.dims:
                slides = view._rule.slides_by_name(self.data, self.label)
                opened = windowed.by_name(opened, variables, slides)
            else:
                view._rule.check_dims(view.source, self.label)
                opened = {key: windowed.by_position(one, view._rule) for key, one in opened.items()}
        if self.function:
            opened = {None: Mapped(opened[None], self.function)}
        for source in opened.values():
            source.name = self.name
        if self.name and isinstance(self.innermost, Windows):
            self.innermost._describe(self.data)
        return opened


def _client_for(lazy: list[Input], client: Any) -> Client | None:
    if client is None:  # persisted collections know their cluster
        for one in lazy:
            with bounded.computing(connect.current_client()):
                futures = futures_of(one.data)
            for future in futures[:1]:
                if future.client and future.client.status == "running":
                    return connect.find_client(future.client)
    return connect.find_client(client)


def _unwrapped(value: Any) -> tuple[Any, list[Any]]:
    """Return the data or the name in ``value``, and the views of it from the inside out."""
    value = value.source if isinstance(value, MappedRows) else value
    views: list[Any] = []
    while isinstance(value, Windows | TableColumns):
        value, views = value.source, [value, *views]
    return value, views


def _check_lengths(sources: list[Source]) -> None:
    if len({source.shape[0] for source in sources}) > 1:
        lengths = ", ".join(f"{source.label} has {source.shape[0]}" for source in sources)
        raise ValueError(
            f"Sources pair by position, so they must have equal lengths, but {lengths} rows. "
            "Cut or filter them alike. If one of them is the same for every row, repeat it with "
            "numpy.broadcast_to(value, (rows, *value.shape))."
        )


class _Opener:
    """Makes backends, which ``undo`` closes if anything goes wrong later."""

    def __init__(self, client: Client | None, undo: contextlib.ExitStack) -> None:
        self.sources: dict[Input, Source] = {}
        self._client = client
        self._endpoint = Endpoint.of(client) if client else None
        self._undo = undo

    def open_in_memory(self, wanted: list[Input]) -> None:
        if wanted:
            labels = [one.label for one in wanted]
            backend = MemoryBackend(labels, labels, [one.data for one in wanted])
            self._finish(backend, wanted, [1] * len(wanted), backend.describe(range(len(wanted))))

    def open_collections(self, wanted: list[Input]) -> None:
        with contextlib.ExitStack() as stack:
            if self._endpoint:
                self._session = stack.enter_context(self._endpoint.joined()).session
            stack.enter_context(bounded.computing(self._client))
            if self._client:
                connect.wait_until_submitted([one.data for one in wanted])
            self._open_collections(wanted)

    def _open_collections(self, wanted: list[Input]) -> None:
        # What is in memory already stays there, whatever persist says.
        on_demand = [one for one in wanted if one.on_demand and Recipe.of([one.data]).graph]
        persisted = [one for one in wanted if one not in on_demand]
        labels = [one.label for one in persisted + on_demand]
        kept = pairing.paired_recipe([one.data for one in persisted], labels, self._shuffles)
        if on_demand:
            # Tuning would join small files, by a rule that depends on the columns selected.
            with without_tuning():
                loaded = Recipe.of(metadata.narrow_ones_copied([one.data for one in on_demand]))
            pairing.refuse_if_not_repeatable(loaded, labels[len(persisted) :])
            pairing.refuse_if_unpaired([kept, loaded], labels, self._shuffles)
        if self._client:
            metas = [graph_compat.meta_of(one.data) for one in wanted]
            versions.require_cluster(self._client, [metas, kept.graph, on_demand and loaded.graph])
        if persisted:
            self._open_persisted(persisted, kept)
        if on_demand:
            self._open_on_demand(on_demand, loaded)

    def _open_persisted(self, wanted: list[Input], recipe: Recipe) -> None:
        labels = [one.label for one in wanted]
        to_compute = [
            one for one, keys in zip(wanted, recipe.outputs, strict=True) if keys[0] in recipe.graph
        ]
        if to_compute:
            recipe = _with_publication_keys(recipe, to_compute)
        chunks, counts = range(len(recipe.keys)), list(map(len, recipe.outputs))
        backend: ChunkBackend
        if self._endpoint is None:
            self._refuse_futures(recipe, labels)
            refuse_if_too_large(to_compute, MEMORY_LIMIT, "this machine")
            values = recipe.compute_here(chunks, threads=True)
            backend = MemoryBackend(recipe.keys, _chunk_labels(recipe, labels), values)
        else:
            refuse_if_too_large(to_compute, self._session.call("capacity")["memory"], "the cluster")
            backend = PersistedBackend(recipe.keys, _chunk_labels(recipe, labels), self._endpoint)
            self._undo.callback(backend.close)
            backend.compute(recipe)
            for one, own in zip(wanted, _ranges(counts), strict=True):
                if one.is_mapped:
                    backend.spread(own)
            backend.connections.probe(backend.locations.workers)
        self._finish(backend, wanted, counts, backend.describe(chunks))

    def _open_on_demand(self, wanted: list[Input], recipe: Recipe) -> None:
        labels = [one.label for one in wanted]
        recipe = _with_publication_keys(recipe, wanted)
        backend = self._on_demand_backend(recipe, labels)
        counts = list(map(len, recipe.outputs))
        metas: list[ChunkMeta] = []
        for one, chunks in zip(wanted, _ranges(counts), strict=True):
            shards.warn_of_small_chunks(one.data, one.label)
            metas += metadata.describe_on_demand(one.data, backend, chunks)
        # On-demand chunks may differ from one epoch to the next, as with random augmentation.
        self._finish(backend, wanted, counts, [{**one, "fingerprint": None} for one in metas])

    def _on_demand_backend(self, whole: Recipe, labels: list[str]) -> ChunkBackend:
        whole, is_remote = with_direct_reads(whole)
        endpoint, chunk_labels = self._endpoint, _chunk_labels(whole, labels)
        if endpoint is None:
            self._refuse_futures(whole, labels)
        memory = self._session.call("capacity")["memory"] if endpoint else MEMORY_LIMIT
        with contextlib.ExitStack() as held:
            label = " and ".join(labels)
            recipe = precompute.with_common_results(whole, label, memory, endpoint, held)
            if endpoint is None:
                local = LocalOnDemandBackend(recipe, chunk_labels, is_remote)
                self._undo.callback(local.close)
                return local
            common = whole.only([key for key in recipe.inputs if key in whole.graph])
            backend = ClusterOnDemandBackend(recipe, chunk_labels, endpoint, common)
            self._undo.callback(backend.close)
            backend.require(recipe.inputs)
        backend.connections.probe(backend.measure())
        return backend

    def _finish(
        self, backend: ChunkBackend, wanted: list[Input], counts: list[int], metas: list[ChunkMeta]
    ) -> None:
        backend.expect(metas)
        for one, chunks in zip(wanted, _ranges(counts), strict=True):
            own = metas[chunks.start : chunks.stop]
            self.sources[one] = metadata.build(one.data, one.label, backend, chunks.start, own)

    def _shuffles(self, keys: list[Any]) -> Sequence[str]:
        return self._session.call("shuffles", keys=keys) if self._endpoint else ()

    @staticmethod
    def _refuse_futures(recipe: Recipe, labels: list[str]) -> None:
        if recipe.inputs:
            raise DataUnavailableError(
                f"{' or '.join(labels)} was persisted on a cluster, but no cluster is known. "
                f"{connect.HOW_TO_CONNECT}"
            )


def _with_publication_keys(recipe: Recipe, wanted: list[Input]) -> Recipe:
    publication_id = "".join(one.publication_id for one in wanted)
    return recipe.renewed(publication_id) if publication_id else recipe


def _chunk_labels(recipe: Recipe, labels: list[str]) -> list[str]:
    return [label for label, keys in zip(labels, recipe.outputs, strict=True) for _ in keys]


def _ranges(counts: list[int]) -> list[range]:
    return list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(counts)])))
