"""The series of a table or of a time coordinate, their regular step, and their gaps.

A Dask frame is looked at where it is. What comes here grows with its series and gaps, not its rows.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, TypeVar

import numpy as np
from dask.base import tokenize
from dask.delayed import Delayed

from dask_torch_data._compat import graph as graph_compat
from dask_torch_data._errors import hiding_secrets
from dask_torch_data._indexing import ranges
from dask_torch_data._shipped.chunks import times
from dask_torch_data._shipped.chunks.slide import Runs
from dask_torch_data._shipping import ByValue
from dask_torch_data._sources import inputs, labelled

if TYPE_CHECKING:
    import pandas as pd

T = TypeVar("T")
Timed: TypeAlias = "labelled.Labelled | graph_compat.Frame | graph_compat.Partition"
Offset: TypeAlias = "int | pd.Timedelta"

_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}


class Calendar(NamedTuple):
    """One of `times.CLOCKS`, the regular step on it, and how many steps are longer."""

    clock: str
    step: int
    gaps: int


class Timeline:
    """The times ``along`` a table or an xarray object, in series that are told apart ``by`` keys.

    Attributes
    ----------
    keys : DataFrame
        A pandas or Dask frame that has the times and the keys.
    borders : array of int
        The first row of each of its partitions, and then its length.
    flaws : dict
        As in a `times.Survey`. If a value is missing or unreadable, nothing else is known.
    """

    def __init__(self, data: Timed, along: Hashable, by: Sequence[Hashable] = ()) -> None:
        import pandas as pd

        self.along, self.by, self._is_xarray = along, list(by), labelled.is_xarray(data)
        if self._is_xarray:
            # Not all coordinates have an index. A dimension with none gives its positions.
            self.keys = pd.DataFrame(index=data[along].to_index().to_flat_index())
        else:
            frame = data.to_frame()[[]] if data.ndim == 1 else data
            self.keys = frame[[one for one in (*by, along) if one in frame.columns]]
        if is_lazy := inputs.is_dask_frame(self.keys):
            self.keys = self.keys.optimize()
        like = graph_compat.meta_of(self.keys) if is_lazy else self.keys
        self.like = times.keys_of(like, [*by, along], [])
        self.unit = "ns" if "[ns" in str(self.like[along].dtype) else "us"

        parts = self._each(times.survey)
        self.borders = np.cumsum([0, *(part["length"] for part in parts)])
        self.flaws = {key: rows for part in parts[::-1] for key, rows in part["flaws"].items()}
        if self.flaws.keys() & {"missing", "unreadable"}:
            return
        # The step from each partition to the next is looked at here.
        filled = [part for part in parts if part["length"]] or parts[:1]
        self._joints = pd.concat([part["ends"] for part in filled])[1:-1]
        self.has_dates = not pd.api.types.is_number(next(iter(filled[0]["ends"][along]), None))
        self._firsts = np.unique(self.borders)[:-1]
        joints = times.survey(self._joints, along, by, self.unit, in_pairs=True)
        self.flaws = joints["flaws"] | self.flaws
        self._clocks = [part["clocks"] for part in (*filled, joints)]
        series = pd.concat([part["series"] for part in filled])
        starts = [part["starts"] + first for part, first in zip(parts, self.borders, strict=False)]
        begins = times.begins_series(series, by)
        self._starts, series = np.concatenate(starts)[begins], series[begins]
        if by and (again := series.duplicated()).any():
            self.flaws["scattered"] = series[again.to_numpy()][:1]

    @property
    def length(self) -> int:
        return int(self.borders[-1])

    def refuse_flaws(self, label: str) -> None:
        """Refuse times that do not ascend within series whose rows are together."""
        along, keys = self.along, [*self.by, self.along]
        if self._is_xarray:
            sort, once, also = f"sortby({along!r})", f"drop_duplicates({along!r})", ""
            present = f"sel({{{along!r}: data[{along!r}].notnull()}})"
        else:
            sort, once = f"sort_values({keys})", f"drop_duplicates({keys})"
            also = ". If they are of different series, name those columns in by"
            present = f"dropna(subset={keys})"
        rules = {
            "missing": ("Every row needs a time and a series", f"Leave those out with {present}"),
            "unreadable": (
                "Times must be dates, durations or whole numbers",
                "Convert them with to_datetime or to_timedelta",
            ),
            "scattered": ("The rows of a series must be together", f"Call {sort}"),
            "falls": ("The times of a series must ascend", f"Call {sort}{also}"),
            "repeats": ("A series must have each time once", f"Call {once}, or average them{also}"),
        }
        for flaw, (rule, remedy) in rules.items():
            if flaw in self.flaws:
                apart = " in several places" if flaw == "scattered" else ""
                raise ValueError(f"{rule}, but {label} has {self.show(flaw)}{apart}. {remedy}.")

    def calendar(self, clocks: Sequence[str] = times.CLOCKS) -> Calendar:
        """Return that of the first clock with the fewest gaps."""
        found, day = [], times.per_day(self.unit)
        for clock in clocks:
            if all(clock in part for part in self._clocks):
                own = [part[clock] for part in self._clocks]
                step = math.gcd(*(divisor for divisor, *_ in own))
                gaps = sum(total - count * (least == step) for _, least, count, total in own)
                # An hour that is missing as summer time ends is a gap, and so is a missing Sunday.
                if not {"local": step <= day // 24, "weekdays": step > day}.get(clock):
                    found.append(Calendar(clock, step or 1, gaps))
        return min(found, key=lambda one: one.gaps)

    def in_steps(self, offsets: list[Offset], label: str) -> tuple[Calendar, np.ndarray]:
        """Return the calendar that the offsets count in, and how many of its steps each one is."""
        calendar = self.calendar()
        if durations := [one for one in offsets if not isinstance(one, int)]:
            if not self.has_dates:
                raise TypeError(
                    f"A duration needs dates or durations as times, but {self.along!r} of {label} "
                    f"has only numbers, and an offset is {durations[0]}. Pass ints, which count "
                    "steps."
                )
            if calendar.clock in ("weekdays", "months"):
                if any(isinstance(one, int) and one for one in offsets):
                    raise ValueError(
                        f"The steps of {label} are {calendar.clock}, which differ in duration, but "
                        "the offsets have both ints and durations. Pass only ints."
                    )
                calendar = self.calendar(("elapsed", "local"))
        step, counts = calendar.step * _NANOSECONDS[self.unit], []
        for one in offsets:
            count, rest = one, 0
            if not isinstance(one, int):  # in Python's integers, which cannot overflow
                count, rest = divmod(int(one.asm8.view(np.int64)) * _NANOSECONDS[one.unit], step)
            if rest or abs(count) >= 2**60:
                raise ValueError(
                    f"An offset must be a whole number of steps within {label}, but one is {one}, "
                    f"and a step is {self.show_step(calendar)}. Pass a multiple of that."
                )
            counts.append(count)
        return calendar, np.array(counts, np.int64)

    def gaps(self, calendar: Calendar) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows that follow a gap in their series, and by how many steps they follow."""
        clock, step, count = calendar
        if not count:
            return np.empty(0, np.int64), np.empty(0, np.int64)
        parts = self._each(times.gaps, clock=clock, step=step)
        rows = [own + first for (own, _), first in zip(parts, self.borders, strict=False)]
        late, steps = times.gaps(self._joints, self.along, self.by, self.unit, clock, step, True)
        rows.append(self._firsts[late // 2 + 1])
        order = (joined := np.concatenate(rows)).argsort()
        return joined[order], np.concatenate([*(own for _, own in parts), steps])[order]

    def runs(self, calendar: Calendar, offsets: np.ndarray, stride: int) -> Runs:
        """Return the times that have a time at each of ``offsets``, which count steps.

        Of those, only every ``stride``-th step from the first one of its series is kept.
        """
        stride = min(stride, 2**60 // max(self.length, 1))  # to keep within 64 bits
        wanted = np.union1d(offsets, [0])
        groups = np.split(wanted, np.flatnonzero(np.diff(wanted) > 1) + 1)
        # Lay the stretches without a gap on one line, on which no window reaches another series.
        far = int(wanted[-1] - wanted[0]) + 1
        after_gaps, steps = self.gaps(calendar)
        missing = np.minimum(steps - 1, far + (steps - 1 - far) % stride)
        rows = np.concatenate([self._starts, after_gaps])
        if len(rows) * (far + stride) >= 2**62:  # only steps far below the offsets give this
            rows, missing = rows[:0], missing[:0]
        order = rows.argsort()
        skipped = np.concatenate([np.full(len(self._starts), far), missing])[order].cumsum()
        rows = rows[order]
        starts, stops = rows + skipped, np.append(rows[1:], self.length)[: len(rows)] + skipped

        low, high = starts, stops
        for group in groups:
            low, high = _overlaps(low, high, starts - group[0], stops - group[-1])
        stretch = starts.searchsorted(low, "right") - 1
        series = self._starts.searchsorted(rows[stretch], "right")
        low = low + (low[series.searchsorted(series)] - low) % stride
        kept = low < high
        low, high, own = low[kept], high[kept], skipped[stretch[kept]]
        shifts = [own - skipped[starts.searchsorted(low + one[0], "right") - 1] for one in groups]
        numbers = np.searchsorted([group[0] for group in groups], offsets, "right") - 1
        before = np.append(0, (-((low - high) // stride)).cumsum())
        return Runs(before, low - own, stride, offsets, numbers, np.stack(shifts, axis=1))

    def at(self, rows: np.ndarray) -> pd.DataFrame:
        """Return the keys and the times of some rows, as a pandas frame."""
        import pandas as pd

        labels = [*self.by, self.along]
        if not (inputs.is_dask_frame(self.keys) and len(rows)):
            return times.keys_of(self.keys, labels, rows) if len(rows) else self.like
        wanted, where = np.unique(rows, return_inverse=True)
        parts = np.split(wanted, wanted.searchsorted(self.borders[1:-1]))
        calls = {
            number: {"labels": labels, "rows": own - self.borders[number]}
            for number, own in enumerate(parts)
            if len(own)
        }
        return pd.concat(self._compute(times.keys_of, calls)).iloc[where]

    def show(self, flaw: str) -> str:
        """Return the rows that have a flaw, for an error."""
        rows = self.flaws[flaw].astype(object).to_dict("records")
        texts = (", ".join(f"{key}={value}" for key, value in row.items()) for row in rows)
        return " followed by ".join(f"({text})" for text in texts)

    def show_step(self, calendar: Calendar) -> str:
        import pandas as pd

        if not self.has_dates:
            return str(calendar.step)
        if calendar.clock == "months":
            return f"{calendar.step} months"
        return str(pd.Timedelta(calendar.step, self.unit))

    def _each(self, function: Callable[..., T], **options: object) -> list[T]:
        options |= {"along": self.along, "by": self.by, "unit": self.unit}
        if not inputs.is_dask_frame(self.keys):
            return [function(self.keys, **options)]
        return self._compute(function, dict.fromkeys(range(self.keys.npartitions), options))

    def _compute(
        self, function: Callable[..., T], calls: Mapping[int, Mapping[str, object]]
    ) -> list[T]:
        """Call a function on some partitions. Ranks that do so at one time share the tasks."""
        keys, shipped = self.keys.__dask_keys__(), ByValue(function)
        name = f"{function.__name__}-{tokenize(graph_compat.name_of(self.keys), calls)}"
        tasks = {
            (name, number): (functools.partial(shipped, **options), keys[number])
            for number, options in calls.items()
        }
        graph = {**self.keys.__dask_graph__(), **tasks, name: (list, list(tasks))}
        with hiding_secrets():
            return Delayed(name, graph).compute()


def _overlaps(
    low: np.ndarray, high: np.ndarray, starts: np.ndarray, stops: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the ranges that lie in one of each of two ascending lists of ranges."""
    starts, stops = starts[starts < stops], stops[starts < stops]
    first = stops.searchsorted(low, "right")
    counts = starts.searchsorted(high) - first
    own, other = np.arange(len(low)).repeat(counts), ranges(first, counts)
    return np.maximum(low[own], starts[other]), np.minimum(high[own], stops[other])
