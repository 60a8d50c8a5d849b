"""Sums and means of metrics over all ranks."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from dask_torch_data._arguments import positive_number, whole_number
from dask_torch_data.training._ranks import checked_on_all_ranks, in_process_group

# An integer travels as two float64, its high and low 32 bits. Their sums are exact on up to 2**21
# ranks, so integers can share one collective with floats.
_LOW_BITS = 32


def reduce_dict(
    values: Mapping[Any, Any],
    *,
    average: bool = True,
    dst: int | None = None,
    weight: float = 1.0,
    group: dist.ProcessGroup | None = None,
) -> dict[Any, Any] | None:
    """Return the mean or the sum of each value over all ranks.

    Every rank must call this with the same keys, in any order; otherwise every rank raises. The
    inputs are left alone, and the results are detached. Without a process group, the results are
    copies of the values.

    With NCCL, the ranks communicate on the GPU that the values are on. If none is on a GPU, call
    ``torch.cuda.set_device`` first, or pass ``device_id`` to ``init_process_group``.

    Parameters
    ----------
    values : mapping
        Real tensors, NumPy values or numbers. Each result is of its value's kind and device.
    average : bool
        Whether to take the mean. Otherwise take the plain sum, which is exact for integers.
    dst : int, optional
        The global rank that gets the result. The others get ``None``.
    weight : float
        This rank's weight in the mean, usually its number of samples. With 0, its values are
        ignored, NaN included.
    group : ProcessGroup, optional
        The ranks that take part. By default, all of them.
    """
    given = values.values() if isinstance(values, Mapping) else ()
    with checked_on_all_ranks("reduce_dict", group, given) as arguments:
        if not isinstance(values, Mapping):
            raise TypeError(f"values must be a mapping, but it is {values!r}. Pass a dict.")
        weight = positive_number("weight", weight, or_zero=True)
        dst = _checked_destination(dst, group)
        arrays = {key: _as_array(key, values[key]) for key in sorted(values, key=repr)}
        arguments.weight = weight if average else 1.0
        arguments.entries = [f"{key!r} of shape {array.shape}" for key, array in arrays.items()]
        arguments.entries += [f"average={bool(average)}", f"dst={dst}"]
    if not in_process_group():
        return {key: _copy(value) for key, value in values.items()}
    if not arrays:
        return {} if dst in (None, dist.get_rank()) else None

    parts = [_encode(array, weight if average else None) for array in arrays.values()]
    buffer = torch.from_numpy(np.concatenate(parts)).to(arguments.device)
    dist.all_reduce(buffer, group=group)
    if dst not in (None, dist.get_rank()):
        return None

    sums = np.split(buffer.numpy(force=True), np.cumsum([len(part) for part in parts[:-1]]))
    divisor = arguments.total_weight if average else None
    totals = {key: _decode(part, divisor) for key, part in zip(arrays, sums, strict=True)}
    return {key: _like(value, totals[key]) for key, value in values.items()}


def _checked_destination(dst: Any, group: Any) -> int | None:
    if dst is None:
        return None
    ranks = dist.get_process_group_ranks(group or dist.group.WORLD) if in_process_group() else [0]
    if (rank := whole_number("dst", dst, 0)) not in ranks:
        raise ValueError(
            f"dst must be one of the ranks {ranks}, but it is {dst}. Pass one, or None."
        )
    return rank


def _as_array(key: Any, value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        array = (value.double() if value.is_floating_point() else value).numpy(force=True)
    else:
        array = np.asarray(
            value if isinstance(value, int | float | np.ndarray | np.generic) else None
        )
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"Values must be real tensors or numbers of at most 64 bits, but {key!r} is {value!r}. "
            "Convert it, or leave it out."
        )
    return array


def _encode(array: np.ndarray, weight: float | None) -> np.ndarray:
    """Return a flag for floats, then two halves that add up to the (weighted) values."""
    flat = array.reshape(-1)
    if weight is None and array.dtype.kind != "f":
        whole = flat if array.dtype == np.uint64 else flat.astype(np.int64)
        low = whole & ((1 << _LOW_BITS) - 1)
        return np.concatenate([[0], whole - low, low], dtype=np.float64)
    zeros = np.zeros(len(flat))
    scaled = zeros if weight == 0 else flat.astype(np.float64) * (weight or 1.0)
    return np.concatenate([[1], scaled, zeros])


def _decode(part: np.ndarray, divisor: float | None) -> np.ndarray:
    """Return float64 if any rank had floats, else Python integers, which cannot overflow."""
    high, low = np.split(part[1:], 2)
    if part[0]:
        return (high + low) / (divisor or 1.0)
    return np.array([int(a) + int(b) for a, b in zip(high, low, strict=True)], object)


def _like(value: Any, total: np.ndarray) -> Any:
    if not isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return total.item()
    total = total.astype(np.int64 if total.dtype == object else np.float64).reshape(value.shape)
    if isinstance(value, torch.Tensor):
        dtype = value.dtype if value.is_floating_point() else None
        return torch.from_numpy(total).to(device=value.device, dtype=dtype)
    total = total.astype(value.dtype) if value.dtype.kind == "f" else total
    return total if isinstance(value, np.ndarray) else total[()]


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else copy.copy(value)
