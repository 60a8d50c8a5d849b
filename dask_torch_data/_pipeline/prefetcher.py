"""Connects the samplers of a dataset to its reads, in this process and in loader workers."""

from __future__ import annotations

import struct
import threading
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from torch.utils.data import get_worker_info

from dask_torch_data import _config, _forking
from dask_torch_data._pipeline.cursor import Follower, Part
from dask_torch_data._pipeline.fetch import Span
from dask_torch_data._pipeline.index_buffer import Tape
from dask_torch_data._pipeline.reservation import Window
from dask_torch_data._sources import blocks
from dask_torch_data._sources.row_reader import RowReader

_FIRST_BYTES = 1 << 21
# More rows than the first fall out of the processor's cache, but each chunk should give several.
_FEW_ROWS, _MOST_ROWS, _ROWS_PER_CHUNK = 1 << 17, 1 << 18, 1 << 8
_LOOKAHEAD = range(1 << 14, 1 << 21)
_SPARE_TAPES = 2


class Fetcher(Protocol):
    def start(self, indices: np.ndarray) -> Span: ...
    def pool_chunks(self, guess: np.ndarray) -> np.ndarray: ...


def as_key(indices: Any) -> bytes:
    """Return a sequence of integers as int64 bytes, and anything else as none."""
    if isinstance(indices, range) and indices[_MOST_ROWS:]:  # it may be too long to list
        return b""
    try:
        return struct.pack(f"{len(indices)}q", *indices)
    except (struct.error, TypeError):
        return b""


class ReadAhead:
    """Samplers only write tapes. Fetching starts where reads are seen to follow one.

    So the parent of loader workers fetches nothing, nor does a sampler that is merely listed.
    """

    def __init__(self, store: RowReader, length: int) -> None:
        self._store, self._length = store, length
        self.pool_bytes = blocks.default_pool_bytes(store)
        self._tapes: list[Tape] = []  # the least recently used comes first
        self.after_fork()
        _forking.watch(self)

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"pool_bytes": self.pool_bytes, "_tapes": self._tapes}
        return ReadAhead, (self._store, self._length), state

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self._followers: dict[Tape, Follower] = {}
        self._written: set[Tape] = set()

    def prepare(self) -> None:
        """Make tapes now, since loader workers that have started cannot be given new ones."""
        with self._lock:
            lookahead = self._lookahead(ranks=1)
            while len(self._free_tapes(lookahead)) < _SPARE_TAPES:
                self._tapes.append(Tape(lookahead))

    def begin(self, ranks: int, *, dealt_evenly: bool) -> Tape:
        """Return a tape for one iteration of a sampler."""
        with self._lock:
            lookahead = self._lookahead(ranks)
            tape = next(iter(self._free_tapes(lookahead)), None) or Tape(lookahead)
            self._tapes = [*(other for other in self._tapes if other is not tape), tape]
            self._written.add(tape)
            self._unfollow(tape)
            tape.open(lookahead, shared=ranks > 1, dealt_evenly=dealt_evenly)
            return tape

    def end(self, tape: Tape, *, abandoned: bool) -> None:
        """Note that nothing more will be written. The last batches may still have to be read."""
        with self._lock:
            self._written.discard(tape)
            follower = self._followers.get(tape)
            if abandoned or (follower and follower.arrived):
                tape.close()
                self._unfollow(tape)

    def batch_size(self, tape: Tape) -> int:
        """Return the size of the reads that follow ``tape`` in this process, or 0."""
        follower = self._followers.get(tape)
        return follower.batch if follower else 0

    def warm_up(self, tape: Tape, batch: int, rows: int, fetcher: Fetcher) -> None:
        with self._lock:
            if follower := self._follower(tape, fetcher):
                follower.warm_up(batch, rows)

    def take_ready(self, indices: Any) -> Any:
        """Return the batch for ``indices`` if it is on a tray, which is the quickest read."""
        if key := as_key(indices):
            for follower in self._followers.values():
                if batch := follower.tray.pop(key, None):
                    return batch
        return None

    def fill_tray(self, span: Span, most: int, make: Callable[[int, int, int], Any]) -> None:
        """Get the next batches of ``span`` ready, with ``make(start, size, count)``."""
        with self._lock:
            for follower in self._followers.values():
                start, keys = follower.claim_more(span, most)
                if keys:
                    batches = make(start, follower.batch, len(keys))
                    follower.tray = dict(zip(keys, batches, strict=True))

    def claim(self, key: bytes) -> list[Part] | None:
        with self._lock:
            for follower in self._followers.values():
                if parts := follower.claim(key):
                    return parts
        return None

    def seek(self, indices: np.ndarray, fetcher: Fetcher) -> list[Part] | None:
        """Look for a read on the tapes, after `claim` did not expect it."""
        with self._lock:
            for tape in reversed(self._tapes):
                follower = self._follower(tape, fetcher)
                if follower and follower.seek(indices):
                    return follower.claim(indices.tobytes())
        return None

    def top_up(self, follower: Follower) -> None:
        with self._lock:
            tape = follower.tape
            if self._followers.get(tape) is follower and follower.edition == tape.edition:
                follower.top_up()

    def close(self) -> None:
        with self._lock:
            self._tapes = []
            for tape in list(self._followers):
                self._unfollow(tape)

    def _follower(self, tape: Tape, fetcher: Fetcher) -> Follower | None:
        if tape in self._followers and self._followers[tape].edition == tape.edition:
            return self._followers[tape]
        self._unfollow(tape)
        if not tape.edition or tape not in self._tapes:
            return None
        info, store = get_worker_info(), self._store
        readers = info.num_workers if info else 1
        window = None
        if store.pool:
            lasting = blocks.lasting_chunks(store, self.pool_bytes)
            shared = tape.shared or readers > 1
            window = Window(tape, store.pool, self.pool_bytes, fetcher.pool_chunks, lasting, shared)
        least = int(_FIRST_BYTES / store.row_bytes)
        most = min(self._budget(), tape.lookahead // 2) // readers
        self._followers = {
            **self._followers,
            tape: Follower(tape, fetcher.start, least, most, readers, window),
        }
        return self._followers[tape]

    def _unfollow(self, tape: Tape) -> None:
        # A new dict, since a finalizer may get here while this thread goes through the old one.
        if follower := self._followers.get(tape):
            self._followers = {key: one for key, one in self._followers.items() if key is not tape}
            follower.stop()

    def _free_tapes(self, lookahead: int) -> list[Tape]:
        return [
            tape for tape in self._tapes if tape not in self._written and tape.room >= lookahead
        ]

    def _budget(self) -> int:
        store = self._store
        wanted = max(_FEW_ROWS, _ROWS_PER_CHUNK * max(len(one.chunks) for one in store.sources))
        return min(int(_config.nbytes("read-ahead") / store.row_bytes), wanted, _MOST_ROWS)

    def _lookahead(self, ranks: int) -> int:
        """Return how many indices a sampler should be ahead by."""
        if self._store.pool:  # enough for half a pool of chunks to be on their way
            share = self.pool_bytes / 2 / blocks.pool_bytes_per_row(self._store) / ranks
            rows = min(max(int(share), 2), _LOOKAHEAD.stop)
        else:
            rows = max(2 * self._budget(), _LOOKAHEAD.start)
        return min(rows, max(2 * self._length, _LOOKAHEAD.start))
