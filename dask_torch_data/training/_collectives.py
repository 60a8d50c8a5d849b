"""Sums and means of metrics, and federated averages, over ranks that are checked to agree."""

from __future__ import annotations

import contextlib
import copy
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar, overload

import numpy as np
import torch
import torch.distributed as dist

from dask_torch_data._arguments import positive_number, whole_number
from dask_torch_data._compat.torch import has_group

K = TypeVar("K")

# An integer travels as two float64, its high and low 32 bits. Their sums are exact on up to 2**21
# ranks, so integers can share one collective with floats.
_LOW_BITS = 32

_BUCKET_VALUES = 1 << 22


@overload
def reduce_dict(
    values: Mapping[K, object],
    *,
    average: bool = ...,
    dst: None = ...,
    weight: float = ...,
    group: dist.ProcessGroup | None = ...,
) -> dict[K, Any]: ...
@overload
def reduce_dict(
    values: Mapping[K, object],
    *,
    average: bool = ...,
    dst: int | None,
    weight: float = ...,
    group: dist.ProcessGroup | None = ...,
) -> dict[K, Any] | None: ...
def reduce_dict(
    values: Mapping[K, object],
    *,
    average: bool = True,
    dst: int | None = None,
    weight: float = 1.0,
    group: dist.ProcessGroup | None = None,
) -> dict[K, Any] | None:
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
    with _checked_on_all_ranks("reduce_dict", group, given) as arguments:
        if not isinstance(values, Mapping):
            raise TypeError(f"values must be a mapping, but it is {values!r}. Pass a dict.")
        weight = positive_number("weight", weight, or_zero=True)
        dst = _checked_destination(dst, group)
        arrays = {key: _as_array(key, values[key]) for key in sorted(values, key=repr)}
        arguments.weight = weight if average else 1.0
        arguments.entries = [f"{key!r} of shape {array.shape}" for key, array in arrays.items()]
        arguments.entries += [f"average={bool(average)}", f"dst={dst}"]
    if not has_group():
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


def _checked_destination(dst: object, group: dist.ProcessGroup | None) -> int | None:
    if dst is None:
        return None
    ranks = dist.get_process_group_ranks(group or dist.group.WORLD) if has_group() else [0]
    if (rank := whole_number("dst", dst, 0)) not in ranks:
        raise ValueError(
            f"dst must be one of the ranks {ranks}, but it is {dst}. Pass one, or None."
        )
    return rank


def _as_array(key: object, value: object) -> np.ndarray:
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


def _like(value: object, total: np.ndarray) -> object:
    if not isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return total.item()
    total = total.astype(np.int64 if total.dtype == object else np.float64).reshape(value.shape)
    if isinstance(value, torch.Tensor):
        dtype = value.dtype if value.is_floating_point() else None
        return torch.from_numpy(total).to(device=value.device, dtype=dtype)
    total = total.astype(value.dtype) if value.dtype.kind == "f" else total
    return total if isinstance(value, np.ndarray) else total[()]


def _copy(value: object) -> object:
    return value.detach().clone() if isinstance(value, torch.Tensor) else copy.copy(value)


@torch.no_grad()
def average_parameters(
    module: torch.nn.Module, *, weight: float = 1.0, group: dist.ProcessGroup | None = None
) -> None:
    """Replace the module's parameters and buffers, in place, by their mean over all ranks.

    Integer buffers get the rounded mean. Gradients and the optimiser's state are left alone. If the
    ranks' modules differ in names, shapes or dtypes, every rank raises and nothing changes. Without
    a process group this does nothing. With NCCL, the ranks communicate on the module's GPU.

    Parameters
    ----------
    module : torch.nn.Module
        This rank's model.
    weight : float
        This rank's number of samples. With 0, it receives the mean and adds nothing to it.
    group : ProcessGroup, optional
        The ranks that take part. By default, all of them.
    """
    is_module = isinstance(module, torch.nn.Module)
    given = itertools.chain(module.parameters(), module.buffers()) if is_module else ()
    with _checked_on_all_ranks("average_parameters", group, given) as arguments:
        arguments.weight = positive_number("weight", weight, or_zero=True)
        named = _named_tensors(module)
        arguments.entries = [f"{name!r}: {t.dtype} {tuple(t.shape)}" for name, t in named.items()]
    if not has_group():
        return

    share, device = arguments.weight / arguments.total_weight, arguments.device
    tensors = [torch.view_as_real(t) if t.is_complex() else t for t in named.values()]
    for bucket in _buckets([t for t in tensors if t.is_floating_point()]):
        _assign(bucket, _mean(_flatten(bucket, device, torch.float64), share, group))
    for bucket in _buckets([t for t in tensors if not t.is_floating_point()]):
        # Only the excess over the least value is averaged: float64 would round large constants.
        values = _flatten(bucket, device, torch.int64)
        least = values.clone()
        dist.all_reduce(least, dist.ReduceOp.MIN, group=group)
        _assign(bucket, least + _mean((values - least).double(), share, group).round().long())


def _named_tensors(module: object) -> dict[str, torch.Tensor]:
    if not isinstance(module, torch.nn.Module):
        raise TypeError(
            f"module must be a torch.nn.Module, but it is a {type(module).__name__}. "
            "Pass the model itself."
        )
    named = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    for name, tensor in named.items():
        if tensor.layout != torch.strided:
            raise TypeError(
                f"Only dense tensors can be averaged, but {name!r} is {tensor.layout}. "
                "Average the submodules that do not hold it."
            )
    return dict(sorted(named.items()))


