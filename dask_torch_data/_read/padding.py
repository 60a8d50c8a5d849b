"""Pads a batch's lists at the end to the longest of them, and makes their masks."""

from __future__ import annotations

import contextlib
import dataclasses
import numbers
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dask_torch_data._shipped.batching import Batch
from dask_torch_data._shipped.chunks.ragged import Ragged, as_ragged
from dask_torch_data._sources.source import Source

Path = tuple[Hashable, ...]  # the keys that lead to a column in a row
Fill = complex | np.generic
PaddingOption: TypeAlias = Fill | Mapping[Any, Fill] | None
MaskOption: TypeAlias = str | Mapping[Any, Hashable] | None
Lists = np.ndarray | Ragged  # an array has one list in each row, or in each of its objects


class Padded(NamedTuple):
    """A column to pad. Its ``label`` is ``None`` unless its source is a DataFrame."""

    source: int
    label: Hashable
    path: Path
    fill: np.generic
    nothing: np.ndarray  # a batch of no rows

    @property
    def name(self) -> Hashable:
        return self.path[-1]

    def among(self, batches: list[Any]) -> Lists:
        batch = batches[self.source]
        return batch[self.label] if isinstance(batch, dict) else batch


@dataclasses.dataclass(frozen=True, eq=False)
class Padding:
    """The columns that one dataset pads, which may be none.

    Attributes
    ----------
    masks : mapping
        The columns that each mask stands for, by its name. Once the masks have been made, they
        follow the sources' batches, before the rows' numbers. They are padded like any column.
    """

    columns: Sequence[Padded] = ()
    masks: Mapping[Hashable, list[Padded]] = dataclasses.field(default_factory=dict)
    _sources: int = 0
    _batches: int = 0  # with the masks and the rows' numbers

    def __bool__(self) -> bool:
        return bool(self.columns)

    @classmethod
    def of(
        cls, padding: PaddingOption, sources: list[Source], keys: Sequence[Hashable] | None
    ) -> Padding:
        """Find the columns. ``keys`` has each source's key, unless a row is one table's own."""
        if padding is None:
            return cls()
        by_name = padding if isinstance(padding, Mapping) else None
        columns, known = [], []
        for number, source in enumerate(sources):
            for label, column in source.lists.items():
                path = (*([keys[number]] if keys else []), *([] if label is None else [label]))
                known.append(name := path[-1])
                if by_name is not None and name not in by_name:
                    continue
                value = by_name[name] if by_name else padding
                if (fill := _as_fill(value, dtype := column.dtype)) is not None:
                    axes = [size or 0 for size in column.shape or [None]]
                    columns.append(Padded(number, label, path, fill, np.empty((0, *axes), dtype)))
                elif by_name or column.is_uneven:  # lists of one length can do without
                    raise ValueError(
                        f"A fill value must fit its column, but {name!r} holds lists of {dtype}, "
                        f"which cannot show {value!r}. Give it a value of its own, as in "
                        f"padding={{{name!r}: 0}}, or convert the column."
                    )
        if unknown := [name for name in by_name or () if name not in known]:
            raise _no_lists(f"{unknown[0]!r} is not one", known, sources)
        if not known and by_name is None and sources[0].shape[0]:
            raise _no_lists("this dataset has none", known, sources)
        return cls(columns)

    def masking(
        self, mask: MaskOption, sources: int, keys: Sequence[Hashable] | int, with_index: bool
    ) -> Padding:
        """Return this with masks. ``keys`` are those of a dict, or the length of a tuple."""
        if mask is None:
            return self
        known = [column.name for column in self.columns]
        if not known:
            raise ValueError(
                f"A mask shows what is padding, but mask={mask!r} and no column is padded. Pass "
                "a fill value too, as in padding=0."
            )
        masks: dict[Hashable, list[Padded]] = {}
        if isinstance(mask, str):  # lists of one length, such as embeddings, are not what is meant
            uneven = [column for column in self.columns if not column.nothing.shape[1]]
            masks[mask] = uneven or list(self.columns)
        for label, name in mask.items() if isinstance(mask, Mapping) else ():
            if label not in known:
                raise ValueError(
                    f"A mask is made for a padded column, but {label!r} is not one. Choose from "
                    f"{known}."
                )
            masks.setdefault(name, []).append(self.columns[known.index(label)])
        added = []
        for number, name in enumerate(masks):
            if not isinstance(keys, int) and name in keys:
                raise ValueError(
                    f"mask adds the key {name!r} to each row, but the rows have that key already. "
                    "Give the mask another name, or leave that column out."
                )
            path = (keys + number if isinstance(keys, int) else name,)
            added.append(Padded(sources + number, None, path, np.False_, np.empty((0, 0), bool)))
        return Padding([*self.columns, *added], masks, sources, sources + len(masks) + with_index)

    def lacks_masks(self, batches: Sequence[Batch]) -> bool:
        return len(batches) < self._batches

    def with_masks(self, batches: list[Batch]) -> list[Batch]:
        """Add the masks, unless these rows have been padded before, and so have them."""
        if not self.lacks_masks(batches):
            return batches
        masks = []
        for name, (first, *others) in self.masks.items():
            lengths = _lengths(first.among(batches))
            for other in others:
                if not np.array_equal(lengths, _lengths(other.among(batches))):
                    raise ValueError(
                        f"A mask stands for lists of equal lengths, but those of "
                        f"{first.name!r} and {other.name!r} differ. Name its column, as in "
                        f"mask={{{first.name!r}: {name!r}}}."
                    )
            small = np.min_scalar_type(width := lengths.max(initial=0))  # quicker to compare
            masks.append(np.arange(width, dtype=small) < lengths.astype(small)[:, None])
        return [*batches[: self._sources], *masks, *batches[self._sources :]]

    def apply(self, batches: list[Batch], widths: Mapping[Path, int]) -> list[Batch]:
        """Return the sources' batches with these columns padded, to ``widths`` where it has one."""
        batches = [dict(one) if isinstance(one, dict) else one for one in batches]
        for column in self.columns:
            if not len(lists := column.among(batches)):
                lists = column.nothing
            rows = padded(lists, column.fill, column.name, widths.get(column.path))
            if isinstance(table := batches[column.source], dict):
                table[column.label] = rows
            else:
                batches[column.source] = rows
        return batches

    def mark(self, rows: list[Any]) -> None:
        """Let rows that are read one by one be padded when they are collated."""
        fills: dict[Path, dict[Hashable, np.generic]] = {}
        for column in self.columns:
            fills.setdefault(column.path[:-1], {})[column.name] = column.fill
        for outer, own in fills.items():
            for row in rows:
                (row[outer[0]] if outer else row).fills = own


