"""Tells Dask that a frame has the partitions of a table, which it has no public way to learn.

Without known divisions, ``table.assign(x=series)`` shuffles both by their index, unless both
descend from one expression by steps that keep partitions.
"""

from __future__ import annotations

from typing import Any

from dask.dataframe.dask_expr import new_collection
from dask.dataframe.dask_expr._expr import Blockwise, Expr, are_co_aligned
from dask.dataframe.dask_expr.io import IO
from dask.dataframe.dask_expr.io.parquet import ReadParquet


def root_of(frame: Any) -> Any:
    """Return the step that reads or holds a frame's partitions, unless a later one moves rows."""
    first = next((step for step in frame.expr.walk() if isinstance(step, IO)), None)
    return first if first is not None and are_co_aligned(frame.expr, first) else None


def untuned_divisions(frame: Any) -> tuple[Any, ...]:
    """Return the divisions that a frame has when it is computed, if small files are not joined."""
    return tuple(frame.expr.simplify().lower_completely().divisions)


def untuned(frame: Any) -> Any:
    """Return ``frame`` such that small files are not joined when it is computed."""
    return new_collection(Untuned(frame.expr))


def aligned(frame: Any, root: Any, divisions: tuple[Any, ...]) -> Any:
    """Return ``frame`` as if it descended from ``root``, with these divisions until optimised."""
    return new_collection(Aligned(frame.expr, root, divisions))


class Aligned(Blockwise):
    """Stands for its ``frame``, which replaces it when it is optimised or pickled.

    So the table is never computed on its account, and the cluster needs no copy of this class.
    """

    _parameters = ["frame", "root", "declared"]  # noqa: RUF012

    @property
    def _meta(self) -> Any:
        return self.frame._meta

    def _divisions(self) -> Any:
        return self.operand("declared")

    def dependencies(self) -> list[Any]:
        return [self.operand("root")]

    def _simplify_down(self) -> Any:
        reads_files = any(isinstance(step, ReadParquet) for step in self.operand("root").walk())
        return Untuned(self.frame) if reads_files else self.frame

    def _lower(self) -> Any:
        return self.frame

    def __reduce__(self) -> Any:
        return self.frame.__reduce__()


class Untuned(Expr):
    """Moves to the top of a query, and there keeps Dask from tuning it.

    Tuning joins Parquet files of which few columns are needed. The table would then have fewer
    partitions than the result.
    """

    _parameters = ["frame"]  # noqa: RUF012

    @property
    def _meta(self) -> Any:
        return self.frame._meta

    def _divisions(self) -> Any:
        return self.frame.divisions

    def _simplify_up(self, parent: Any, dependents: Any) -> Any:
        if isinstance(parent, Untuned):
            return self
        return Untuned(parent.substitute(self, self.frame)) if isinstance(parent, Expr) else None

    def rewrite(self, *arguments: Any, **options: Any) -> Any:
        return self

    def _lower(self) -> Any:
        return self.frame

    def __reduce__(self) -> Any:
        return self.frame.__reduce__()
