"""What a source wants from its chunks, and what all places that keep chunks have in common."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

import numpy as np
from dask.tokenize import tokenize
from dask.typing import Key

from dask_torch_data._cluster.endpoint import ClusterLink
from dask_torch_data._context import FetchContext
from dask_torch_data._errors import DataUnavailableError
from dask_torch_data._graph.stamps import without_stamps
from dask_torch_data._shipped.chunks.meta import ChunkMeta, Schema
from dask_torch_data._shipped.chunks.protocol import Operation
from dask_torch_data._stats import Counters

if TYPE_CHECKING:
    import pandas

T = TypeVar("T")

# Gives an array that holds some chunks, and the row at which each begins there, if there is one.
AsOne = Callable[[list[np.ndarray]], tuple[np.ndarray, np.ndarray] | None]


class ChunkRequest(ABC):
    """Entries to take, each from one chunk. An entry is usually a row.

    The entries are sorted by worker, so that each worker answers one consecutive run of them.

    Parameters
    ----------
    chunks : array of int
        Each entry's chunk, by its number in the backend.
    subjects : sequence of str
        What to call each column in an error.
    """

    operation: str  # see `_shipped.chunks.take`
    places: list[int] | None = None  # of the columns to take from a table's chunks, if not all
    may_refer = False  # see `refer_to`
    runs_user_code = False  # which may take any time, and may crash a worker
    aside = _aside_counts = np.empty(0, np.intp)  # chunks that no worker is asked for

    def __init__(self, chunks: np.ndarray, subjects: Sequence[str] = ()) -> None:
        self.chunks, self.subjects = chunks, subjects
        counts = np.bincount(chunks)
        self.used = counts.nonzero()[0]
        self.counts = counts[self.used]

    def set_aside(self, chosen: np.ndarray) -> None:
        """Leave those of the ``used`` chunks that a mask chooses to the caller. They come last."""
        self.aside = np.append(self.aside, self.used[chosen])
        self._aside_counts = np.append(self._aside_counts, self.counts[chosen])
        self.used, self.counts = self.used[~chosen], self.counts[~chosen]

    def part_set_aside(self) -> WorkerRequest:
        run = slice(int(self.counts.sum()), len(self.chunks))
        return WorkerRequest(self, run, self.aside, self._aside_counts)

    def message(
        self, ids: np.ndarray, counts: np.ndarray, run: slice, with_specs: bool = False
    ) -> Operation:
        """Return one run as an operation, given its chunks' ids.

        ``with_specs``, it holds also what a worker is expected to remember.
        """
        if self.places is None:
            return self.operation, ids, counts, self.arguments(run)
        return "some columns", ids, counts, (self.places, self.operation, self.arguments(run))

    @abstractmethod
    def begin(self, order: np.ndarray) -> None:
        """Get ready for the entries to come in this order. A retry begins again."""

    @abstractmethod
    def arguments(self, run: slice) -> tuple[object, ...]:
        """Return the operation's arguments for one run of that order."""

    @abstractmethod
    def receive(self, run: slice, answer: Any) -> list[memoryview]:
        """Take a run's answer, and return where the bytes that follow it belong."""

    def refer_to(self, chunks: list[Any], as_one: AsOne) -> int:
        """Note where the entries are in the ``used`` chunks, in place of copying them from there.

        Return their bytes, or 0 if they must be copied.
        """
        return 0

    def error_for(self, run: slice, reason: str, *details: Any) -> Exception | None:
        """Return the error for a refusal that only this kind of request meets."""
        return None


class MetaRequest(ChunkRequest):
    """Asks for one value about each chunk, which is its `ChunkMeta` unless told otherwise."""

    operation = "describe"

    def begin(self, order: np.ndarray) -> None:
        self._order = order
        self.metas: dict[int, Any] = {}

    def arguments(self, run: slice) -> tuple[object, ...]:
        return ()

    def receive(self, run: slice, answer: list[object]) -> list[memoryview]:
        self.metas.update(zip(self.chunks[self._order[run]].tolist(), answer, strict=True))
        return []


class WorkerRequest(NamedTuple):
    """The part of a request that one worker answers: ``counts[i]`` entries of ``chunks[i]``."""

    request: ChunkRequest
    run: slice
    chunks: np.ndarray
    counts: np.ndarray