def check_padding(padding: object, mask: object) -> None:
    if not isinstance(mask, str | Mapping | None):
        raise TypeError(
            f"mask must be a name or a mapping of column to name, but it is {mask!r:.80}. Pass "
            "one such as mask='attention_mask'."
        )
    values = padding.values() if isinstance(padding, Mapping) else [padding]
    is_flag = isinstance(padding, bool)  # which means "pad to the longest" to a tokenizer
    are_numbers = all(isinstance(value, numbers.Number | np.generic) for value in values)
    if padding is not None and (is_flag or not are_numbers):
        raise TypeError(
            f"padding must be a fill value or a mapping of column to fill value, but it is "
            f"{padding!r:.80}. Pass numbers, as in padding=0 or padding={{'labels': -100}}."
        )


def pad_together(members: list[tuple[Padding, list[Batch]]]) -> list[list[Batch]]:
    """Pad several datasets' parts of one batch, each column to its longest list in any of them."""
    widths: dict[Path, int] = {}
    members = [(padding, padding.with_masks(batches)) for padding, batches in members]
    for padding, batches in members if len(members) > 1 else ():
        for column in padding.columns:
            widths[column.path] = max(widths.get(column.path, 0), _longest(column.among(batches)))
    return [padding.apply(batches, widths) for padding, batches in members]


def padded(lists: Lists, fill: np.generic, name: Hashable, width: int | None = None) -> np.ndarray:
    """Return one array for a `Ragged`, an array of arrays, or lists that have one length."""
    width = _longest(lists) if width is None else width
    if isinstance(lists, Ragged):
        return lists.padded(width, fill)
    if lists.dtype != object:
        if lists.shape[1] == width:
            return lists
        out = np.full((len(lists), width, *lists.shape[2:]), fill, lists.dtype)
        if len(lists):
            out[:, : lists.shape[1]] = lists
        return out
    if ragged := as_ragged(lists):
        return ragged.padded(width, fill).astype(lists[0].dtype, copy=False)  # for its byte order
    rows = [row for row in lists if len(row)]
    if len({row.shape[1:] for row in rows}) > 1:
        raise ValueError(
            f"padding lengthens only the first axis of each row, but column {name!r} has rows of "
            f"shapes {sorted({row.shape for row in rows})[:4]}. Leave it out of padding, and pad "
            "it in batch_transform."
        )
    model = (rows or lists)[0]
    out = np.full((len(lists), width, *model.shape[1:]), fill, model.dtype)
    if rows:
        out[np.arange(width) < _lengths(lists)[:, None]] = np.concatenate(rows)
    return out


def _lengths(lists: Lists) -> np.ndarray:
    return lists.lengths if isinstance(lists, Ragged) else np.fromiter(map(len, lists), np.intp)


def _longest(lists: Lists) -> int:
    if isinstance(lists, np.ndarray) and lists.dtype != object:
        return lists.shape[1]
    return int(_lengths(lists).max(initial=0))


def _as_fill(value: Any, dtype: np.dtype) -> np.generic | None:
    """Return the value in this dtype, or ``None`` if that does more than round a float."""
    with contextlib.suppress(ArithmeticError, TypeError, ValueError), np.errstate(all="raise"):
        if dtype.kind in "fcmM":
            return np.array(value).astype(dtype, casting="same_kind").flat[0]
        if (fill := np.array(int(value)).astype(dtype).flat[0]).item() == value:
            return fill
    return None


def _no_lists(problem: str, known: list[Hashable], sources: list[Source]) -> ValueError:
    held = sorted({kind for source in sources for kind in source.dtypes.values()})
    return ValueError(
        f"padding applies to columns that hold lists of numbers, but {problem}. "
        + (f"Choose from {known}." if known else f"Its columns hold {', '.join(held)}. ")
        + "If Dask has turned lists into strings, make the table with its setting "
        "dataframe.convert-string off, or leave padding out." * (not known)
    )
