"""The tasks that find where times follow each other evenly. They are sent to the workers as source.

Each takes a pandas frame, of which ``along`` names the times and ``by`` the series, as columns or
as levels of its index. A *clock* reads times as integers, so that a regular calendar has equal
steps: months count months, and weekdays leave out Saturday and Sunday.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, TypedDict

import numpy as np

from dask_torch_data._shipped.chunks.slide import restored

if TYPE_CHECKING:
    import pandas as pd
    from numpy.typing import ArrayLike

CLOCKS = ("elapsed", "local", "weekdays", "months")
_SAME_DAY = 5  # days by which monthly times may differ in their month, as its last weekdays do


class Survey(TypedDict, total=False):
    """The steps between consecutive rows of one series, in one frame.

    If a value is missing or unreadable, only ``length`` and ``flaws`` are known.
    """

    length: int
    starts: np.ndarray  # the rows at which a series begins
    series: pd.DataFrame  # the keys of those rows
    ends: pd.DataFrame  # the first and last row
    # The first two rows between which time "rises", "falls" and "repeats", and the first row with
    # a value that is "missing" or "unreadable".
    flaws: dict[str, pd.DataFrame]
    # For each clock that suits the times: the steps' common divisor, the shortest step, its count,
    # and the count of all.
    clocks: dict[str, tuple[int, int, int, int]]


def column(frame: pd.DataFrame, label: Hashable) -> pd.Index:
    import pandas as pd

    if label in frame.columns:
        return pd.Index(frame[label])
    return frame.index.get_level_values(label) if frame.index.nlevels > 1 else frame.index


def keys_of(
    frame: pd.DataFrame, labels: Sequence[Hashable], rows: ArrayLike | slice = slice(None)
) -> pd.DataFrame:
    """Return these rows and columns as a frame of their own."""
    import pandas as pd

    frame = frame.iloc[rows]
    columns = {label: column(frame, label).array for label in labels}
    return pd.DataFrame(columns, pd.RangeIndex(len(frame)))


def begins_series(frame: pd.DataFrame, by: Sequence[Hashable]) -> np.ndarray:
    begins = np.zeros(len(frame), bool)
    begins[:1] = True
    for label in by:
        codes = column(frame, label).factorize()[0]
        begins[1:] |= codes[1:] != codes[:-1]
    return begins


def survey(
    frame: pd.DataFrame, along: Hashable, by: Sequence[Hashable], unit: str, in_pairs: bool = False
) -> Survey:
    """With ``in_pairs``, only the steps from row 0 to 1, from 2 to 3 and so on count."""
    labels = [*by, along]
    found: Survey = {"length": len(frame), "flaws": {}, "clocks": {}}
    for label in labels:
        if (missing := column(frame, label).isna()).any():
            return {**found, "flaws": {"missing": keys_of(frame, labels, [missing.argmax()])}}
    begins, counted = _steps(frame, by, in_pairs)
    found["starts"], found["series"] = np.flatnonzero(begins), keys_of(frame, by, begins)
    found["ends"] = keys_of(frame, labels, [0, -1] if len(frame) else [])
    if not counted.any():
        return {**found, "clocks": dict.fromkeys(CLOCKS, (0, 0, 0, 0))}
    times = _as_times(column(frame, along))
    if (ticks := _ticks(times, "elapsed", unit)) is None:
        return {**found, "flaws": {"unreadable": found["ends"]}}
    signs = np.sign(np.diff(ticks))
    for name, sign in ("rises", 1), ("falls", -1), ("repeats", 0):
        if (where := counted & (signs == sign)).any():
            found["flaws"][name] = keys_of(frame, labels, where.argmax() + np.arange(2))
    for clock in CLOCKS:
        if clock == "months":
            is_slow = abs(np.diff(ticks)[counted]).min() > 20 * per_day(unit)
            if not (is_slow and hasattr(times, "day")):
                continue
            if (abs(np.diff(times.day)[counted]) > _SAME_DAY).any():
                continue
        if (own := _ticks(times, clock, unit)) is not None:
            steps = abs(np.diff(own)[counted])
            least = int(steps.min())
            longer = steps[steps != least]
            divisor = int(np.gcd.reduce(longer, initial=least))
            found["clocks"][clock] = divisor, least, len(steps) - len(longer), len(steps)
    return found


def gaps(
    frame: pd.DataFrame,
    along: Hashable,
    by: Sequence[Hashable],
    unit: str,
    clock: str,
    step: int,
    in_pairs: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows that come more than one ``step`` after the row before, and how many."""
    if not (counted := _steps(frame, by, in_pairs)[1]).any():
        return np.empty(0, np.int64), np.empty(0, np.int64)
    ticks = _ticks(_as_times(column(frame, along)), clock, unit)
    assert ticks is not None
    steps = abs(np.diff(ticks))
    rows = np.flatnonzero(counted & (steps != step))
    return rows + 1, steps[rows] // step


