"""What the scheduler knows about names, and about the jobs that read them. No worker is asked."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import pickle
import statistics
import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import dask
import numpy as np
from dask.utils import format_bytes
from distributed import Client
from toolz import groupby

from dask_torch_data._cli.shell import one_line, printable, table
from dask_torch_data._cluster import bounded
from dask_torch_data._cluster.client import look_up
from dask_torch_data._cluster.connections import ConnectionPool
from dask_torch_data._cluster.endpoint import Endpoint
from dask_torch_data._cluster.session import BETWEEN_REPORTS, SchedulerLost
from dask_torch_data._compat import graph as graph_compat
from dask_torch_data._errors import DataUnavailableError, NameNotFoundError
from dask_torch_data._graph.recipe import Recipe, is_array
from dask_torch_data._sources import inputs, labelled, opener

if TYPE_CHECKING:
    import dask.array as da
    import dask.dataframe as dd
    import xarray

_FROM_WORST = ("lost", "computing", "on demand", "in memory")

Report = dict[str, Any]

_REFRESH_SECONDS = 2.0
_SILENT_SECONDS = 4 * BETWEEN_REPORTS
_MOST_SHOWN = 3  # hosts or names of one job


@dataclasses.dataclass
class Facts:
    """A name's data. ``None`` stands for what is not known without reading it.

    Attributes
    ----------
    state : str
        ``"in memory"``, ``"on demand"``, ``"computing"``, ``"lost"``, ``"on the scheduler"`` for
        a value that is no Dask array or frame, or ``"unreadable"``. The last may have a `problem`.
    tiles : int
        How many chunks one row crosses.
    rows_along : hashable or None
        For an ``xarray.Dataset``, the first dimension of its largest variable, which has `shape`.
    old_bytes : int
        The workers' memory that earlier versions still take, with all of their copies.
    """

    name: str
    kind: str = "unknown"
    state: str = "unreadable"
    problem: str = ""
    shape: list[int | None] | None = None
    dtype: str | None = None
    columns: dict[str, str] | None = None
    chunks: int = 0
    tiles: int = 1
    chunk_bytes: list[int] | None = None
    workers_with: Sequence[Sequence[str]] = ()
    rows_along: Hashable = None
    published: datetime.datetime | None = None
    old_bytes: int = 0

    def note(self, history: Mapping[str, tuple[float | None, int]]) -> Facts:
        when, self.old_bytes = history.get(self.name, (None, 0))
        self.published = (
            None if when is None else datetime.datetime.fromtimestamp(int(when)).astimezone()
        )
        return self

    @property
    def nbytes(self) -> int | None:
        return None if self.chunk_bytes is None else sum(self.chunk_bytes)

    def by_worker(self) -> dict[str, dict[str, int]]:
        shares: dict[str, dict[str, int]] = {}
        for chunk, workers in enumerate(self.workers_with):
            for worker in workers:
                share = shares.setdefault(worker, {"chunks": 0, "bytes": 0})
                share["chunks"] += 1
                share["bytes"] += self.chunk_bytes[chunk] if self.chunk_bytes else 0
        return dict(sorted(shares.items()))

    def as_json(self) -> dict[str, object]:
        fields = ("name", "kind", "state", "shape", "dtype", "columns", "chunks")
        return {
            **{field: getattr(self, field) for field in fields},
            "bytes": self.nbytes,
            "old_bytes": self.old_bytes,
            "published": self.published and self.published.isoformat(),
            "workers": self.by_worker(),
            "problem": self.problem or None,
        }


def of(client: Client, name: str) -> Facts:
    value = look_up(client, name)
    if labelled.is_dataset(value) and labelled.collections(value):
        with Endpoint.of(client).joined() as connections, bounded.computing(client):
            return _of_dataset(connections, name, value)
    if inputs.is_dask_frame(value) or (dask.is_dask_collection(value) and is_array(value)):
        with Endpoint.of(client).joined() as connections, bounded.computing(client):
            return _of_collection(connections, name, value)
    facts = Facts(name, type(value).__name__, "on the scheduler")
    if isinstance(value, np.ndarray) or inputs.is_pandas(value):
        facts.shape = list(value.shape)
        _note_types(facts, value)
    return facts


def of_all(client: Client, listed: Sequence[str]) -> list[Facts]:
    """Like `of`, but one odd name does not hide the others."""
    found = []
    for name in listed:
        try:
            found.append(of(client, name))
        except NameNotFoundError:
            pass  # unpublished just now
        except Exception as error:
            silent = isinstance(error, SchedulerLost) or isinstance(error.__cause__, TimeoutError)
            if isinstance(error, DataUnavailableError) and (silent or client.status != "running"):
                raise
            found.append(Facts(name, problem=one_line(error)))
    return found


def _of_collection(connections: ConnectionPool, name: str, value: da.Array | dd.DataFrame) -> Facts:
    meta = graph_compat.meta_of(value)
    recipe = Recipe.of([value], on_demand=True)  # as when it is opened
    facts = Facts(name, chunks=len(recipe.keys), state="on demand")
    _note_types(facts, meta)
    if is_array(value):
        facts.kind = "array" if isinstance(meta, np.ndarray) else "sparse array"
        facts.shape = [None if np.isnan(length) else int(length) for length in value.shape]
        facts.tiles = int(np.prod(value.numblocks[1:]))
    else:
        facts.kind = "dataframe" if meta.ndim == 2 else "series"
        facts.shape = [None, *meta.shape[1:]]

    shapes = None
    needed = recipe.inputs if recipe.graph else recipe.keys
    reply = connections.session.call("inspect", keys=needed)
    if "failure" in reply:
        facts.state, facts.problem = "lost", reply["failure"][1] or "the scheduler has no recipe"
    elif not recipe.graph:
        facts.workers_with = reply["workers"]
        facts.state = "in memory" if all(facts.workers_with) else "computing"
        if all(reply["metas"]):  # left by publish, or by the first reader
            metas = list(map(pickle.loads, reply["metas"]))
            shapes = [one["schema"][1] for one in metas]
            facts.chunk_bytes = [int(one["nbytes"]) for one in metas]
        elif facts.state == "in memory":
            facts.chunk_bytes = list(reply["nbytes"])
    if shapes is None:
        with contextlib.suppress(OSError):  # Parquet files that only the workers see
            shapes = opener.declared_shapes(value)
        if shapes and facts.kind == "array" and facts.chunk_bytes is None:
            facts.chunk_bytes = [int(np.prod(shape)) * meta.dtype.itemsize for shape in shapes]
    if shapes and facts.shape[:1] == [None]:
        facts.shape[0] = sum(shape[0] for shape in shapes[:: facts.tiles])
    return facts


def _of_dataset(connections: ConnectionPool, name: str, dataset: xarray.Dataset) -> Facts:
    """Add up the facts of an ``xarray.Dataset``'s variables, which are shown as its columns."""
    parts = [
        _of_collection(connections, name, one) for one in labelled.collections(dataset).values()
    ]
    worst = min(parts, key=lambda one: _FROM_WORST.index(one.state))
    largest = max(dataset.values(), key=lambda one: one.size)
    facts = Facts(name, "xarray dataset", worst.state, worst.problem, list(largest.shape))
    facts.rows_along = next(iter(largest.dims), None)
    facts.columns = {str(label): str(one.dtype) for label, one in dataset.items()}
    facts.chunks = sum(one.chunks for one in parts)
    if all(one.chunk_bytes for one in parts):
        facts.chunk_bytes = [nbytes for one in parts for nbytes in one.chunk_bytes or ()]
    if all(one.workers_with for one in parts):
        facts.workers_with = [workers for one in parts for workers in one.workers_with]
    return facts


