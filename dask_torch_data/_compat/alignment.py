"""Tells Dask that a frame has the partitions of a table, which it has no public way to learn.

Without known divisions, ``table.assign(x=series)`` shuffles both by their index, unless both
descend from one expression by steps that keep partitions.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import Self

from dask.dataframe.dask_expr import new_collection
from dask.dataframe.dask_expr._expr import (
    Blockwise,
    Expr,
    MaybeAlignPartitions,
    Projection,
    are_co_aligned,
)
from dask.dataframe.dask_expr._shuffle import RearrangeByColumn
from dask.dataframe.dask_expr._util import _tokenize_partial
from dask.dataframe.dask_expr.io import IO, FromGraph, FromMap
from dask.dataframe.dask_expr.io.parquet import ReadParquet
from dask.tokenize import tokenize

from dask_torch_data._compat.graph import Frame, Partition

Divisions = tuple[object, ...]

LIKE = "-like-"  # in the name of a result's chunks, before that of its table's root

_PERSIST_FIRST = (
    "Call table = table.persist() before making the dataset, and assign to that same table. Or "
    "write a key column with the values, and merge on that."
)


class Varies(enum.IntEnum):
    """What a result's table may have differently when it is computed again."""

    NOTHING = 0
    ORDER = 1
    LABELS = 2


def root_of(frame: Frame) -> IO | None:
    """Return the step that reads or holds a frame's partitions, unless a later one moves rows."""
    first = next((step for step in frame.expr.walk() if isinstance(step, IO)), None)
    return first if first is not None and are_co_aligned(frame.expr, first) else None


def rows_from(frame: Frame) -> Frame:
    """Return the step that gives a frame its rows, and not one that it only looks values up in."""
    step = frame.expr
    while True:
        if isinstance(step, MaybeAlignPartitions):  # which may turn out to be a shuffle
            step = step._lower()
        below = [one for one in step.dependencies() if one.ndim]
        if not (isinstance(step, Blockwise) and below):
            return new_collection(step)
        step = below[0]


def files_beside(frame: Frame) -> Frame | None:
    """Return the table of files that a frame is some columns of, if it is."""
    root = root_of(frame) if isinstance(frame.expr, Projection) else None
    reads_files = isinstance(root, FromMap) and "storage" in (root.operand("kwargs") or ())
    return new_collection(frame.expr.frame) if reads_files else None


def untuned_divisions(frame: Frame) -> Divisions:
    """Return the divisions that a frame has when it is computed, if small files are not joined."""
    return tuple(frame.expr.simplify().lower_completely().divisions)


def untuned(frame: Frame) -> Frame:
    """Return ``frame`` such that small files are not joined when it is computed."""
    return new_collection(Untuned(frame.expr))


def aligned(frame: Frame, root_name: str, divisions: Divisions) -> Frame:
    """Return ``frame`` as if it descended from that root, with these divisions until optimised."""
    return new_collection(Aligned(frame.expr, root_name, divisions))


def by_label(frame: Frame, varies: Varies) -> Frame:
    """Return ``frame`` such that Dask does not align it with another by labels that cannot pair."""
    return new_collection(ByLabel(frame.expr, varies))


def as_written(frame: Frame) -> Frame:
    """Return a published frame lined up with its table, if it is the whole result of a writer."""
    if not isinstance(frame.expr, FromGraph):
        return frame
    keys = frame.expr.operand("keys")
    name = keys[0][0] if isinstance(keys[0], tuple) else ""
    written, _, root_name = name.partition(LIKE)
    is_in_order = list(keys) == [(name, number) for number in range(len(keys))]
    if root_name and written.startswith("written-") and is_in_order:
        return aligned(frame, root_name, frame.divisions)
    return frame


def root_name_of(root: IO) -> str:
    """Return a name that the same files have in every process, whichever columns are read."""
    if not isinstance(root, ReadParquet):
        return root._name
    options = _tokenize_partial(root, ["columns", "_series", "_dataset_info_cache"])
    return tokenize(options, root.checksum)


def _roots(kind: type[IO] = IO) -> Iterator[IO]:
    """Yield the roots that the frames in this process are made from."""
    if hasattr(kind, "_instances"):  # copying the references is safe from other threads
        yield from (step for ref in kind._instances.valuerefs() if isinstance(step := ref(), IO))
    for subclass in kind.__subclasses__():
        yield from _roots(subclass)


