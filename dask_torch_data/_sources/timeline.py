"""The series of a table or of a time coordinate, their regular step, and their gaps.

A Dask frame is looked at where it is. What comes here grows with its series and gaps, not its rows.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from dask.base import tokenize
from dask.delayed import Delayed

from dask_torch_data._compat import graph as graph_compat
from dask_torch_data._errors import hiding_secrets
from dask_torch_data._shipped.chunks import times
from dask_torch_data._shipped.chunks.slide import Runs
from dask_torch_data._shipping import ByValue
from dask_torch_data._sources import inputs, labelled
from dask_torch_data._sources.window_rule import WindowRule


class Timeline:
    """The times ``along`` a table or an xarray object, in series that are told apart ``by`` keys.

    Attributes
    ----------
    keys : DataFrame
        A pandas or Dask frame that has the times and the keys.
    borders : array of int
        The first row of each of its partitions, and then its length.
    flaws : dict
        As from `times.survey`. If a value is missing or unreadable, nothing else is known.
    """

    def __init__(self, data: Any, along: Hashable, by: Sequence[Hashable] = ()) -> None:
        import pandas

        self.along, self.by = along, list(by)
        if labelled.is_xarray(data):
            # Not all coordinates have an index. A dimension with none gives its positions.
            self.keys = pandas.DataFrame(index=data[along].to_index().to_flat_index())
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
        self._joints = pandas.concat([part["ends"] for part in filled])[1:-1]
        self.has_dates = not pandas.api.types.is_number(next(iter(filled[0]["ends"][along]), None))
        self._firsts = np.unique(self.borders)[:-1]
        joints = times.survey(self._joints, along, by, self.unit, in_pairs=True)
        self.flaws = joints["flaws"] | self.flaws
        self._clocks = [part["clocks"] for part in (*filled, joints)]
        series = pandas.concat([part["series"] for part in filled])
        starts = [part["starts"] + first for part, first in zip(parts, self.borders, strict=False)]
        begins = times.begins_series(series, by)
        self._starts, series = np.concatenate(starts)[begins], series[begins]
        if by and (again := series.duplicated()).any():
            self.flaws["scattered"] = series[again.to_numpy()][:1]

    def calendar(self, clocks: Sequence[str] = times.CLOCKS) -> tuple[str, int, int]:
        """Return the first clock with the fewest gaps, its step, and the number of gaps."""
        found, day = [], times.per_day(self.unit)
        for clock in clocks:
            if all(clock in part for part in self._clocks):
                own = [part[clock] for part in self._clocks]
                step = math.gcd(*(divisor for divisor, *_ in own))
                gaps = sum(total - count * (least == step) for _, least, count, total in own)
                # An hour that is missing as summer time ends is a gap, and so is a missing Sunday.
                if not {"local": step <= day // 24, "weekdays": step > day}.get(clock):
                    found.append((clock, step or 1, gaps))
        return min(found, key=lambda one: one[2])

    def gaps(self, clock: str, step: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows that follow a gap in their series, and by how many steps they follow."""
        if not count:
            return np.empty(0, np.int64), np.empty(0, np.int64)
        parts = self._each(times.gaps, clock=clock, step=step)
        rows = [own + first for (own, _), first in zip(parts, self.borders, strict=False)]
        late, steps = times.gaps(self._joints, self.along, self.by, self.unit, clock, step, True)
        rows.append(self._firsts[late // 2 + 1])
        order = (joined := np.concatenate(rows)).argsort()
        return joined[order], np.concatenate([*(own for _, own in parts), steps])[order]

    def runs(self, calendar: tuple[str, int, int], offsets: np.ndarray, stride: int) -> Runs:
        """Return the times that have a time at each of ``offsets``, which count steps.

        Of those, only every ``stride``-th step from the first one of its series is kept.
        """
        stride = min(stride, 2**60 // max(int(self.borders[-1]), 1))  # to keep within 64 bits
        wanted = np.union1d(offsets, [0])
        groups = np.split(wanted, np.flatnonzero(np.diff(wanted) > 1) + 1)
        # Lay the stretches without a gap on one line, on which no window reaches another series.
        far = int(wanted[-1] - wanted[0]) + 1
        after_gaps, steps = self.gaps(*calendar)
        missing = np.minimum(steps - 1, far + (steps - 1 - far) % stride)
        rows = np.concatenate([self._starts, after_gaps])
        if len(rows) * (far + stride) >= 2**62:  # only steps far below the offsets give this
            rows, missing = rows[:0], missing[:0]
        order = rows.argsort()
        skipped = np.concatenate([np.full(len(self._starts), far), missing])[order].cumsum()
        rows = rows[order]
        starts, stops = rows + skipped, np.append(rows[1:], self.borders[-1])[: len(rows)] + skipped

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

    def at(self, rows: np.ndarray) -> Any:
        """Return the keys and the times of some rows, as a pandas frame."""
        import pandas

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
        return pandas.concat(self._compute(times.keys_of, calls)).iloc[where]

    def show(self, flaw: str) -> str:
        """Return the rows that have a flaw, for an error."""
        rows = self.flaws[flaw].astype(object).to_dict("records")
        texts = (", ".join(f"{key}={value}" for key, value in row.items()) for row in rows)
        return " followed by ".join(f"({text})" for text in texts)

    def _each(self, function: Callable[..., Any], **options: Any) -> list[Any]:
        options |= {"along": self.along, "by": self.by, "unit": self.unit}
        if not inputs.is_dask_frame(self.keys):
            return [function(self.keys, **options)]
        return self._compute(function, dict.fromkeys(range(self.keys.npartitions), options))

    def _compute(self, function: Callable[..., Any], calls: dict[int, Any]) -> list[Any]:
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


def refuse_gaps(data: Any, along: Hashable, rule: WindowRule, axis: int, label: str) -> None:
    """Refuse windows along times that are not evenly spaced."""
    timeline, flaw = Timeline(data, along), None
    flaws = timeline.flaws.keys()
    for name in ("missing", "repeats", *["falls"] * ("rises" in flaws)):
        if name in flaws and not flaw:
            flaw = f"has {timeline.show(name)}"
    if not flaw:
        rows = timeline.gaps(*timeline.calendar())[0]
        if not len(rows := rule.gaps_met(axis, int(timeline.borders[-1]), rows, label)):
            return
        flaw = f"has {len(rows):,} {'gaps, the first' if rows[1:].size else 'gap,'} before "
        flaw += f"position {rows[0]:,}"
        if labelled.is_xarray(data) or inputs.is_pandas(data):
            flaw += " (from {} to {})".format(*timeline.keys.index[rows[0] - 1 : rows[0] + 1])
    raise ValueError(
        f"Windows count positions, so their times must be evenly spaced, but "
        f"{'the index' if along is None else repr(along)} of {label} {flaw}. Use forecast, which "
        "leaves out the windows that lack a time, or pass gaps='ignore' to go by position."
    )


def _overlaps(
    low: np.ndarray, high: np.ndarray, starts: np.ndarray, stops: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the ranges that lie in one of each of two ascending lists of ranges."""
    starts, stops = starts[starts < stops], stops[starts < stops]
    first = stops.searchsorted(low, "right")
    counts = starts.searchsorted(high) - first
    own = np.arange(len(low)).repeat(counts)
    other = np.arange(len(own)) + (first - counts.cumsum() + counts)[own]
    return np.maximum(low[own], starts[other]), np.minimum(high[own], stops[other])
