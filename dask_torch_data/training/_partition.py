"""Splits rows among the participants of federated training."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import dask
import numpy as np
import torch

from dask_torch_data._arguments import one_of, positive_number, whole_number
from dask_torch_data._catalog import named_array, named_series
from dask_torch_data._cluster import bounded
from dask_torch_data._cluster.client import ClientLike, find_client
from dask_torch_data._sources.alike import check_row_values

if TYPE_CHECKING:
    from dask_torch_data._samplers.options import Vector


def partition(
    labels: Vector,
    parts: int,
    *,
    scheme: str = "iid",
    seed: int = 0,
    alpha: float = 0.5,
    shards_per_part: int = 2,
    client: ClientLike = None,
) -> list[np.ndarray]:
    """Split the rows into ``parts`` sorted int64 index arrays, for ``Subset``.

    The parts are disjoint, cover every row and are never empty. The same arguments give the same
    parts, so each rank can call this and take its own.

    Parameters
    ----------
    labels : array-like, Dask array or Series, or the name of one
        One class for each row.
    parts : int
        The number of participants.
    scheme : {"iid", "shards", "dirichlet"}
        ``"iid"`` deals the rows out at random. ``"shards"`` sorts them by label, cuts them into
        equal shards, and gives each part ``shards_per_part`` of those. ``"dirichlet"`` divides each
        class in proportions drawn with concentration ``alpha``.
    seed : int
        Decides the split. Pass the same on every rank.
    alpha : float
        For ``"dirichlet"``. The smaller it is, the more skewed the parts are.
    shards_per_part : int
        For ``"shards"``. The smaller it is, the fewer classes each part has.
    client : Client, cluster, address or scheduler file, optional
        The cluster that has the labels. By default the current client, then Dask's configuration.
    """
    parts = whole_number("parts", parts, 1)
    one_of("scheme", scheme, ("iid", "shards", "dirichlet"))
    generator = np.random.default_rng(whole_number("seed", seed, 0))
    alpha = positive_number("alpha", alpha)
    shards_per_part = whole_number("shards_per_part", shards_per_part, 1)
    labels = _read(labels, client, needs_order=scheme != "iid")
    if len(labels) < parts:
        raise ValueError(
            f"Every part needs a row, but parts={parts} and there are {len(labels)} rows. "
            "Ask for fewer parts."
        )

    rows = generator.permutation(len(labels))
    if scheme == "iid":
        groups = np.array_split(rows, parts)
    else:
        classes = _class_numbers(labels)
        by_class = rows[np.argsort(classes[rows], kind="stable")]
        if scheme == "shards":
            groups = _assign_shards(by_class, parts, shards_per_part, generator)
        else:
            groups = _draw_shares(by_class, np.bincount(classes), parts, alpha, generator)
    return [np.sort(group).astype(np.int64, copy=False) for group in groups]


def _read(labels: Any, client: ClientLike, *, needs_order: bool) -> np.ndarray:
    if isinstance(labels, str):
        try:
            labels = named_array(labels, client=client)
        except TypeError:  # not an array
            labels = named_series(labels, client=client)
    if dask.is_dask_collection(labels):
        with bounded.computing(find_client(client)):
            if needs_order:
                check_row_values(labels, "labels")
            labels = labels.compute()
    return labels.numpy(force=True) if isinstance(labels, torch.Tensor) else np.atleast_1d(labels)


def _class_numbers(labels: np.ndarray) -> np.ndarray:
    if labels.size != len(labels):
        raise ValueError(
            f"labels must hold one class for each row, but their shape is {labels.shape}. "
            "For one-hot labels, pass labels.argmax(axis=1)."
        )
    try:
        return np.unique(labels.reshape(-1), return_inverse=True)[1]
    except TypeError as error:
        raise TypeError(
            f"labels must be sortable, but these are not ({error}). Fill in any missing ones."
        ) from error


def _assign_shards(
    by_class: np.ndarray, parts: int, each: int, generator: np.random.Generator
) -> list[np.ndarray]:
    if len(by_class) < parts * each:
        raise ValueError(
            f"Every shard needs a row, but {parts} parts of {each} shards share {len(by_class)} "
            f"rows. Pass shards_per_part={len(by_class) // parts} or less."
        )
    shards = np.array_split(by_class, parts * each)
    assignments = generator.permutation(len(shards)).reshape(parts, each)
    return [np.concatenate([shards[i] for i in own]) for own in assignments]


def _draw_shares(
    by_class: np.ndarray,
    class_sizes: np.ndarray,
    parts: int,
    alpha: float,
    generator: np.random.Generator,
) -> list[np.ndarray]:
    shares = generator.dirichlet(np.full(parts, alpha), len(class_sizes))
    counts = generator.multinomial(class_sizes, shares)
    sizes = counts.sum(axis=0)
    # Drawing again until no part is empty might never end, so the largest part gives up a row.
    for empty in np.flatnonzero(sizes == 0):
        donor = sizes.argmax()
        counts[counts[:, donor].argmax(), [donor, empty]] += [-1, 1]
        sizes[[donor, empty]] += [-1, 1]
    owners = np.repeat(np.tile(np.arange(parts), len(class_sizes)), counts.reshape(-1))
    return np.split(by_class[np.argsort(owners, kind="stable")], np.cumsum(sizes[:-1]))
