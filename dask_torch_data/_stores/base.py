"""What all backends have in common. A backend is a place where chunks are kept."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, Self

import numpy as np
from dask.tokenize import tokenize

from dask_torch_data._context import FetchContext
from dask_torch_data._errors import DataUnavailableError
from dask_torch_data._graph.stamps import without_stamps
from dask_torch_data._shipped.chunks.meta import ChunkMeta
from dask_torch_data._stats import Counters
from dask_torch_data._stores.request import ChunkRequest, MetaRequest, WorkerRequest


class StoreTimedOut(DataUnavailableError):
    """A store's trouble has not passed within the time-out."""


class ChunkBackend(ABC):
    """Numbered chunks, given as each one's Dask key and the label of its source."""

    version = ""  # tells apart chunks with equal keys and no fingerprints

    def __init__(self, keys: list[Any], labels: list[str]) -> None:
        self.keys, self.labels = keys, labels
        self.ids = np.arange(len(keys))  # what messages call the chunks
        self.nbytes = np.zeros(len(keys), np.int64)
        self.schemas: list[Any] = [None] * len(keys)
        self.fingerprints: list[int | None] = [None] * len(keys)
        # A summary of each table chunk's index, if it was seen.
        self.row_labels: list[Any] = [None] * len(keys)

    @abstractmethod
    def fetch(self, requests: Sequence[ChunkRequest], context: FetchContext) -> None:
        """Complete every request, or raise."""

    @abstractmethod
    def close(self) -> None:
        """Free the chunks. This may run in a finalizer."""

    @property
    def is_same_host(self) -> bool:
        """Whether rows may be written into shared memory by other processes."""
        return False

    @property
    def place(self) -> Hashable | None:
        """Equal for backends whose chunks can be `joined` in one, or ``None`` if they cannot."""
        return None

    def joined(self, chunks: Sequence[tuple[Any, int]]) -> ChunkBackend:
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

    def contents(self, chunks: range) -> Any:
        """Return a value that is equal only for chunks that hold the same, also in another job."""
        own = slice(chunks.start, chunks.stop)
        # With the place, since no checksum sees into objects.
        return self.keys[own], self.fingerprints[own], self.place, self.version

    @property
    def described_at_once(self) -> int:
        return 256

    def describe(self, chunks: Sequence[int]) -> list[ChunkMeta]:
        step = self.described_at_once
        parts = (chunks[start : start + step] for start in range(0, len(chunks), step))
        return [meta for part in parts for meta in self._describe_some(part)]

    def _describe_some(self, chunks: Sequence[int]) -> list[ChunkMeta]:
        request = MetaRequest(np.array(chunks, np.intp))
        self.fetch([request], FetchContext())
        return [request.metas[chunk] for chunk in chunks]

    def remembered(
        self, what: str, chunks: Sequence[int], measure: Callable[[Sequence[int]], list[Any]]
    ) -> list[Any]:
        """Return ``measure(chunks)``, or what an earlier reader found, if that saves loads."""
        return measure(chunks)

    def expect(self, metas: list[ChunkMeta]) -> None:
        """Record what every chunk must be like, before any row is read."""
        self.nbytes[:] = [meta["nbytes"] for meta in metas]
        self.row_labels = [meta.get("row_labels") for meta in metas]
        labels: dict[str, tuple[Any, ...]] = {}  # one copy for each source, to keep pickles small
        last = None
        for chunk, meta in enumerate(metas):
            if meta is not last:  # on-demand chunks of one shape share theirs
                kind, shape, columns = (last := meta)["schema"]
                shared = labels.setdefault(self.labels[chunk], columns)
                schema = kind, shape, shared if shared == columns else columns
            self.schemas[chunk] = schema

    def message(
        self, parts: list[WorkerRequest], context: FetchContext, with_specs: bool = False
    ) -> Any:
        """Return what is sent to the process that has these chunks."""
        return [
            request.message(self.ids[chunks], counts, run, with_specs)
            for request, run, chunks, counts in parts
        ]

    def index_of(self, chunk: int) -> Any:
        """Return the index of a table's chunk."""
        raise NotImplementedError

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

    def changed_error(self, chunk: int, schema: Any = None) -> Exception:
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
    threads: int

    @abstractmethod
    def reserve(
        self, owner: str, chunks: Sequence[int], spare: int | None, counters: Counters | None = None
    ) -> None:
        """Replace a lease, without waiting for its chunks. See `Leases.update`.

        The loads that this starts are added to ``counters``.
        """

    @property
    def described_at_once(self) -> int:
        return 2 * max(self.threads, 2)

    def digest(self, chunks: range) -> str:
        # The values are not known. Ranks may have copies of the files, with other dates.
        return tokenize(without_stamps(repr(self.keys[chunks.start : chunks.stop])))

    def sizes(self, chunks: Sequence[int]) -> dict[int, int]:
        return {chunk: int(self.nbytes[chunk]) for chunk in chunks}

    def changed_error(self, chunk: int, schema: Any = None) -> Exception:
        return DataUnavailableError(
            f"{self.title(chunk)} should be {self.schemas[chunk]}, but it loaded as {schema}. "
            "With persist=False, a chunk must have the kind, shape and columns that its Dask "
            "collection declares, every time. If its files have changed, publish and open them "
            "again."
        )
