"""A small weather grid, and windows worked out with nothing but xarray's own ``isel``."""

import itertools

import numpy as np
import pandas as pd
import xarray as xr
from hypothesis import strategies as st


def weather(calendar=None, time=6, lat=5, lon=7):
    """Every value differs, and the variables have their dimensions in several orders."""
    sizes = {"time": time, "lat": lat, "lon": lon, "level": 2}
    counter = itertools.count(0, time * lat * lon * 2)

    def variable(*dims, dtype="float32"):
        shape = [sizes[dim] for dim in dims]
        return dims, (np.arange(np.prod(shape)).reshape(shape) + next(counter)).astype(dtype)

    times = pd.date_range("2001-02-26", periods=time)
    if calendar:
        times = xr.date_range("2001-02-26", periods=time, calendar=calendar, use_cftime=True)
    variables = {
        "height": variable("lat", "lon"),
        "heat": (*variable("time", "lat", "lon"), {"units": "K"}),
        "wind": variable("level", "lon", "time", "lat", dtype="float64"),
        "sun": variable("time", dtype="int32"),
        "pressure": variable("level"),
        "radius": variable(),
    }
    coords = {
        "time": times,
        "lat": ("lat", np.linspace(60, 40, lat), {"units": "degrees_north"}),
        "lon": np.arange(lon) * 2.5,
        "area": variable("lon", "lat"),
        "member": "control",
    }
    return xr.Dataset(variables, coords, {"title": "weather"})


@st.composite
def options(draw, sizes, covering=False):
    """Draw the arguments of `windows` for some of these dimensions, in any order."""
    dims = draw(st.permutations(list(sizes)))[: draw(st.integers(1, len(sizes)))]
    drawn = {name: {} for name in ("size", "stride", "dilation", "start", "stop")}
    for dim in dims:
        length = sizes[dim]
        if not covering and draw(st.booleans()):
            start = drawn["start"][dim] = draw(st.integers(0, length - 1))
            drawn["stop"][dim] = draw(st.integers(start + 1, length))
            length = drawn["stop"][dim] - start
            drawn["dilation"][dim] = draw(st.integers(1, 3))
        most = (length - 1) // drawn["dilation"].get(dim, 1) + 1
        size = drawn["size"][dim] = draw(st.sampled_from([*range(1, most + 1), None]))
        if draw(st.booleans()):
            drawn["stride"][dim] = draw(st.integers(1, (size or most) if covering else 9))
    stops_short = any(
        (sizes[dim] - (drawn["size"][dim] or sizes[dim])) % stride
        for dim, stride in drawn["stride"].items()
    )
    edges = ["shift"] if covering and stops_short else ["drop", "shift"]
    return {**drawn, "edge": draw(st.sampled_from(edges))}


def slices(sizes, size, stride, dilation, start, stop, edge):
    """Return every window as the argument of ``isel``, and their number along each dimension."""
    along = []
    for dim in size:
        used, step = range(sizes[dim])[start.get(dim) : stop.get(dim)], dilation.get(dim, 1)
        reach = ((size[dim] or len(used[::step])) - 1) * step + 1
        origins = set(range(used.start, used.stop - reach + 1, stride.get(dim, 1)))
        origins |= {used.stop - reach} if edge == "shift" else set()
        along.append([slice(origin, origin + reach, step) for origin in sorted(origins)])
    windows = [dict(zip(size, one, strict=True)) for one in itertools.product(*along)]
    return windows, tuple(map(len, along))