def _is_of_results_alone(step: Expr) -> bool:
    """Tell whether a step's rows come from writers' results, and from no table beside them."""
    inputs = [one for one in step.dependencies() if one.ndim]
    return isinstance(step, _StandIn) or (bool(inputs) and all(map(_is_of_results_alone, inputs)))


class _StandIn(Expr):
    """Its ``frame`` replaces it when it is lowered or pickled, so the cluster never sees it."""

    _parameters = ["frame"]  # noqa: RUF012

    @property
    def _meta(self) -> Partition:
        return self.frame._meta

    def _lower(self) -> Expr:
        return self.frame

    def __reduce__(self) -> tuple[object, ...]:
        return self.frame.__reduce__()


class Aligned(_StandIn, Blockwise):
    """Seems to descend from a table until it is optimised, so the table is not computed for it."""

    _parameters = ["frame", "root_name", "declared"]  # noqa: RUF012

    def _divisions(self) -> Divisions:
        return self.operand("declared")

    def dependencies(self) -> list[Expr]:
        if (root := vars(self).get("_root")) is None:  # the table may be opened after the result
            name = self.operand("root_name")
            root = next((one for one in _roots() if root_name_of(one) == name), None)
            object.__setattr__(self, "_root", root)
        return [self.frame if root is None else root]

    def _simplify_down(self) -> Expr:
        reads_files = any(isinstance(step, ReadParquet) for step in self.dependencies()[0].walk())
        checked = ByLabel(self.frame, Varies.NOTHING)  # in case it is joined to another table
        return Untuned(checked) if reads_files else checked


class ByLabel(_StandIn, Blockwise):
    """Moves up to where its ``frame`` is aligned by the index, and there checks the labels.

    pandas pairs equal labels in their order, which a shuffle does not keep.
    """

    _parameters = ["frame", "varies"]  # noqa: RUF012

    def _simplify_up(self, parent: Expr, dependents: object) -> Expr | None:
        if isinstance(parent, ByLabel):
            return ByLabel(self.frame, max(self.varies, parent.varies))
        if not isinstance(parent, Expr) or isinstance(parent, Untuned):  # which moves up first
            return None
        plain = parent.substitute(self, self.frame)
        if not isinstance(parent, MaybeAlignPartitions):
            is_unpaired = isinstance(parent, Blockwise) and _is_of_results_alone(parent)
            return ByLabel(plain, self.varies) if is_unpaired else plain
        moved = parent._lower().dependencies()
        if all(isinstance(one, ByLabel) for one in moved):
            for one in parent.args:  # which are all results, and none of whose rows move
                plain = plain.substitute(one, one.frame)
            return ByLabel(plain, max(one.varies for one in parent.args))
        if self.varies is Varies.LABELS:
            raise ValueError(
                "A Writer's result is joined by its index to a table whose rows or labels change "
                "when Dask joins its small files, as after reset_index or sample, so values could "
                f"go to the wrong rows. {_PERSIST_FIRST}"
            )
        is_shuffled = any(isinstance(one, RearrangeByColumn) for one in moved)
        if self.varies is Varies.NOTHING and not is_shuffled:
            return plain
        index = new_collection(self.frame).index
        if (labels := index.nunique().compute()) < (rows := len(index)):
            raise ValueError(
                "A Writer's result is joined by its index to a table that Dask merges, shuffles or "
                f"concatenates, or that is not its dataset's, but its {rows:,} rows have only "
                f"{labels:,} labels, so values could go to the wrong rows. {_PERSIST_FIRST}"
            )
        return plain


class Untuned(_StandIn):
    """Moves to the top of a query, and there keeps Dask from tuning it.

    Tuning joins Parquet files of which few columns are needed. The table would then have fewer
    partitions than the result.
    """

    def _divisions(self) -> Divisions:
        return self.frame.divisions

    def _simplify_up(self, parent: Expr, dependents: object) -> Expr | None:
        if isinstance(parent, Untuned):
            return self
        return Untuned(parent.substitute(self, self.frame)) if isinstance(parent, Expr) else None

    def rewrite(self, *arguments: object, **options: object) -> Self:
        return self
