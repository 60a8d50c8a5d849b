"""Federated averaging."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from dask_torch_data._arguments import positive_number
from dask_torch_data.training._ranks import checked_on_all_ranks, in_process_group

_BUCKET_VALUES = 1 << 22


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
    with checked_on_all_ranks("average_parameters", group, given) as arguments:
        arguments.weight = positive_number("weight", weight, or_zero=True)
        named = _named_tensors(module)
        arguments.entries = [f"{name!r}: {t.dtype} {tuple(t.shape)}" for name, t in named.items()]
    if not in_process_group():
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


def _named_tensors(module: Any) -> dict[str, torch.Tensor]:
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


def _mean(values: torch.Tensor, share: float, group: Any) -> torch.Tensor:
    values = values.mul_(share) if share else values.zero_()  # 0 times NaN would be NaN
    dist.all_reduce(values, group=group)
    return values


def _assign(bucket: list[torch.Tensor], values: torch.Tensor) -> None:
    for tensor, part in zip(bucket, values.split([t.numel() for t in bucket]), strict=True):
        mean = part.view(tensor.shape).to(tensor)
        if not torch.equal(tensor, mean):  # a constant may be an expanded view, which is read-only
            tensor.copy_(mean)