def _buckets(tensors: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Group tensors, so that neither the number of collectives nor the scratch memory is large."""
    bucket, size = [], 0
    for tensor in tensors:
        bucket.append(tensor)
        size += tensor.numel()
        if size >= _BUCKET_VALUES:
            yield bucket
            bucket, size = [], 0
    if size:
        yield bucket


def _flatten(
    bucket: list[torch.Tensor], device: torch.device | None, dtype: torch.dtype
) -> torch.Tensor:
    return torch.cat([tensor.to(device).to(dtype).reshape(-1) for tensor in bucket])


def _mean(values: torch.Tensor, share: float, group: dist.ProcessGroup | None) -> torch.Tensor:
    values = values.mul_(share) if share else values.zero_()  # 0 times NaN would be NaN
    dist.all_reduce(values, group=group)
    return values


def _assign(bucket: list[torch.Tensor], values: torch.Tensor) -> None:
    for tensor, part in zip(bucket, values.split([t.numel() for t in bucket]), strict=True):
        mean = part.view(tensor.shape).to(tensor)
        if not torch.equal(tensor, mean):  # a constant may be an expanded view, which is read-only
            tensor.copy_(mean)


def _device_for(group: dist.ProcessGroup | None, values: Iterable[object]) -> torch.device:
    """Return a device that the group's backend takes tensors from, the CPU if possible.

    Otherwise it is the device that the group is bound to, or that of the first suitable tensor
    among ``values``. Torch's current device comes last, since it is GPU 0 unless a rank has set it.
    """
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    if "cpu" in kinds:
        return torch.device("cpu")
    group = group or dist.group.WORLD
    bound = group.bound_device_id if group else None
    devices = (value.device for value in values if isinstance(value, torch.Tensor))
    return bound or next((one for one in devices if one.type in kinds), torch.device(kinds[0]))


@dataclass
class _Arguments:
    """One rank's arguments to a collective."""

    entries: list[str] = field(default_factory=list)  # must be the same on all ranks
    weight: float = 1.0
    total_weight: float = 1.0  # over all ranks, known once they agree
    device: torch.device | None = None  # for the collective's tensors, if there is a process group


@contextlib.contextmanager
def _checked_on_all_ranks(
    caller: str, group: dist.ProcessGroup | None, values: Iterable[object]
) -> Iterator[_Arguments]:
    """Check and record the arguments in this block. Then all ranks go on, or all raise.

    A rank that raised on its own would leave the others waiting for it. The ranks
    communicate on the device of ``values``: see `_device_for`.
    """
    arguments = _Arguments()
    if not has_group():
        yield arguments
        arguments.total_weight = arguments.weight
    elif dist.get_rank(group) < 0:
        raise ValueError(
            f"{caller} must be called only by the ranks in group, but rank {dist.get_rank()} is "
            "not one of them. Skip the call on this rank."
        )
    else:
        arguments.device = device = _device_for(group, values)
        try:
            yield arguments
        except Exception as error:
            _compare(caller, _Arguments([f"failed: {error}"], device=device), group, failed=True)
            raise
        if difference := _compare(caller, arguments, group, failed=False):
            raise ValueError(difference)
    if arguments.total_weight == 0:
        raise ValueError(
            f"{caller} needs a weight above 0 on some rank, but all weights are 0. "
            "Pass each rank's number of samples."
        )


def _compare(
    caller: str, arguments: _Arguments, group: dist.ProcessGroup | None, *, failed: bool
) -> str | None:
    """Set the total weight, and say how the ranks differ if they do."""
    digest = hashlib.sha256(repr(arguments.entries).encode()).digest()
    fingerprint = int.from_bytes(digest[:6])  # 48 bits are exact in a float64
    device = arguments.device
    mine = torch.tensor([fingerprint, arguments.weight], dtype=torch.float64, device=device)
    fingerprints, weights = _gather(mine, group).T.tolist()
    arguments.total_weight = sum(weights)
    if len(set(fingerprints)) == 1:
        return None

    reports = _gather_objects((dist.get_rank(), failed, arguments.entries), device, group)
    for rank, has_failed, entries in reports:
        if has_failed:
            return f"{caller} on rank {rank} {entries[0]}"
    rank, _, theirs = next(report for report in reports if report[2] != arguments.entries)
    return (
        f"{caller} needs the same names, shapes and options on every rank, but only rank "
        f"{dist.get_rank()} has {_only(arguments.entries, theirs)} and only rank {rank} has "
        f"{_only(theirs, arguments.entries)}. Make the same call on all ranks."
    )


def _gather(mine: torch.Tensor, group: dist.ProcessGroup | None) -> torch.Tensor:
    gathered = [torch.empty_like(mine) for _ in range(dist.get_world_size(group))]
    dist.all_gather(gathered, mine, group=group)
    return torch.stack(gathered)


def _gather_objects(
    mine: object, device: torch.device | None, group: dist.ProcessGroup | None
) -> list[Any]:
    """Like torch's ``all_gather_object``, which always uses the current device."""
    text = json.dumps(mine).encode()
    longest = int(_gather(torch.tensor([len(text)], device=device), group).max())
    padded = torch.tensor(list(text.ljust(longest)), dtype=torch.uint8, device=device)
    return [json.loads(bytes(row)) for row in _gather(padded, group).tolist()]


def _only(entries: list[str], others: list[str]) -> str:
    return f"[{', '.join(sorted(set(entries) - set(others))[:10])}]"
