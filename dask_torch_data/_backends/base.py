"""What all homes have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from dask.tokenize import tokenize

from dask_torch_data._backends.request import ChunkRequest, Describe, WorkerRequest
from dask_torch_data._chunks.meta import ChunkMeta
from dask_torch_data._context import FetchContext
from dask_torch_data._errors import DataUnavailableError


class ChunkBackend(ABC):
    """Numbered chunks, given as each one's Dask key and the label of its source."""

    def __init__(self, keys: list[Any], labels: list[str]) -> None:
        self.keys, self.labels = keys, labels
        self.names = np.arange(len(keys))  # what requests call the chunks
        self.nbytes = np.zeros(len(keys), np.int64)
        self.outlines: list[Any] = [None] * len(keys)
        self.fingerprints: list[int | None] = [None] * len(keys)

    @abstractmethod
    def fetch(self, requests: Sequence[ChunkRequest], context: FetchContext) -> None:
        """Complete every gather, or raise."""

    @abstractmethod
    def close(self) -> None:
        """Free the chunks. This may run in a finalizer."""

    @property
    def is_same_host(self) -> bool:
        """Whether rows may be written into shared memory by other processes."""
        return False

    def digest(self, chunks: range) -> str:
        """Return a value that differs between processes whose chunks hold different data."""
        return tokenize(self.fingerprints[chunks.start : chunks.stop])

    def describe(self, chunks: Sequence[int]) -> list[ChunkMeta]:
        gather = Describe(np.array(chunks, np.intp))
        self.fetch([gather], FetchContext())
        return [gather.metas[chunk] for chunk in chunks]

    def expect(self, metas: list[ChunkMeta]) -> None:
        """Settle what every chunk must be like, before any row is read."""
        self.nbytes[:] = [summary["nbytes"] for summary in metas]
        labels: dict[str, tuple[Any, ...]] = {}  # one copy for each source, to keep pickles small
        for chunk, summary in enumerate(metas):
            kind, shape, columns = summary["outline"]
            if (shared := labels.setdefault(self.labels[chunk], columns)) == columns:
                columns = shared
            self.outlines[chunk] = kind, shape, columns

    def asks(self, shares: list[WorkerRequest]) -> list[Any]:
        return [
            (gather.operation, self.names[chunks], counts, gather.arguments(run))
            for gather, run, chunks, counts in shares
        ]

    def title(self, chunk: int) -> str:
        return f"Chunk {self.keys[chunk]!r} of {self.labels[chunk]}"

    def refusal(
        self, shares: list[WorkerRequest], reason: str, ask: int, *details: Any
    ) -> Exception:
        """Return the error for a reply that no retry would change."""
        gather, _, chunks, _ = shares[ask]
        if reason == "unrepresentable":
            return ValueError(f"{gather.subjects[details[0]]} {details[1]}")
        if reason == "failed":
            return DataUnavailableError(
                f"Rows could not be taken from {self.labels[chunks[0]]}: {details[0]}. "
                "Check that its chunks are what its Dask collection declares."
            )
        return self.changed(chunks[details[0]], *details[1:])

    def changed(self, chunk: int, outline: Any = None) -> Exception:
        how = f": it is {outline}, not {self.outlines[chunk]}" if outline else ""
        return DataUnavailableError(
            f"{self.title(chunk)} was computed again, and has different rows now{how}. They would "
            "not pair with the others. Publish or persist the data again and reopen it. To survive "
            "this, make its computation deterministic, or save it to files that do not change."
        )

    def failed(self, chunk: int, cause: str) -> Exception:
        return DataUnavailableError(
            f"{self.title(chunk)} cannot be computed: {cause}. Repair or restore what it is read "
            "from, then publish and open the data again."
        )


class OnDemandBackend(ChunkBackend):
    """A home that has in memory only the chunks that readers have leased."""

    memory: int  # bytes that could be used at most, or 0 if that is not known
    threads: int

    @abstractmethod
    def reserve(self, holder: str, chunks: Sequence[int], spare: int | None) -> None:
        """Replace a lease, without waiting. See `Leases.update`."""

    def describe(self, chunks: Sequence[int]) -> list[ChunkMeta]:
        step = 2 * max(self.threads, 2)
        parts = [chunks[start : start + step] for start in range(0, len(chunks), step)]
        return [summary for part in parts for summary in self._describe_some(part)]

    def digest(self, chunks: range) -> str:
        return tokenize(repr(self.keys[chunks.start : chunks.stop]))  # the values are not known

    def _describe_some(self, chunks: Sequence[int]) -> list[ChunkMeta]:
        return super().describe(chunks)

    def sizes(self, chunks: Sequence[int]) -> dict[int, int]:
        return {chunk: int(self.nbytes[chunk]) for chunk in chunks}

    def changed(self, chunk: int, outline: Any = None) -> Exception:
        return DataUnavailableError(
            f"{self.title(chunk)} should be {self.outlines[chunk]}, but it loaded as {outline}. "
            "With persist=False, a chunk must have the kind, shape and columns that its Dask "
            "collection declares, every time. If its files have changed, open them again."
        )