def per_day(unit: str) -> int:
    return int(np.timedelta64(1, "D") // np.timedelta64(1, unit))  # type: ignore[call-overload]


def labelled_values(
    values: Sequence[np.ndarray],
    parts: Sequence[pd.DataFrame],
    names: Sequence[Hashable],
    first: int,
    fields: tuple[object, ...],
    labels: Sequence[Hashable],
    leads: np.ndarray,
) -> pd.DataFrame:
    """Return a table with a row for each value, given the ``parts`` that begin at row ``first``."""
    import pandas as pd

    windows = restored(fields)
    steps = np.arange(windows.steps)
    keys = pd.concat([keys_of(part, labels) for part in parts], ignore_index=True)
    table = keys_of(keys, labels, windows.origins(steps).repeat(windows.size) - first)
    table["step"] = np.tile(leads, windows.steps)
    table["valid_time"] = keys[labels[-1]].array[windows.positions(steps).ravel() - first]
    for name, own in zip(names, values, strict=True):
        table[name] = own.ravel()
    return table


def _steps(
    frame: pd.DataFrame, by: Sequence[Hashable], in_pairs: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return which rows begin a series, and which steps to the next row count."""
    counted = ~(begins := begins_series(frame, by))[1:]
    if in_pairs:
        counted[1::2] = False
    return begins, counted


def _as_times(index: pd.Index) -> pd.Index:
    """Return one of pandas' or xarray's indexes of times, or any other as it is."""
    import pandas as pd

    if isinstance(index, pd.CategoricalIndex):
        index = index.astype(index.categories.dtype)
    if isinstance(index, pd.PeriodIndex):
        return index.to_timestamp()
    if index.dtype.kind == "m":
        return pd.TimedeltaIndex(index)
    if index.dtype.kind == "M" or index.inferred_type in ("date", "datetime"):
        return pd.DatetimeIndex(index)
    if hasattr(index[0], "calendar"):
        import xarray

        return xarray.CFTimeIndex(index)
    return index


def _ticks(times: pd.Index, clock: str, unit: str) -> np.ndarray | None:
    """Read times on a clock, or return ``None`` if it does not suit them."""
    if clock == "months":
        return np.asarray(times.year, np.int64) * 12 + np.asarray(times.month)
    if clock != "elapsed":
        if not hasattr(times, "tz_localize"):
            return None
        ticks = times.tz_localize(None).as_unit(unit).asi8
        if clock == "local":
            return ticks
        weeks, weekdays = np.divmod(ticks // per_day(unit) + 3, 7)  # 1970 began on a Thursday
        return None if weekdays.max() > 4 else ticks - weeks * (2 * per_day(unit))
    if hasattr(times, "as_unit"):
        return times.as_unit(unit).asi8
    if hasattr(times, "calendar"):
        return times.asi8  # in microseconds
    values = np.asarray(times)
    is_whole = values.dtype.kind in "iu" or (values.dtype.kind == "f" and not (values % 1).any())
    return values.astype(np.int64) if is_whole else None
