"""A table as a layer of a model."""

from __future__ import annotations

import functools
from typing import Any, Self

import torch
from torch.autograd.function import once_differentiable

from dask_torch_data._arguments import positive_number
from dask_torch_data.embedding._table import ShardedTable


class ShardedEmbedding(torch.nn.Module):
    """Like ``nn.Embedding``, with the weights and their optimiser in a `ShardedTable`.

    ``forward`` pulls rows, and ``backward`` pushes their gradients, once for all of this module's
    lookups that it passes through. The module has no parameters, so DDP, the dense optimiser and
    ``state_dict`` leave it alone. Ranks do not wait for each other: each push is a step of its own.

    Parameters
    ----------
    table : ShardedTable
        The table that holds the weights.
    gradient_scale : float
        Multiplies the gradients before they are pushed. The ranks' pushes add up, whereas DDP
        averages, so ``1 / world_size`` puts the table on the dense parameters' scale.
    """

    def __init__(self, table: ShardedTable, *, gradient_scale: float = 1.0) -> None:
        if not isinstance(table, ShardedTable):
            raise TypeError(
                f"table must be a ShardedTable, but it is {table!r}. "
                "Get one from ShardedTable.create, open or load."
            )
        super().__init__()
        self._table = table
        self._scale = positive_number("gradient_scale", gradient_scale)
        self._weight = _placeholder_weight(table, self._scale)

    @property
    def table(self) -> ShardedTable:
        return self._table

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """Return float32 rows, shaped ``(*ids.shape, dim)``, on the device of ``ids``."""
        return _Lookup.apply(self._weight, torch.as_tensor(ids), self._table)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze the table for this module, or let it train again."""
        self._weight.requires_grad_(requires_grad)
        return self

    def extra_repr(self) -> str:
        return repr(self._table)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_weight": self._weight.requires_grad}

    def __setstate__(self, state: dict[str, Any]) -> None:
        weight = _placeholder_weight(state["_table"], state["_scale"]).requires_grad_(
            state["_weight"]
        )
        super().__setstate__({**state, "_weight": weight})


def _placeholder_weight(table: ShardedTable, scale: float) -> torch.Tensor:
    """Return a leaf of the table's shape that takes no memory, and pushes its gradient.

    Autograd sums the sparse gradients of all lookups into it, as it would for a real weight.
    Adagrad needs that: two steps on parts of a gradient are not one step on the whole.
    """
    weight = torch.zeros((), dtype=torch.float32, device="cpu").expand(table.shape)
    weight.requires_grad_()
    weight.register_post_accumulate_grad_hook(functools.partial(_push, table, scale))
    return weight


def _push(table: ShardedTable, scale: float, weight: torch.Tensor) -> None:
    gradient, weight.grad = weight.grad, None
    if gradient is not None:
        gradient = gradient.coalesce()
        table.push(gradient.indices()[0], gradient.values() * scale)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, ids: torch.Tensor, table: ShardedTable) -> Any:
        rows = table.pull(ids)
        ctx.ids = ids.to("cpu", torch.int64, copy=True).reshape(1, -1)
        ctx.shape = weight.shape
        return rows

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        values = gradient.cpu().reshape(-1, ctx.shape[1]).contiguous()
        sparse = torch.sparse_coo_tensor(ctx.ids, values, ctx.shape, check_invariants=False)
        return sparse, None, None