def divide(
    requests: Sequence[ChunkRequest], worker_of: np.ndarray
) -> dict[int, list[WorkerRequest]]:
    """Sort each request's entries by worker and then by chunk, and return each worker's parts."""
    parts: dict[int, list[WorkerRequest]] = {}
    for request in requests:
        by_worker = worker_of[request.used].argsort(kind="stable")
        used, counts = request.used[by_worker], request.counts[by_worker]
        # With keys of 8 or 16 bits, NumPy's stable sort is a radix sort.
        ranked = np.append(used, request.aside)
        rank = np.empty(len(worker_of), np.min_scalar_type(len(ranked)))
        rank[ranked] = np.arange(len(ranked))
        request.begin(rank.take(request.chunks).argsort(kind="stable"))
        workers = worker_of[used]
        cuts = (workers[1:] != workers[:-1]).nonzero()[0] + 1
        start = 0
        for first, last in itertools.pairwise([0, *cuts.tolist(), len(used)] if len(used) else []):
            run = slice(start, start := start + int(counts[first:last].sum()))
            part = WorkerRequest(request, run, used[first:last], counts[first:last])
            parts.setdefault(int(workers[first]), []).append(part)
    return parts


def needed(requests: Sequence[ChunkRequest]) -> np.ndarray:
    """Return the chunks that these requests take from."""
    return np.unique(np.concatenate([np.empty(0, np.intp), *(one.used for one in requests)]))


class StoreTimedOut(DataUnavailableError):
    """A store's trouble has not passed within the time-out."""