def _note_types(facts: Facts, sample: Any) -> None:
    if hasattr(sample, "columns"):
        facts.columns = {str(label): str(dtype) for label, dtype in sample.dtypes.items()}
    else:
        facts.dtype = str(sample.dtype)


def listing(found: Sequence[Facts]) -> str:
    rows: list[Sequence[object]] = [
        ("NAME", "KIND", "SHAPE", "TYPE", "SIZE", "CHUNKS", "STATE", "PUBLISHED", "OLD VERSIONS")
    ]
    for one in found:
        what = one.name, one.kind, _shape(one), _types(one), _size(one), one.chunks or "-"
        rows.append((*what, one.state, *_past(one)))
    return table(rows)


def headline(facts: Facts) -> str:
    size = "" if facts.nbytes is None else f"{_size(facts)} in "
    chunks = f"{facts.chunks:,} chunk{'s' * (facts.chunks != 1)}"
    return f"{facts.name!r}: {facts.kind} of {_shape(facts)}, {size}{chunks}, {facts.state}"


def description(facts: Facts) -> str:
    chunks = f"{facts.chunks:,}"
    if sizes := facts.chunk_bytes:
        least, usual, most = (format_bytes(f(sizes)) for f in (min, statistics.median_low, max))
        chunks += f" of {usual}" if least == most else f" of {least} to {most}, median {usual}"
    rows = [
        ("name", facts.name),
        ("kind", facts.kind),
        ("shape", _shape(facts)),
        ("type", _types(facts)),
        ("size", _size(facts)),
        ("chunks", chunks if facts.chunks else "-"),
        ("state", f"{facts.state}: {facts.problem}" if facts.problem else facts.state),
        *zip(("published", "old versions"), _past(facts), strict=True),
    ]
    tables = [table(rows)]
    if facts.columns:
        tables.append(table([("COLUMN", "TYPE"), *facts.columns.items()]))
    if shares := facts.by_worker():
        held = [(who, one["chunks"], format_bytes(one["bytes"])) for who, one in shares.items()]
        tables.append(table([("WORKER", "CHUNKS", "SIZE"), *held]))
    return "\n\n".join(tables)


