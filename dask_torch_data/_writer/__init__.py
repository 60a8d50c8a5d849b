"""Writes one value for each row of a dataset back to the cluster."""

from __future__ import annotations

import contextlib
import os
import threading
from typing import Any, Self

from dask_torch_data._arguments import whole_number
from dask_torch_data._order.ranks import rank_and_size
from dask_torch_data._transport import connect, names
from dask_torch_data._writer import result
from dask_torch_data._writer.cluster import ClusterDestination
from dask_torch_data._writer.destination import Destination, LocalDestination
from dask_torch_data._writer.layout import Layout, numbered_rows
from dask_torch_data._writer.staging import Staging
from dask_torch_data._writer.values import Values, as_batch, describe, form_of, row_like


class Writer:
    """Collects a value for each row of a dataset, in any order and from any rank, on the cluster.

    Use it in a ``with`` block on every rank. Leaving the block waits for the other ranks. Then
    each has the whole `result`, or each raises and nothing is left on the cluster.

    The result is in the workers' memory, and Dask cannot compute it again. Save it with
    ``to_zarr`` or ``to_parquet`` if it must outlive a worker.

    Parameters
    ----------
    name : str, optional
        Publish the result under this name, once it is whole.
    like : DaskDataset, or a subset or concatenation of some
        The result has the rows and the chunks of its first source, also if it is a subset, of
        which only its own rows may be written. For a concatenation it is an array with the rows of
        all members.
    client : Client, cluster, address or scheduler file, optional
        By default the current client, then ``DASK_SCHEDULER_ADDRESS``, then the cluster of
        ``like``. With no cluster and no name, the result stays in this process.
    overwrite : bool, default False
        Replace what has this name. It keeps its old data until the new result is whole.
    fill : scalar, array or dict, optional
        The value of rows that nobody wrote, or a dict with one for each key of the values.
        Without it, each row of ``like`` must be written, and those outside a subset are NaN, NaT
        or ``None``. Integers and booleans have no such value, so a subset of them needs ``fill``.
    ranks : int, optional
        How many ranks write. By default all of the job's. Pass 1 where one rank predicts alone.

    Raises
    ------
    NameExistsError
        The name is taken, on entering the block or on leaving it.
    ValueError
        Rows are missing, or ranks differ in their arguments or in the form of their values.
    DataUnavailableError
        Another rank failed, or a Dask worker or the scheduler was lost.

    Examples
    --------
    >>> dataset = DaskDataset("features", with_index=True)
    >>> with Writer("scores", like=dataset) as writer:
    ...     for batch, index in DaskDataLoader(dataset, batch_size=256):
    ...         writer.write(index, model(batch))
    >>> writer.result.to_zarr("/shared/scores.zarr")
    """

    def __init__(
        self,
        name: str | None = None,
        *,
        like: Any,
        client: Any = None,
        overwrite: bool = False,
        fill: Any = None,
        ranks: int | None = None,
    ) -> None:
        if name is not None:
            names.check(name)
        if overwrite not in (True, False):
            raise TypeError(f"overwrite must be True or False, but it is {overwrite!r}.")
        numbered_rows(like)
        self._name, self._like, self._client = name, like, client
        self._overwrite, self._fill = bool(overwrite), fill
        self._ranks = None if ranks is None else whole_number("ranks", ranks, 1)
        self._lock = threading.Lock()
        self._pid: int | None = None  # of the process that entered the block
        self._destination: Destination | None = None  # while the block runs
        self._staging: Staging | None = None  # from the first row on
        self._result: Any = None

    def __enter__(self) -> Self:
        if self._pid is not None:
            raise ValueError(
                "A Writer makes one result, but this one was used before. Make another."
            )
        self._pid = os.getpid()
        layout = Layout(self._like, self._name)
        try:
            self._destination = self._open(layout)
        except BaseException as error:
            layout.close()
            self._close(error)
            raise
        return self

    def write(self, index: Any, values: Any) -> None:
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
            if len(numbers):
                self._staging_for(batch, destination).add(numbers, batch)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if self._pid != os.getpid() or (destination := self._destination) is None:
            return
        try:
            if error is None:
                with self._lock:
                    if self._staging:
                        self._staging.flush()
                    whole = destination.finish()
                self._result = result.for_the_user(whole, destination.layout)
        except BaseException as own:
            error = own
            raise
        finally:
            self._close(error)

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

    def _open(self, layout: Layout) -> Destination:
        size = rank_and_size()[1]
        ranks = self._ranks or size
        if ranks > size > 1:
            raise ValueError(f"ranks must be at most the job's {size}, but it is {ranks}.")
        client = connect.find_client(self._client) or connect.find_client(layout.scheduler_address)
        if client is None and self._name is not None:
            connect.require_client(None, f"Writing {self._name!r}")
        if client is None and ranks > 1:
            connect.require_client(None, f"Writing from {ranks} ranks, rather than with ranks=1,")
        layout.split_joined_files(client)
        if client is None:
            return LocalDestination(layout, self._fill)
        self._destination = ClusterDestination(
            layout, self._fill, client, self._name, self._overwrite
        )
        self._destination.join(ranks)
        return self._destination

    def _staging_for(self, batch: Values, destination: Destination) -> Staging:
        if self._staging is None:
            row = row_like(batch)
            destination.begin(row)
            self._form, self._described = form_of(batch), describe(batch)
            self._staging = Staging(row, destination.put)
        elif form_of(batch) != self._form:
            raise ValueError(
                f"All rows need the same keys, dtypes and shape, but earlier ones were "
                f"{self._described}, and these are {describe(batch)}. Convert or pad them alike."
            )
        return self._staging

    def _close(self, error: BaseException | None) -> None:
        destination, staging = self._destination, self._staging
        self._destination = self._staging = self._like = None
        with contextlib.ExitStack() as stack:
            if staging:
                stack.callback(staging.close)
            if destination:
                stack.callback(destination.layout.close)
                destination.close(error)
