"""The distributed sampler."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Mapping, Sequence, Sized
from functools import partial
from typing import Any, Literal

import numpy as np
from torch.utils.data import DistributedSampler

from dask_torch_data._arguments import whole_number
from dask_torch_data._compat import frameworks
from dask_torch_data._order.blocks import Blocks
from dask_torch_data._order.modes import Mode
from dask_torch_data._order.shard import Shard
from dask_torch_data._order.weighted import Weighted
from dask_torch_data._pipeline.rereading import warn_if_rereading
from dask_torch_data._sampling.agreement import RankCheck
from dask_torch_data._sampling.base import Iteration, ResumableSampler
from dask_torch_data._sampling.checks import check_consumed, check_position
from dask_torch_data._sampling.datasets import describe, readers_of
from dask_torch_data._sampling.lookahead import LARGEST_BLOCK, Block, LookAhead
from dask_torch_data._sampling.next_epoch import NextEpoch
from dask_torch_data._sampling.options import choose_mode, find_rank
from dask_torch_data._sampling.publisher import Publisher

_STATE_VERSION = 1

Shuffle = bool | Literal["stateless", "block"]


class DaskDistributedSampler(ResumableSampler[int], DistributedSampler[int]):
    """Split a dataset between ranks, and fetch each rank's rows before they are read.

    Seed and epoch define one global order, whatever the number of ranks. Rank ``r`` of ``n`` takes
    positions ``r, r + n, r + 2n, ...`` of it. These orders never change between releases.

    Parameters
    ----------
    dataset : sized dataset
        A ``DaskDataset``, or a ``Subset`` or ``ConcatDataset`` of them. Any other dataset works
        without read-ahead.
    num_replicas, rank : int, optional
        By default from the process group, then ``RANK`` with ``WORLD_SIZE``, else 0 of 1. They are
        looked up when used, so the sampler may be made before the process group.
    shuffle : bool, "stateless" or "block"
        ``True`` is the order of torch's ``DistributedSampler``. ``"stateless"`` takes constant
        memory. ``"block"`` shuffles chunks and mixes rows across a pool, for ``persist=False``.
    seed : int
        The same on every rank.
    drop_last : bool
        Make the ranks equal by dropping the last rows, instead of repeating the first.
    pad : bool
        ``False`` repeats and drops nothing, so ranks may differ by one row: for exact evaluation.
    weights : array-like, Dask collection or name, optional
        One per row. Rows are drawn with replacement, in proportion to them. With ``"block"``, each
        chunk is still loaded once.
    epoch_size : int, optional
        The number of rows in an epoch over all ranks, by default ``len(dataset)``. Alone, it takes
        the first rows of each epoch's order, so none comes twice.
    pool_bytes : int or str, optional
        The size of the pool for ``shuffle="block"``, such as ``"512MB"``. By default, 1 GiB.
    proportions : sequence of float, optional
        One for each member of a concatenation, which are interleaved in these shares. A member
        repeats only when it is used up, and goes on in the next epoch where it stopped.
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: Shuffle = True,
        seed: int = 0,
        drop_last: bool = False,
        *,
        pad: bool = True,
        weights: Any = None,
        epoch_size: int | None = None,
        pool_bytes: int | str | None = None,
        proportions: Sequence[float] | None = None,
    ) -> None:
        super().__init__()  # not torch's constructor, which would fix the rank here and now
        self._ranks = (
            None if num_replicas is None else whole_number("num_replicas", num_replicas, 1)
        )
        self._rank = None if rank is None else whole_number("rank", rank, 0)
        if rank is not None and num_replicas is not None:
            find_rank(self._rank, self._ranks)
        if drop_last and not pad:
            raise ValueError(
                "pad=False keeps every row, but drop_last=True drops some. Pass only one of them."
            )
        self.dataset = dataset  # type: ignore[assignment]
        self._shuffle = shuffle
        self.seed = whole_number("seed", seed)
        self.drop_last = drop_last
        self._pad = pad
        self._mode = choose_mode(dataset, shuffle, epoch_size, proportions, weights, pool_bytes)
        self._for_any_shuffle = (epoch_size if weights is None else None, proportions)
        self._modes = {shuffle: self._mode}  # so that switching back needs no weights or pool_bytes
        self._rows = len(dataset)
        self._rank_check = RankCheck()
        self._next_epoch: NextEpoch | None = None
        self._warned = False

    @property  # type: ignore[override]
    def shuffle(self) -> Shuffle:
        """The mode of shuffling, which can be changed between epochs."""
        return self._shuffle

    @shuffle.setter
    def shuffle(self, shuffle: Shuffle) -> None:
        mode = self._modes.get(shuffle) or choose_mode(
            self.dataset, shuffle, *self._for_any_shuffle
        )
        self._shuffle, self._mode, self._modes = shuffle, mode, {**self._modes, shuffle: mode}

    @property
    def rank(self) -> int:
        """This process's rank."""
        return find_rank(self._rank, self._ranks)[0]

    @rank.setter
    def rank(self, rank: int) -> None:
        self._rank = whole_number("rank", rank, 0)

    @property
    def num_replicas(self) -> int:
        """The number of ranks."""
        return find_rank(self._rank, self._ranks)[1]

    @num_replicas.setter
    def num_replicas(self, num_replicas: int) -> None:
        self._ranks = whole_number("num_replicas", num_replicas, 1)

    @property
    def epoch(self) -> int:
        """The epoch that was last set or loaded."""
        return self._resume.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._resume.set_epoch(epoch)

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        return len(self._shard())

    @property
    def total_size(self) -> int:  # type: ignore[override]
        return self._shard().total

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next iteration. A loaded position in this epoch is kept."""
        if not frameworks.is_a_loaders_own_count(self):
            self.epoch = epoch

    def generate_indices(self) -> np.ndarray:
        """Return this rank's indices for the whole epoch as an int64 array. Nothing is fetched."""
        shard, order = self._shard(), self._mode.order(self.seed, self.epoch)
        indices = np.empty(len(shard), dtype=np.int64)
        for first in range(0, len(indices), LARGEST_BLOCK):
            indices[first : first + LARGEST_BLOCK] = shard.take(order, first, LARGEST_BLOCK)
        return indices

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Return the global position, as a small JSON-safe dict.

        Parameters
        ----------
        consumed : int, optional
            How many rows this rank has trained on since this iteration began. By default, how many
            indices it has handed out, which is too many when loader workers draw ahead.
        """
        if running := self._running:
            shard, lookahead = running.origin[1], running.lookahead
            count = lookahead.count
            if consumed is not None:
                count = check_consumed(consumed, count, complete=lookahead.complete)
            # With pad=False a rank that has run out may be one row short of the others.
            finished = lookahead.ran_out and count == len(shard)
        else:
            shard, finished = self._shard(self._resume.place or 0), False
            count = 0 if consumed is None else check_consumed(consumed, len(shard), complete=False)
        position = shard.size if finished else shard.position_after(count)
        return {
            "version": _STATE_VERSION,
            **self._identity(),
            "epoch": self.epoch,
            "position": position,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the epoch, and make the next iteration resume at the saved position.

        The state may come from any rank of a job with any number of ranks. A finished epoch's state
        does not undo a ``set_epoch`` of a later one.
        """
        position, epoch = check_position(state, _STATE_VERSION, self._identity(), self._mode.size)
        self._resume.load(position, epoch, finished=position == self._mode.size)
        self._current = self._previous = None

    def __repr__(self) -> str:
        try:
            shard = self._shard()
            split = f"rank {shard.rank} of {shard.ranks}, {len(shard):,} of {shard.total:,} indices"
        except ValueError:
            split = "rank not known yet"
        parts = [self._mode.name, f"{self._rows:,} rows", split]
        parts += [f"seed {self.seed}", f"epoch {self.epoch}"]
        if "pool_bytes" in self._mode.facts:
            parts.append(f"pool of {self._mode.facts['pool_bytes']:,} bytes")
        if start := self._resume.place:
            parts.append(f"resumes at {start:,}")
        return f"<{type(self).__name__}: {', '.join(parts)}>"

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_next_epoch": None}

    def _identity(self) -> dict[str, Any]:
        return {"mode": self._mode.name, "rows": self._rows, "seed": self.seed, **self._mode.facts}

    def _describe(self) -> dict[str, Any]:
        """Return what ranks must agree on. Draws with replacement are right with any seed."""
        order = {"shuffle": self._mode.name, "drop_last": bool(self.drop_last), **self._mode.facts}
        seeded = not (self._mode.is_fixed or isinstance(self._mode, Weighted))
        if seeded:
            order["seed"] = int(self.seed)
        order.pop("weights", None)  # which ranks may compute with different rounding
        return {**describe(self.dataset), "order": order, "epoch": self.epoch * seeded}

    def _shard(self, start: int = 0) -> Shard:
        rank, ranks = find_rank(self._rank, self._ranks)
        size = self._mode.size
        if self.drop_last:
            return Shard(size, start, rank, ranks, "drop")
        return Shard(size, start, rank, ranks, "pad" if self._pad else "keep")

    def _begin(self) -> Iteration:
        epoch, shard = self.epoch, self._shard(self._resume.place or 0)
        self._warn_of_mistakes(shard)
        self._rank_check.run(shard.rank, shard.ranks, self._describe)
        self._resume.begin()
        guessed, self._next_epoch = self._next_epoch, None
        lookahead = guessed and guessed.claim(self._signature(epoch, shard))
        lookahead = lookahead or _look_ahead(self.dataset, self._mode, self.seed, epoch, shard)
        return Iteration(epoch, lookahead, (self.seed, shard))

    def _near_end(self, iteration: Iteration) -> None:
        if self._next_epoch is None and (warm_up := iteration.lookahead.publisher.successor()):
            epoch, shard = iteration.epoch + 1, self._shard()
            begin = partial(_look_ahead, self.dataset, self._mode, self.seed, epoch, shard)
            self._next_epoch = NextEpoch(self._signature(epoch, shard), begin, warm_up)

    def _ended(self) -> None:
        if self._next_epoch:
            self._next_epoch.expire_soon()

    def _signature(self, epoch: int, shard: Shard) -> Hashable:
        return shard if self._mode.is_fixed else (self._mode, self.seed, epoch, shard)

    def _warn_of_mistakes(self, shard: Shard) -> None:
        readers, is_plain = readers_of(self.dataset), isinstance(self._mode, Blocks)
        warn_if_rereading(readers, bool(self.shuffle), self._mode.pool_bytes, keep_slabs=is_plain)
        last = self._previous
        again = (
            last
            and last.lookahead.complete
            and (last.origin[0], last.epoch) == (self.seed, self.epoch)
        )
        forgotten = again and self.shuffle and len(shard) and not self._resume.epoch_is_fresh
        if forgotten and not self._warned:
            self._warned = True
            warnings.warn(
                f"Epoch {self.epoch} ran to its end and is starting again in the same order. "
                "Call sampler.set_epoch(epoch) before each epoch to get a new one.",
                stacklevel=4,
            )


def _look_ahead(dataset: Any, mode: Mode, seed: int, epoch: int, shard: Shard) -> LookAhead:
    order, drawn = mode.order(seed, epoch), 0

    def draw(count: int) -> Block | None:
        nonlocal drawn
        rows = shard.take(order, drawn, count)
        drawn += len(rows)
        return Block(rows, rows) if rows.size else None

    return LookAhead(draw, Publisher(dataset, shard.ranks, mode.pool_bytes, mode.loaded_per_row))
