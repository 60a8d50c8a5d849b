"""Opens a dataset's arguments: looks names up, checks that they pair, and applies their views."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import dask
from dask.typing import DaskCollection
from distributed import Client

from dask_torch_data._cluster import bounded
from dask_torch_data._cluster.client import (
    ClientLike,
    current_client,
    find_client,
    look_up_all,
    require_client,
    require_cluster,
)
from dask_torch_data._compat import graph as graph_compat
from dask_torch_data._compat.graph import futures_in
from dask_torch_data._errors import DataUnavailableError, hiding_secrets, redacted
from dask_torch_data._sources import alike, inputs, labelled
from dask_torch_data._sources.map_rows import Mapped, MappedRows
from dask_torch_data._sources.opener import Input, Opener
from dask_torch_data._sources.packed import Packs
from dask_torch_data._sources.source import Source
from dask_torch_data._sources.table import TableColumns, refuse_if_changed
from dask_torch_data._sources.windowed import Windowed
from dask_torch_data._sources.windows import Windows
from dask_torch_data._stores.held import DataGone

_ATTEMPTS = 5

# A source for each variable of an ``xarray.Dataset``, or for any other input one under ``None``.
Opened = dict[Hashable, Source]


def open_sources(
    given: Sequence[tuple[str, object]],
    client: ClientLike,
    persist: bool | None,
    is_cached: bool = False,
) -> list[Opened]:
    """Open inputs, each given with what to call it unless it is a name."""
    for _ in range(_ATTEMPTS):
        try:
            return _open(given, client, persist, is_cached)
        except DataGone as error:  # unless a name was overwritten just now, it stays that way
            reason = error.args
    raise DataUnavailableError(*reason)


def _open(
    given: Sequence[tuple[str, object]], client: ClientLike, persist: bool | None, is_cached: bool
) -> list[Opened]:
    arguments = [_Argument(label, value) for label, value in given]
    if names := list(dict.fromkeys(one.name for one in arguments if one.name is not None)):
        client = require_client(client, f"Reading the name {names[0]!r}")
        published = look_up_all(client, names)
        for argument in arguments:
            if argument.name:
                argument.data, argument.publication_id = published[argument.name]
    for argument in arguments:
        argument.prepare(client, on_demand=persist is False)
    # Only xarray objects and names have dimensions: the array that a name gives back is bare.
    rows_of_xarray = alike.check_xarray(
        [
            (one.label, one.innermost, one.data)
            for one in arguments
            if (one.name or labelled.is_xarray(one.data)) and not one.is_packed
        ]
    )

    unique: dict[Hashable, Input] = {}  # the same data given twice is opened once
    chosen = [one.inputs(persist, unique) for one in arguments]
    lazy = [one for one in unique.values() if dask.is_dask_collection(one.data)]
    here = [one for one in unique.values() if not dask.is_dask_collection(one.data)]
    client = _client_for([one.data for one in lazy], client) if lazy else None
    with Opener(client, is_cached) as opener:
        if client and (functions := [one.function for one in arguments if one.function]):
            require_cluster(client, functions)
        with hiding_secrets(), bounded.computing(client):
            opener.open_collections(lazy)
        opener.open_in_memory(here)
        opened = [
            argument.view({key: opener.sources[one] for key, one in own.items()})
            for argument, own in zip(arguments, chosen, strict=True)
        ]
        _check_lengths([source for own in opened for source in own.values()])
        alike.check_grids([(one.label, one.grid) for one in arguments if one.grid])
        tables = {
            own[None]: argument.table_labels(opener.sources[own[None]])
            for argument, own in zip(arguments, chosen, strict=True)
            if inputs.is_pandas(argument.data) or inputs.is_dask_frame(argument.data)
        }
        alike.check_tables(list(filter(None, tables.values())), rows_of_xarray)
        with bounded.computing(client):
            alike.check_shuffles(lazy, tables, opener.shuffles)
    return opened


class _Argument:
    """One of a dataset's sources as it was given.

    Attributes
    ----------
    data
        What its views are over. For a ``name``, the caller puts what is published here.
    function : callable or None
        That of `map_rows`, which comes after all views.
    innermost
        The view that is nearest to the data, if there is any.
    grid : sequence of int
        That of its innermost windows, once it has been opened.
    """

    publication_id = ""
    grid: Sequence[int] = ()

    def __init__(self, label: str, value: object) -> None:
        self.function = value.function if isinstance(value, MappedRows) else None
        self.is_packed = isinstance(value, Packs)
        value = value.source if isinstance(value, MappedRows) else value
        self._views: list[Windows | TableColumns | Packs] = []  # from the inside out
        while isinstance(value, Windows | TableColumns | Packs):
            self._views.insert(0, value)
            value = value.source
        self.data: Any = value
        self.name = value if isinstance(value, str) else None
        self.label = repr(redacted(self.name)) if self.name else label
        self.innermost = self._views[0] if self._views else None
        if any(isinstance(view, Packs) for view in self._views) and not self.is_packed:
            raise TypeError(
                f"pack goes straight into a dataset, but that of {self.label} is inside windows, "
                "map_rows or from_table. Pass DaskDataset(pack(...)), with a batch_transform for "
                "any further step."
            )

    def prepare(self, client: ClientLike, on_demand: bool) -> None:
        """Check the data, and place the innermost windows, which may look at a table's times."""
        if self.function and labelled.is_dataset(self.data):
            raise TypeError(
                f"map_rows takes one array or table, but {self.label} is a Dataset. "
                "Pass one of its variables."
            )
        if isinstance(self.innermost, Windows):
            is_frame = inputs.is_dask_frame(self.data)
            client = _client_for([self.data], client) if is_frame else None
            self._given = self.innermost
            with bounded.computing(client):
                self.innermost = self._given._for_opening(self.data, self.label, on_demand)
            self._views[0] = self.innermost
            self.data = self.innermost._data

    def inputs(self, persist: bool | None, unique: dict[Hashable, Input]) -> dict[Hashable, Input]:
        """Return what to open for each variable. Add to ``unique`` what is not there yet."""
        on_demand = not persist if self.name else persist is False
        found: dict[Hashable, Input] = {}
        columns = self.innermost if isinstance(self.innermost, TableColumns) else None
        variables = {None: self.data} if columns else labelled.variables(self.data)
        for key, value in variables.items():
            label = labelled.label_of(key, self.label)
            data = inputs.as_data(value, label, on_demand and not self.name)
            if key is not None and not data.ndim:
                data = data[None]  # as a row of its own, which comes with every window
            identity = graph_compat.name_of(data) if dask.is_dask_collection(data) else id(data)
            one = Input(label, data, on_demand, self.publication_id)
            found[key] = one = unique.setdefault((self.name, identity), one)
            one.is_mapped |= self.function is not None
            if columns:
                one.data = columns.to_open(one.data, one.label)
            if not one.data.ndim:
                raise ValueError(
                    f"Rows run along axis 0, but {label} is 0-d. {inputs.FOR_A_SCALAR}"
                )
            if not self.name:
                refuse_if_changed(one.data, one.label)
        return found

    def view(self, opened: Opened) -> Opened:
        variables = labelled.variables(self.data)
        for key, source in opened.items():
            source.dims = source.dims or labelled.dims_of(variables[key])
        for view in self._views:
            if isinstance(view, TableColumns):
                opened = {None: view.view(opened[None])}
            elif isinstance(view, Packs):
                opened = view.view(opened, self.label)
            else:
                opened = view._view(opened, self.label)
            first = next(iter(opened.values()))
            if view is self.innermost and isinstance(first, Windowed):
                self.grid = first.grid
        if self.function:
            opened = {None: Mapped(opened[None], self.function)}
        for source in opened.values():
            source.name = self.name
        if isinstance(self.innermost, Windows):
            self._given._describe(self.innermost)
        return opened

    def table_labels(self, table: Source) -> alike.Labels | None:
        """Return the index of ``data``, which has been opened as ``table``."""
        if inputs.is_a(self.data, "dask.dataframe", "Index"):
            return None  # its labels are its values
        if self.is_packed:
            return None  # its labels are those of the documents
        like = graph_compat.meta_of(self.data) if inputs.is_dask_frame(self.data) else self.data
        slide = None
        if isinstance(self.innermost, Windows):
            (slide,) = self.innermost._rule.slides(table.shape[:1], self.label)
        return alike.Labels.of_table(table, like.index.name, slide)


def _client_for(collections: list[DaskCollection], client: ClientLike) -> Client | None:
    if client is None:  # persisted collections know their cluster
        for one in collections:
            with bounded.computing(current_client()):
                futures = futures_in([one])
            for future in futures[:1]:
                if future.client and future.client.status == "running":
                    return find_client(future.client)
    return find_client(client)


def _check_lengths(sources: list[Source]) -> None:
    if len({source.shape[0] for source in sources}) > 1:
        lengths = ", ".join(f"{source.label} has {source.shape[0]}" for source in sources)
        raise ValueError(
            f"Sources pair by position, so they must have equal lengths, but {lengths} rows. "
            "Cut or filter them alike. If one of them is the same for every row, repeat it with "
            "numpy.broadcast_to(value, (rows, *value.shape))."
        )