class ChunkBackend(ABC):
    """Numbered chunks, given as each one's Dask key and the label of its source.

    Attributes
    ----------
    cluster : ClusterLink or None
        Holds the chunks, if they are on a cluster.
    version : str
        Tells apart chunks with equal keys and no fingerprints.
    """

    cluster: ClusterLink | None = None
    version = ""
    described_at_once = 256

    def __init__(self, keys: Sequence[Key], labels: list[str]) -> None:
        self.keys, self.labels = keys, labels
        self.ids = np.arange(len(keys))  # what messages call the chunks
        self.nbytes = np.zeros(len(keys), np.int64)
        self.schemas: list[Schema | None] = [None] * len(keys)
        self.fingerprints: list[int | None] = [None] * len(keys)
        # The `Summary` of each table chunk's index, if it was seen.
        self.row_labels: list[Any] = [None] * len(keys)

    @abstractmethod
    def fetch(self, requests: Sequence[ChunkRequest], context: FetchContext) -> None:
        """Complete every request, or raise."""

    @abstractmethod
    def close(self) -> None:
        """Free the chunks. This may run in a finalizer."""

    @property
    def place(self) -> Hashable:
        """Equal for backends whose chunks can be `joined` in one, or ``None`` if they cannot."""
        return None

    def joined(self, chunks: Sequence[tuple[Self, int]]) -> ChunkBackend:
        """Return a backend of these chunks, each given as a backend of this place and a number."""
        raise NotImplementedError

    def _described_as(self, chunks: Sequence[tuple[ChunkBackend, int]]) -> Self:
        self.nbytes[:] = [backend.nbytes[chunk] for backend, chunk in chunks]
        for name in ("keys", "labels", "schemas", "fingerprints"):
            setattr(self, name, [getattr(backend, name)[chunk] for backend, chunk in chunks])
        return self

    def digest(self, chunks: range) -> str:
        """Return a value that differs between processes whose chunks hold different data."""
        return tokenize(self.fingerprints[chunks.start : chunks.stop])

    def contents(self, chunks: range) -> object:
        """Return a value that is equal only for chunks that hold the same, also in another job."""
        own = slice(chunks.start, chunks.stop)
        # With the place, since no checksum sees into objects.
        return self.keys[own], self.fingerprints[own], self.place, self.version

    def describe(self, chunks: Sequence[int]) -> list[ChunkMeta]:
        step = self.described_at_once
        parts = (chunks[start : start + step] for start in range(0, len(chunks), step))
        return [meta for part in parts for meta in self.remembered("meta", part, self._ask_about)]

    def index_of(self, chunk: int) -> pandas.Index:
        """Return the index of a table's chunk."""
        return self._ask_about([chunk], "index")[0]

    def _ask_about(self, chunks: Sequence[int], operation: str = "describe") -> list[Any]:
        request = MetaRequest(np.array(chunks, np.intp))
        request.operation = operation
        self.fetch([request], FetchContext())
        return [request.metas[chunk] for chunk in chunks]

    def remembered(
        self, what: str, chunks: Sequence[int], measure: Callable[[Sequence[int]], list[T]]
    ) -> list[T]:
        """Return ``measure(chunks)``, or what an earlier reader found, if that saves loads."""
        return measure(chunks)

    def expect(self, metas: list[ChunkMeta]) -> None:
        """Record what every chunk must be like, before any row is read."""
        self.nbytes[:] = [meta["nbytes"] for meta in metas]
        self.fingerprints = [meta["fingerprint"] for meta in metas]
        self.row_labels = [meta.get("row_labels") for meta in metas]
        labels: dict[str, tuple[Hashable, ...]] = {}  # one for each source, to keep pickles small
        last = None
        for chunk, meta in enumerate(metas):
            if meta is not last:  # on-demand chunks of one shape share theirs
                kind, shape, columns = (last := meta)["schema"]
                shared = labels.setdefault(self.labels[chunk], columns)
                schema = kind, shape, shared if shared == columns else columns
            self.schemas[chunk] = schema

    def title(self, chunk: int) -> str:
        return f"Chunk {self.keys[chunk]!r} of {self.labels[chunk]}"

    def error_for(
        self, parts: list[WorkerRequest], reason: str, number: int, *details: Any
    ) -> Exception:
        """Return the error for a reply that no retry would change."""
        request, run, chunks, _ = parts[number]
        if error := request.error_for(run, reason, *details):
            return error
        if reason == "raised":
            return details[0]
        if reason == "unrepresentable":
            return ValueError(f"{request.subjects[details[0]]} {details[1]}")
        if reason == "failed":
            return DataUnavailableError(
                f"Rows could not be taken from {self.labels[chunks[0]]}: {details[0]}. "
                "Check that its chunks are what its Dask collection declares."
            )
        return self.changed_error(chunks[details[0]], *details[1:])

    def changed_error(self, chunk: int, schema: Schema | None = None) -> Exception:
        how = f": it is {schema}, not {self.schemas[chunk]}" if schema else ""
        return DataUnavailableError(
            f"{self.title(chunk)} was computed again, and has different rows now{how}. They would "
            "not pair with the others. Publish or persist the data again and reopen it. To survive "
            "this, make its computation deterministic, or save it to files that do not change."
        )

    def failed_error(self, chunk: int, cause: str) -> Exception:
        return DataUnavailableError(
            f"{self.title(chunk)} cannot be computed: {cause}. Repair or restore what it is read "
            "from, then publish and open the data again."
        )

    def trouble_error(self, chunk: int, cause: str, timeout: float) -> Exception:
        return StoreTimedOut(
            f"{self.title(chunk)} could not be read from its store for {timeout:g} s: {cause}. "
            "Check the store and the network, or raise torch-data.timeout, and read again."
        )


class OnDemandBackend(ChunkBackend):
    """A backend that has in memory only the chunks that readers have leased."""

    folders: Collection[str] = ()  # that the chunks are read from, as far as is known
    memory: int  # bytes that could be used at most, or 0 if that is not known

    @abstractmethod
    def reserve(
        self, owner: str, chunks: Sequence[int], spare: int | None, counters: Counters | None = None
    ) -> None:
        """Replace a lease, without waiting for its chunks. See `Leases.update`.

        The loads that this starts are added to ``counters``.
        """

    def _note_capacity(self, threads: int, memory: int) -> None:
        self.memory, self.described_at_once = memory, 2 * max(threads, 2)

    def digest(self, chunks: range) -> str:
        # The values are not known. Ranks may have copies of the files, with other dates.
        return tokenize(without_stamps(repr(self.keys[chunks.start : chunks.stop])))

    def sizes(self, chunks: Sequence[int]) -> dict[int, int]:
        return {chunk: int(self.nbytes[chunk]) for chunk in chunks}

    def changed_error(self, chunk: int, schema: Schema | None = None) -> Exception:
        return DataUnavailableError(
            f"{self.title(chunk)} should be {self.schemas[chunk]}, but it loaded as {schema}. "
            "With persist=False, a chunk must have the kind, shape and columns that its Dask "
            "collection declares, every time. If its files have changed, publish and open them "
            "again."
        )
