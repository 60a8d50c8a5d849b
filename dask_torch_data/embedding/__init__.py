"""Embedding tables too large for one trainer, sharded by row over the Dask workers."""

import typing as _typing

from dask_torch_data import _platform  # noqa: F401
from dask_torch_data.embedding._table import ShardedTable

if _typing.TYPE_CHECKING:
    from dask_torch_data.embedding._module import ShardedEmbedding

__all__ = ["ShardedEmbedding", "ShardedTable"]


def __getattr__(name: str) -> object:
    if name != "ShardedEmbedding":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from dask_torch_data.embedding._module import ShardedEmbedding

    return ShardedEmbedding


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
