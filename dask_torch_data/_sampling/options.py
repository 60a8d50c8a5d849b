"""A sampler's arguments, checked and turned into a mode and a rank."""

from __future__ import annotations

import math
import os
import sys
from typing import Any

import dask
import numpy as np
from dask.utils import format_bytes, parse_bytes
from distributed.system import MEMORY_LIMIT

from dask_torch_data._arguments import whole_number
from dask_torch_data._dataset import DaskDataset
from dask_torch_data._graph.recipe import is_array
from dask_torch_data._order.blocks import Blocks
from dask_torch_data._order.modes import Mode, Sequential, Stateless, TorchShuffle
from dask_torch_data._order.weighted import Weighted, check_shape
from dask_torch_data._sampling.agreement import rank_and_size
from dask_torch_data._sampling.checks import is_dataset
from dask_torch_data._sampling.datasets import block_layout, readers_of

DEFAULT_POOL_BYTES = 2**30  # it decides the order, so it is not configurable and never changes
_MOST_RANKS = 2**31 - 1  # the limit of a torch process group


def choose_mode(
    dataset: Any, shuffle: bool | str, weights: Any, epoch_size: Any, pool_bytes: Any
) -> Mode:
    """Return the mode that the options describe."""
    if not is_dataset(dataset):
        raise TypeError(
            f"A sampler needs a dataset with a length, but got a {type(dataset).__name__}. "
            "Pass a map-style dataset, such as DaskDataset(name)."
        )
    if shuffle not in (True, False, "stateless", "block"):
        raise ValueError(
            f"shuffle must be True, False, 'stateless' or 'block', but it is {shuffle!r}."
        )
    if pool_bytes is not None and shuffle != "block":
        raise ValueError(
            f"pool_bytes applies only to shuffle='block', but shuffle={shuffle!r}. "
            "Pass shuffle='block', or leave pool_bytes out."
        )
    if weights is not None and shuffle in (False, "stateless", "block"):
        raise ValueError(
            f"weights draw rows in a random order of their own, but shuffle={shuffle!r} asks for "
            "another. Leave out either shuffle or weights."
        )
    if epoch_size is not None and weights is None:
        raise ValueError(
            f"epoch_size is the number of weighted draws, but epoch_size={epoch_size!r} came with "
            "no weights. Pass weights (all ones for even draws), or leave epoch_size out."
        )

    if shuffle == "block":
        pool = _pool_bytes(pool_bytes)
        return Blocks(*block_layout(dataset, pool), pool)
    rows = len(dataset)
    if weights is not None:
        size = (
            rows if epoch_size is None else whole_number("epoch_size", epoch_size, 1, sys.maxsize)
        )
        return Weighted(_load_vector(weights, dataset), rows, size)
    if shuffle == "stateless":
        return Stateless(rows)
    return _if_it_fits(TorchShuffle(rows)) if shuffle else Sequential(rows)


def _load_vector(source: Any, dataset: Any) -> np.ndarray:
    """Return all values of an array, a Dask collection, or a name on the dataset's cluster."""
    if isinstance(source, range):
        check_shape((len(source),), len(dataset))
    elif is_array(source) and not math.isnan(source.size):  # before it is computed
        check_shape(source.shape, len(dataset))
    if not isinstance(source, str) and not dask.is_dask_collection(source):
        return source.numpy(force=True) if hasattr(source, "is_cuda") else np.asanyarray(source)
    addresses = (reader.rows.scheduler_address for reader in readers_of(dataset))
    address = next(filter(None, addresses), None)
    with DaskDataset(source, client=address, persist=True) as values:
        return np.asarray(values[:][0])


def _pool_bytes(value: Any) -> int:
    if value is None:
        return DEFAULT_POOL_BYTES
    if isinstance(value, str | float):
        try:
            value = parse_bytes(value)
        except (ValueError, OverflowError):
            raise ValueError(
                f"pool_bytes must be a size, but it is {value!r}. "
                "Pass a number of bytes, or a string such as '512MB'."
            ) from None
    return whole_number("pool_bytes", value, 1)


def _if_it_fits(mode: TorchShuffle) -> TorchShuffle:
    local_ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    needed = mode.size * mode.dtype.itemsize * (int(local_ranks) if local_ranks.isdecimal() else 1)
    if needed > MEMORY_LIMIT // 2:
        raise ValueError(
            f"shuffle=True keeps a whole permutation on every rank, but for {mode.size:,} rows "
            f"that takes {format_bytes(needed)}, over half of this machine's "
            f"{format_bytes(MEMORY_LIMIT)}. Pass shuffle='stateless', which needs no memory."
        )
    return mode


def find_rank(rank: int | None, ranks: int | None) -> tuple[int, int]:
    """Fill in what is not given: from the process group, else the environment, else 0 of 1."""
    remedy = "Ranks count from 0, and num_replicas is their number over all machines."
    if rank is None or ranks is None:
        remedy = "Pass both rank and num_replicas, or neither."
        found_rank, found_ranks = (0, 1) if ranks == 1 else rank_and_size()
        rank = found_rank if rank is None else rank
        ranks = found_ranks if ranks is None else ranks
    whole_number("num_replicas", ranks, 1, _MOST_RANKS)
    if not 0 <= rank < ranks:
        raise ValueError(
            f"rank must be in the interval [0, {ranks - 1}] for num_replicas={ranks}, but it is "
            f"{rank}. {remedy}"
        )
    return rank, ranks
