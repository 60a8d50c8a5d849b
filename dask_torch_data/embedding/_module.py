"""A table as a layer of a model."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from dask_torch_data._arguments import positive_number
from dask_torch_data._compat.torch import running_scaler, watch_scalers
from dask_torch_data._errors import DaskTorchDataError
from dask_torch_data.embedding._table import ShardedTable

_NO_STAMP = -1  # which no table has


class ShardedEmbedding(torch.nn.Module):
    """Like ``nn.Embedding``, with the weights and their optimiser in a `ShardedTable`.

    ``forward`` pulls rows, and ``backward`` pushes their gradients, once for all of this module's
    lookups that it passes through. A ``GradScaler``'s scale is taken out first. Ranks do not wait
    for each other: each push is a step of its own.

    The only parameter, ``stand_in``, is one unused number. Freezing it freezes the table for this
    module. ``state_dict`` holds no rows, so ``load_state_dict`` raises unless the table has the
    rows that it had when the state was made.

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
        self.stand_in = torch.nn.Parameter(torch.zeros(1))

    @property
    def table(self) -> ShardedTable:
        return self._table

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """Return float32 rows, shaped ``(*ids.shape, dim)``, on the device of ``ids``."""
        if not self.stand_in.requires_grad:
            return self._table.pull(torch.as_tensor(ids))
        watch_scalers()
        return _Lookup.apply(self._weight, self.stand_in, torch.as_tensor(ids), self._table)

    def get_extra_state(self) -> torch.Tensor:
        """Return the stamp of the table's present rows, for ``state_dict``."""
        try:
            return torch.tensor(self._table._stamp(), device="cpu")
        except DaskTorchDataError:  # the rest of the model can still be saved
            return torch.tensor(_NO_STAMP, device="cpu")

    def set_extra_state(self, state: torch.Tensor) -> None:
        """Refuse a state that was made when the table had other rows."""
        if int(state) != self._table._stamp():
            raise RuntimeError(
                f"A state_dict does not hold a table's rows, and table {self._table.name!r} has "
                "other rows than when this one was made. Build the model on ShardedTable.load of "
                "the table.save from that moment, and let no rank push until all have loaded. To "
                "keep the present rows, delete this module's '_extra_state' from the state and "
                "pass strict=False."
            )

    def extra_repr(self) -> str:
        return repr(self._table)

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "_weight": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        weight = _placeholder_weight(state["_table"], state["_scale"])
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
        if not _has_overflowed(gradient.values()):
            table.push(gradient.indices()[0], gradient.values() * scale)


def _has_overflowed(values: torch.Tensor) -> bool:
    """Tell whether a ``GradScaler`` will skip this step. Without one, `push` refuses the values."""
    return running_scaler() is not None and not values.isfinite().all()


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        weight: torch.Tensor,
        stand_in: torch.Tensor,
        ids: torch.Tensor,
        table: ShardedTable,
    ) -> torch.Tensor:
        rows = table.pull(ids)
        ctx.ids = ids.to("cpu", torch.int64, copy=True).reshape(1, -1)
        ctx.shape, ctx.device = weight.shape, stand_in.device
        return rows

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        values = gradient.cpu().reshape(-1, ctx.shape[1]).contiguous()
        if scaler := running_scaler():
            values = values / scaler.get_scale()
        sparse = torch.sparse_coo_tensor(ctx.ids, values, ctx.shape, check_invariants=False)
        # A scaler finds an overflow in the parameters' gradients, and then lowers its scale.
        signal = torch.full((1,), torch.inf if _has_overflowed(values) else 0.0, device=ctx.device)
        return sparse, signal, None, None
