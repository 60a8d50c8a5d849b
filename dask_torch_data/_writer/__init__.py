"""Writes one value for each row of a dataset to storage, or back to the cluster."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Mapping
from typing import Any, Self

from numpy.typing import ArrayLike

from dask_torch_data._arguments import whole_number
from dask_torch_data._cluster.client import ClientLike, check_name, find_client, require_client
from dask_torch_data._order.ranks import rank_and_size
from dask_torch_data._templates import brief, described, render
from dask_torch_data._writer.cluster import ClusterDestination
from dask_torch_data._writer.destination import Destination, LocalDestination
from dask_torch_data._writer.layout import Layout, Like, facts_of, numbering, without_rows
from dask_torch_data._writer.store import StoreDestination
from dask_torch_data._writer.values import Staging, Values, as_batch, describe, row_like

_LEAST_WAIT, _MOST_WAIT = 0.25, 30.0  # seconds between a store's blocks that are not full


class Writer:
    """Collects a value for each row of a dataset, in any order and from any rank.

    Use it in a ``with`` block on every rank. Leaving the block waits for the other ranks. Then
    each has the whole `result`, or each raises.

    With a ``store``, rows reach storage as they are written, and the same program run again goes
    on with the `remaining` ones. Without, the result is in the memory of two workers
    (``torch-data.copies``) and ends with the cluster, and a write that fails leaves nothing.

    Parameters
    ----------
    name : str, optional
        Publish the result under this name, once it is whole. It is not for a ``store``.
    like : DaskDataset, or a subset or concatenation of some
        The result has the rows and the chunks of its first source, also if it is a subset, of
        which only its own rows may be written. For a concatenation it is an array with the rows of
        all members.
    store : path or fsspec URL, optional
        A folder that all ranks see. It becomes a Zarr array, a Zarr group for a dict, or Parquet
        if the first source is a table. It does not open as one before it is whole.
    storage_options : dict, optional
        Options for fsspec's file system, such as credentials.
    run_id : str, optional
        Names what makes the values, such as the model's checkpoint. A store goes on only under
        the ``run_id`` that it began with, so that it never has the values of two models.
    client : Client, cluster, address or scheduler file, optional
        By default the current client, then ``DASK_SCHEDULER_ADDRESS``, then the cluster of
        ``like``. With no cluster, name or store, the result stays in this process.
    overwrite : bool, default False
        Replace what has this name, which keeps its old data until the new result is whole. Or
        delete the store on entering the block, unless it is an unfinished one of this ``run_id``.
    fill : scalar, array or dict, optional
        The value of rows that nobody wrote, or a dict with one for each key of the values.
        Without it, each row of ``like`` must be written, and those outside a subset are NaN, NaT
        or ``None``. Integers, booleans and Zarr's text have no such value, and so need ``fill``.
    ranks : int, optional
        How many ranks write. By default all of the job's. Pass 1 where one rank predicts alone.

    Raises
    ------
    NameExistsError
        The name is taken, on entering the block or on leaving it.
    FileExistsError
        The store is finished, or its folder has other files.
    ValueError
        Rows are missing, the store was begun with other data or another ``run_id``, or ranks differ
        in their arguments or in the form of their values.
    DataUnavailableError
        Another rank failed, or the scheduler or all copies of a chunk were lost.

    Examples
    --------
    >>> dataset = DaskDataset("features", with_index=True)
    >>> with Writer(like=dataset, store="scores.zarr") as writer:
    ...     for batch, index in DaskDataLoader(writer.remaining, batch_size=256):
    ...         writer.write(index, model(batch))
    """

    def __init__(
        self,
        name: str | None = None,
        *,
        like: Like,
        store: str | os.PathLike[str] | None = None,
        storage_options: Mapping[str, object] | None = None,
        run_id: str | None = None,
        client: ClientLike = None,
        overwrite: bool = False,
        fill: Values | None = None,
        ranks: int | None = None,
    ) -> None:
        if name is not None:
            check_name(name)
        if overwrite not in (True, False):
            raise TypeError(f"overwrite must be True or False, but it is {overwrite!r}.")
        numbering(like)
        if not isinstance(run_id, str | None):
            raise TypeError(
                f"run_id must be a string, but it is a {type(run_id).__name__}. Pass one that "
                "changes with the model, such as the name of its checkpoint."
            )
        self._store = _checked_store(store, name, storage_options=storage_options, run_id=run_id)
        self._options, self._run_id = storage_options, run_id
        self._name, self._client = name, client
        self._like: Like | None = like  # until the block ends
        self._overwrite, self._fill = bool(overwrite), fill
        self._ranks = None if ranks is None else whole_number("ranks", ranks, 1)
        self._lock = threading.Lock()
        self._pid: int | None = None  # of the process that entered the block
        self._destination: Destination | None = None  # while the block runs
        self._staging: Staging | None = None  # from the first row on
        self._result: object = None
        self._rows = 0  # that this process has written
        self._remaining: Like | None = None
        self._left = threading.Event()

    def __enter__(self) -> Self:
        if self._pid is not None or (like := self._like) is None:
            raise ValueError(
                "A Writer makes one result, but this one was used before. Make another."
            )
        self._pid = os.getpid()
        layout = Layout(like, self._name)
        try:
            self._open(like, layout)
        except BaseException as error:
            layout.close()
            self._close(error)
            raise
        return self

    def write(self, index: ArrayLike, values: Values) -> None:
        """Copy the values of some rows, and send them on in the background.

        A call that is refused writes nothing, and the writer stays usable. A row that is written
        twice keeps one of its values. Any thread may write.

        Parameters
        ----------
        index : tensor or array of int
            The rows' numbers, as a dataset opened with ``with_index=True`` gives them.
        values : tensor, array, or dict of them
            One value for each row, along axis 0. Tensors may be on any device, and bfloat16
            becomes float32. The keys, dtypes and other axes must be the same in every call.

        Raises
        ------
        IndexError
            A row is not one of ``like``.
        """
        if self._pid not in (None, os.getpid()):  # before the lock, which a fork may have copied
            raise ValueError(
                "A Writer works in the process that entered its block, but this is another one. "
                "Write in the loop over the loader, not in a loader worker."
            )
        with self._lock:
            if (destination := self._destination) is None:
                raise ValueError(
                    "A Writer takes rows only inside its block. Use it as in "
                    "'with Writer(like=dataset) as writer:'."
                )
            destination.check()
            numbers, batch = as_batch(index, values)
            destination.layout.check_rows(numbers)
            destination.check_values(batch)
            if not len(numbers):
                return
            if self._staging is None:
                destination.begin(row := row_like(batch))
                self._described = describe(row)
                self._staging = Staging(
                    row, destination.put, at_once=bool(self._store), group=destination.group
                )
            self._staging.add(numbers, batch)
            self._rows += len(numbers)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._pid != os.getpid() or (destination := self._destination) is None:
            return
        try:
            with self._lock:
                if error is None:
                    if self._staging:
                        self._staging.flush()
                    self._result = destination.layout.for_the_user(destination.finish())
                elif self._store and self._staging:
                    with contextlib.suppress(Exception):  # which is no worse than a kill
                        self._staging.flush()
        except BaseException as own:
            error = own
            raise
        finally:
            self._close(error)

    @property
    def remaining(self) -> Any:
        """The subset of ``like`` that no earlier run has written to the store. Predict these rows.

        It is the same on every rank, and does not change while the block runs. If fewer rows are
        left than there are ranks, it repeats some, so that every rank has a batch.
        """
        if self._remaining is None:
            raise ValueError(
                "A Writer knows its remaining rows only inside its block. Make the loader there."
            )
        return self._remaining

    @property
    def result(self) -> Any:
        """The values in row order, as a Dask collection. It exists once the block has ended well.

        It is an array, or a dict of arrays if dicts were written. Under the name, such a dict is
        one array with a field for each key. If the first source is a table, the result is a Series
        or a DataFrame with the table's index, in which a value with axes is an array in a cell.
        A Series has the writer's name, or else ``"result"``.
        """
        if self._result is None:
            raise ValueError(
                "A Writer has a result once its block has ended without an error, but this one's "
                "has not. Read writer.result after the with block."
            )
        return self._result

    def _repr_html_(self) -> str:
        state = "not begun" if self._pid is None else "writing" if self._destination else "failed"
        facts: dict[str, object] = {"to": brief(self._store or self._name or "its result", 240)}
        if self._like is not None:
            facts["like"] = described(self._like)
        if (remaining := self._remaining) is not None:
            facts["rows for all ranks to write"] = len(remaining)
        facts["rows written by this process"] = self._rows
        if self._rows:
            facts["values"] = self._described
        return render("card", self, state if self._result is None else "finished", facts=facts)

    def _open(self, like: Like, layout: Layout) -> None:
        """Set the destination before joining it, so that `_close` tells the others of an error."""
        rank, size = rank_and_size()
        ranks = self._ranks or size
        if ranks > size > 1:
            raise ValueError(f"ranks must be at most the job's {size}, but it is {ranks}.")
        if self._store and ((1 < ranks < size and rank >= ranks) or ranks > size):
            raise ValueError(
                f"The ranks that write a store are the job's first, but ranks={ranks}, and "
                f"this is rank {rank} of {size}. Leave ranks out, or set RANK and WORLD_SIZE."
            )
        client = find_client(self._client) or find_client(layout.scheduler_address)
        if client is None and self._name is not None:
            require_client(None, f"Writing {self._name!r}")
        if client is None and ranks > 1 and not self._store:
            require_client(None, f"Writing from {ranks} ranks, rather than with ranks=1,")
        layout.split_joined_files(client)
        if self._store:
            self._destination = StoreDestination(
                layout, self._fill, self._store, self._options, self._overwrite
            )
            facts = {"run_id": self._run_id, **facts_of(like)}
            like = without_rows(like, self._destination.join(rank % ranks, ranks, facts), ranks)
            threading.Thread(target=self._send_early, name="torch-data-writer", daemon=True).start()
        elif client is None:
            self._destination = LocalDestination(layout, self._fill)
        else:
            self._destination = ClusterDestination(
                layout, self._fill, client, self._name, self._overwrite
            )
            self._destination.join(ranks)
        self._remaining = like

    def _send_early(self) -> None:
        """A slow model may take hours to fill a block. Risk a hundredth of the time so far."""
        began = time.monotonic()
        while not self._left.wait(min(_LEAST_WAIT + (time.monotonic() - began) / 100, _MOST_WAIT)):
            with self._lock, contextlib.suppress(Exception):  # which the next write raises
                if self._staging:
                    self._staging.send_early()

    def _close(self, error: BaseException | None) -> None:
        destination, staging = self._destination, self._staging
        self._destination = self._staging = self._like = self._remaining = None
        self._left.set()
        with contextlib.ExitStack() as stack:
            if staging:
                stack.callback(staging.close)
            if destination:
                stack.callback(destination.layout.close)
                destination.close(error)


def _checked_store(store: object, name: str | None, **options: object) -> str | None:
    if store is None:
        for option, value in options.items():
            if value is not None:
                raise ValueError(f"{option}= is for a store, but none was given. Pass store=.")
        return None
    if not isinstance(store, str | os.PathLike) or store == "":
        raise TypeError(
            f"store must be a path or a URL, but it is {'empty' if store == '' else type(store)}. "
            "Pass one such as 's3://bucket/scores.zarr', with storage_options."
        )
    if name is not None:
        raise ValueError(
            f"A result goes to a store or under a name, but there are both a store and {name!r}. "
            f"Leave the name out, and call publish({name!r}, writer.result) afterwards."
        )
    return os.fspath(store)