def _past(facts: Facts) -> tuple[str, str]:
    when = f"{facts.published:%Y-%m-%d %H:%M}" if facts.published else "?"
    return when, format_bytes(facts.old_bytes) if facts.old_bytes else "-"


def _shape(facts: Facts) -> str:
    lengths = ("?" if length is None else f"{length:,}" for length in facts.shape or ())
    return " x ".join(lengths) or "-"


def _types(facts: Facts) -> str:
    if facts.columns is None:
        return facts.dtype or "-"
    kinds = set(facts.columns.values())
    return kinds.pop() if len(kinds) == 1 else "mixed"


def _size(facts: Facts) -> str:
    return "?" if facts.nbytes is None else format_bytes(facts.nbytes)


def watch(client: Client) -> Iterator[list[Report]]:
    """Yield the jobs now, and again every few seconds."""
    with Endpoint.of(client).joined() as connections:
        while True:
            # A process reports once for each of its connections.
            reports = connections.session.call("readers")
            processes = {(one["host"], one["process"]): one for one in reports}
            ranks = groupby(itemgetter("host", "pid"), processes.values())
            jobs = groupby(
                itemgetter("job", "program"), (_rank(ranks[key]) for key in sorted(ranks))
            )
            yield [_job(job, program, jobs[job, program]) for job, program in sorted(jobs)]
            time.sleep(_REFRESH_SECONDS)


def _rank(processes: list[Report]) -> Report:
    """Add up a rank and those of its loader workers that have opened datasets themselves."""
    for one in processes:
        if one["age"] > _SILENT_SECONDS:
            one.update(rows_per_second=0.0, share_waiting=None, bottleneck="silent", advice=[])
    return max(processes, key=_how_held_up) | {
        "names": [name for one in processes for name in one["names"]],
        "rows_per_second": sum(one["rows_per_second"] for one in processes),
    }


def _job(job: str, program: str, ranks: list[Report]) -> Report:
    """Ranks wait for each other, so the one that is held up most sets a job's pace."""
    shares = [one["share_waiting"] for one in ranks if one["share_waiting"] is not None]
    slowest = max(ranks, key=_how_held_up)
    own = ("host", "pid", "rows_per_second", "share_waiting", "bottleneck", "age")
    return {
        "job": job,
        "program": program,
        "hosts": sorted({one["host"] for one in ranks}),
        "names": sorted({name for one in ranks for name in one["names"]}),
        "rows_per_second": sum(one["rows_per_second"] for one in ranks),
        "share_waiting": statistics.mean(shares) if shares else None,
        "bottleneck": slowest["bottleneck"],
        "advice": list(slowest["advice"]),
        "ranks": [{key: one[key] for key in own} for one in ranks],
    }


def _how_held_up(rank: Report) -> tuple[bool, bool, float]:
    cause = rank["bottleneck"] or "training"
    share = -1 if rank["share_waiting"] is None else rank["share_waiting"]
    return cause == "silent", not cause.startswith("training"), share


def job_listing(jobs: list[Report]) -> str:
    if not jobs:
        return "No job is reading."
    rows = [
        (
            one["job"],
            one["program"],
            _some(one["hosts"]),
            len(one["ranks"]),
            _some(one["names"]),
            f"{one['rows_per_second']:,.0f}",
            "-" if one["share_waiting"] is None else f"{one['share_waiting']:.0%}",
            one["bottleneck"] or "-",
        )
        for one in jobs
    ]
    heads = "JOB", "PROGRAM", "HOSTS", "RANKS", "NAMES", "ROWS/S", "WAITING", "BOTTLENECK"
    slow = [one for one in jobs if one["bottleneck"] != "training"]
    advice = [printable(f"{one['job']}: {line}") for one in slow for line in one["advice"]]
    return "\n".join([table([heads, *rows]), "", *advice]).rstrip()


def _some(texts: list[str]) -> str:
    more = len(texts) - _MOST_SHOWN
    return ",".join(texts[:_MOST_SHOWN]) + f",+{more}" * (more > 0) or "-"
