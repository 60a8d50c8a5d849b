"""The handle through which trainers use a table."""

from __future__ import annotations

import contextlib
import os
import sys
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import astuple
from typing import Any

import dask.array as da
import numpy as np
from dask.task_spec import Task
from distributed import Client
from numpy.typing import ArrayLike

from dask_torch_data import _config, _shipping
from dask_torch_data._arguments import one_of, positive_number, whole_number
from dask_torch_data._cluster.client import ClientLike, check_name, require_client, require_cluster
from dask_torch_data._errors import DataUnavailableError, NameNotFoundError, hiding_secrets
from dask_torch_data._shipped.server.shards import read_chunk
from dask_torch_data.embedding import _actors, _checkpoint, _layout
from dask_torch_data.embedding._actors import Actors
from dask_torch_data.embedding._layout import PLANES, Settings


class ShardedTable:
    """A ``rows`` by ``dim`` table of float32 and its optimiser, kept on the Dask workers.

    Get one from `create`, `open` or `load`. This object is only a handle: it holds no rows, can be
    pickled and shared between threads, and the table outlives it until `drop` is called.
    """

    def __init__(self, entry: _actors.Entry, client: Client) -> None:
        self._entry = entry
        self._given_client: Client | None = client
        self._actors = entry.actors(client)
        self._actors.link.connect()  # so that no pull or push needs the scheduler
        self._bounds = entry.settings.bounds(self.shards)

    @classmethod
    def create(
        cls,
        name: str,
        rows: int,
        dim: int,
        *,
        shards: int | None = None,
        optimizer: str = "sgd",
        lr: float = 0.01,
        init: str = "normal",
        seed: int = 0,
        client: ClientLike = None,
        overwrite: bool = False,
    ) -> ShardedTable:
        """Make a table. Call this on one rank, and `open` on the others.

        Parameters
        ----------
        name : str
            The name to `open` it by.
        rows, dim : int
            The number of rows, and the length of each.
        shards : int, optional
            How many ranges of rows to deal out to the workers. By default, one for each.
        optimizer : {"sgd", "adagrad"}
            As in ``torch.optim``, with its defaults.
        lr : float
            The learning rate, which is fixed for the life of the table.
        init : {"normal", "zeros"}
            Whether the weights start as standard normal values or as zeros.
        seed : int
            Decides the initial values, together with ``dim``. They do not depend on ``shards``.
        client : Client, cluster, address or scheduler file, optional
            By default the current client, then ``DASK_SCHEDULER_ADDRESS``.
        overwrite : bool
            Replace any table of this name, once the new one is complete.
        """
        settings = Settings(
            whole_number("rows", rows, 1),
            whole_number("dim", dim, 1),
            one_of("optimizer", optimizer, PLANES),
            positive_number("lr", lr, or_zero=True),
        )
        one_of("init", init, ("normal", "zeros"))
        draw = {"method": "draw", "seed": whole_number("seed", seed, 0)}
        with _actors.building(_client_for(name, client), name, shards, overwrite) as build:
            build.allocate(settings, _checkpoint.stamp_from([*astuple(settings), init, draw]))
            if init == "normal":
                pieces = settings.pieces(len(build.actors.keys))
                jobs = [(i, {**draw, "start": start, "stop": stop}) for i, start, stop in pieces]
                build.actors.run_jobs(jobs)
            return cls(build.publish(settings), build.client)

    @classmethod
    def open(cls, name: str, *, client: ClientLike = None) -> ShardedTable:
        """Return the table called ``name``."""
        client = _client_for(name, client)
        return cls(_actors.require(client, name), client)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        name: str,
        *,
        shards: int | None = None,
        client: ClientLike = None,
        overwrite: bool = False,
        storage_options: Mapping[str, object] | None = None,
    ) -> ShardedTable:
        """Restore what `save` wrote, bit for bit, onto any number of shards.

        A missing, partial or damaged save raises `DataUnavailableError` naming the file, and
        changes nothing on the cluster.

        Parameters
        ----------
        path : path or fsspec URL
            The folder that was saved to. Every worker must be able to read it.
        name, shards, client, overwrite
            As for `create`.
        storage_options : dict, optional
            Options for fsspec's filesystem, such as credentials.
        """
        store = _checkpoint.store_at(path, storage_options)
        with (
            hiding_secrets(*store),
            _actors.building(_client_for(name, client), name, shards, overwrite) as build,
        ):
            settings, pieces, stamp = _checkpoint.read_manifest(build.actors, store)
            build.allocate(settings, stamp)
            _checkpoint.restore(build.actors, settings, store, pieces)
            return cls(build.publish(settings), build.client)

    @property
    def name(self) -> str:
        """The name that `open` finds it by."""
        return self._entry.name

    @property
    def shape(self) -> tuple[int, int]:
        """The number of rows, and the length of each."""
        return self._entry.settings.rows, self._entry.settings.dim

    @property
    def shards(self) -> int:
        """The number of ranges of rows that the workers hold."""
        return len(self._entry.keys)

    def pull(self, ids: ArrayLike) -> Any:
        """Return a copy of the rows, shaped ``(*ids.shape, dim)``.

        A tensor of ids gives a tensor on the same device, and anything else a NumPy array.
        """
        rows, dim = self.shape
        wanted = _layout.as_ids(ids, rows)
        distinct, inverse = np.unique(wanted.reshape(-1), return_inverse=True)
        parts = dict(_layout.split(distinct, self._bounds))
        with self._connected() as actors:
            replies = actors.call(
                {shard: {"method": "pull", "ids": distinct[at]} for shard, at in parts.items()}
            )
        found = np.concatenate([np.empty((0, dim), np.float32), *(replies[s] for s in parts)])
        result = found.take(inverse, axis=0).reshape(*wanted.shape, dim)
        if _layout.is_tensor(ids):
            return sys.modules["torch"].from_numpy(result).to(ids.device)
        return result

    def push(self, ids: ArrayLike, gradients: ArrayLike) -> None:
        """Take one optimiser step on the rows, and return when every shard has taken it.

        ``gradients`` is shaped ``(*ids.shape, dim)``, and those of a repeated id are summed first.
        Bad input changes nothing. A push is never applied twice: if a shard fails, the error says
        which shards took the step.
        """
        rows, dim = self.shape
        given = _layout.as_ids(ids, rows)
        flat = _layout.as_gradients(gradients, (*given.shape, dim))
        distinct, totals = _layout.sum_repeats(given.reshape(-1), flat)
        push = {"method": "push", "token": self._actors.new_token()}
        requests = {
            shard: {**push, "ids": distinct[at], "gradients": totals[at]}
            for shard, at in _layout.split(distinct, self._bounds)
        }
        with self._connected() as actors:
            outcomes = actors.attempt(requests, repeatable=False)
            if error := _actors.worst_error(outcomes.values()):
                done = sorted(shard for shard, outcome in outcomes.items() if outcome is None)
                is_lost = isinstance(error, _actors.ShardLost)
                kind = _actors.ShardLost if is_lost else DataUnavailableError
                raise kind(
                    f"This push was applied on shards {done}, and may or may not have been on "
                    f"shards {sorted(outcomes.keys() - done)}, so do not repeat it. {error}"
                ) from None

    def save(
        self, path: str | os.PathLike[str], *, storage_options: Mapping[str, object] | None = None
    ) -> None:
        """Have the workers write the rows and the optimiser's state to a folder or fsspec URL.

        An earlier save there stays whole until this one is complete. Pushes may go on meanwhile,
        but then different rows are saved at different moments. ``storage_options`` are passed to
        fsspec's filesystem.
        """
        store = _checkpoint.store_at(path, storage_options)
        with hiding_secrets(*store), self._connected() as actors:
            _checkpoint.save(actors, self._entry.settings, store)

    def to_dask_array(self) -> da.Array:
        """Return the weights as a lazy array, which reads them when it is computed."""
        name, timeout = f"table-rows-{uuid.uuid4().hex}", _config.seconds("timeout")
        read, graph, sizes = _shipping.ByValue(read_chunk), {}, []
        with self._connected() as actors:
            actors.call(actors.to_all(method="read", start=0, stop=0))  # report a loss now
        for index, (shard, start, stop) in enumerate(self._entry.settings.pieces(self.shards)):
            where = actors.link.endpoint.address, actors.keys[shard]
            failure = actors.failure_message(shard, "its chunk of to_dask_array failed")
            graph[name, index, 0] = Task(
                (name, index, 0), read, *where, start, stop, timeout, failure
            )
            sizes.append(stop - start)
        return da.Array(graph, name, (tuple(sizes), (self.shape[1],)), np.float32)

    def drop(self) -> None:
        """Delete the table for every handle, and free its name. Safe to repeat."""
        _actors.remove(self._client(), self._entry)

    def __repr__(self) -> str:
        settings = self._entry.settings
        return (
            f"ShardedTable({self.name!r}, rows={settings.rows}, dim={settings.dim}, "
            f"shards={self.shards}, optimizer={settings.optimizer!r}, lr={settings.lr})"
        )

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_given_client": None}

    def _stamp(self) -> int:
        with self._connected() as actors:
            return _checkpoint.stamp(actors)

    def _client(self) -> Client:
        """Return a client for the table's name. Its rows need none."""
        given, address = self._given_client, self._actors.link.endpoint.address
        is_running = given and given.status == "running"
        return require_client(given if is_running else address, f"Table {self.name!r}")

    @contextlib.contextmanager
    def _connected(self) -> Iterator[Actors]:
        """Give the shards, and tell a dropped table from a lost one."""
        try:
            yield self._actors
        except _actors.ShardLost as loss:
            if _actors.find(self._client(), self.name) == self._entry:
                raise DataUnavailableError(str(loss)) from None
            raise NameNotFoundError(
                f"Table {self.name!r} was dropped or replaced after it was opened. "
                "Get a new handle from ShardedTable.open, create or load."
            ) from None


def _client_for(name: str, client: ClientLike) -> Client:
    check_name(name)
    client = require_client(client, f"Table {name!r}")
    require_cluster(client)
    return client
