"""The distributed sampler."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Iterator, Mapping, Sized
from itertools import islice
from typing import NamedTuple, Self

import numpy as np
from torch.utils.data import BatchSampler, DistributedSampler

from dask_torch_data._arguments import whole_number
from dask_torch_data._order.budget import Window
from dask_torch_data._order.mixture import Mixture, progress_of, saved_members
from dask_torch_data._order.modes import Mode, Order, Shard
from dask_torch_data._order.position import (
    Facts,
    Iteration,
    Progress,
    Saved,
    check_consumed,
    damaged,
    state_number,
)
from dask_torch_data._order.ranks import (
    Agreement,
    Mesh,
    Ranks,
    find_ranks,
    needs_agreement,
    ranks_of,
    refuse_to_ignore_a_mesh,
)
from dask_torch_data._order.steps import (
    LARGEST_BLOCK,
    Batching,
    Steps,
    block_sizes,
    spare_distances,
    transforms_key,
)
from dask_torch_data._order.weighted import Weighted
from dask_torch_data._read.reader import warn_if_rereading
from dask_torch_data._read.view import View
from dask_torch_data._samplers import version1
from dask_torch_data._samplers.base import ResumableSampler
from dask_torch_data._samplers.options import (
    Options,
    Proportions,
    Shuffle,
    Vector,
    block_layout,
    choose_mode,
    describe,
)


class Start(NamedTuple):
    """Where an iteration begins."""

    position: int = 0
    mode: Mode | None = None  # if the rest of this epoch is in another order than later ones
    window: Window | None = None  # of a token budget, if one has been begun


class DaskDistributedSampler(ResumableSampler[Start], DistributedSampler[int]):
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
        The size of the pool for ``shuffle="block"``, such as ``"512MB"``. By default it is 1 GiB,
        doubled as often as the chunks need and the memory allows.
    proportions : sequence or mapping of float, optional
        One for each member of a concatenation, which are interleaved in these shares. A member
        repeats only when it is used up, and goes on in the next epoch where it stopped. If the
        members have names, they, their shares and ``epoch_size`` may change at a resume.
    mesh : DeviceMesh or ProcessGroup, optional
        The ranks that need different rows, such as ``mesh["dp"]``, in place of ``num_replicas``
        and ``rank``. Ranks with the same place in it get the same rows.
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
        weights: Vector | None = None,
        epoch_size: int | None = None,
        pool_bytes: int | str | None = None,
        proportions: Proportions | None = None,
        mesh: Mesh | None = None,
    ) -> None:
        super().__init__()  # not torch's constructor, which would fix the rank here and now
        self._ranks = (
            None if num_replicas is None else whole_number("num_replicas", num_replicas, 1)
        )
        self._rank = None if rank is None else whole_number("rank", rank, 0)
        if mesh is not None and not (rank is num_replicas is None):
            raise ValueError(
                f"mesh says which rank this is, but rank={rank} and num_replicas={num_replicas} "
                "were given too. Leave those out."
            )
        self._mesh = None if mesh is None else ranks_of(mesh)
        if rank is not None and num_replicas is not None:
            find_ranks(self._rank, self._ranks)
        if drop_last and not pad:
            raise ValueError(
                "pad=False keeps every row, but drop_last=True drops some. Pass only one of them."
            )
        self.dataset = dataset
        self.seed = whole_number("seed", seed)
        self.drop_last, self._pad = drop_last, pad
        self._given = Options(shuffle, epoch_size, proportions, weights, pool_bytes)
        self.shuffle = shuffle
        self._has_warned = False

    @property  # type: ignore[override]
    def shuffle(self) -> Shuffle:
        """The mode of shuffling, which can be changed between epochs."""
        return self._options.shuffle

    @shuffle.setter
    def shuffle(self, shuffle: Shuffle) -> None:
        options = self._given.with_shuffle(shuffle)
        self._chosen = choose_mode(self.dataset, options)
        self._options, self._rows = options, len(self.dataset)

    @property
    def rank(self) -> int:
        """This process's rank."""
        return self._find_ranks().rank

    @rank.setter
    def rank(self, rank: int) -> None:
        self._rank = whole_number("rank", rank, 0)

    @property
    def num_replicas(self) -> int:
        """The number of ranks."""
        return self._find_ranks().size

    @num_replicas.setter
    def num_replicas(self, num_replicas: int) -> None:
        self._ranks = whole_number("num_replicas", num_replicas, 1)

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        return len(self.shard())

    @property
    def total_size(self) -> int:  # type: ignore[override]
        return self.shard().total

    def generate_indices(self) -> np.ndarray:
        """Return this rank's indices for the whole epoch as an int64 array. Nothing is fetched."""
        return self._split(resumed=False).indices()

    def shard(self, *, resumed: bool = False) -> Shard:
        """Return this rank's part of an epoch, or of what the next iteration has left of it."""
        rank, ranks, _ = self._find_ranks()
        start = self._next_start.position if resumed else 0
        if self.drop_last:
            return Shard(self._mode.size, start, rank, ranks, "drop")
        return Shard(self._mode.size, start, rank, ranks, "pad" if self._pad else "keep")

    def batches_left(self, batching: Batching) -> int:
        """Return how many batches this rank makes in the next iteration."""
        return self._split().count_batches(batching)

    def __repr__(self) -> str:
        try:
            shard = self.shard()
            split = f"rank {shard.rank} of {shard.ranks}, {len(shard):,} of {shard.total:,} indices"
        except ValueError:
            split = "rank not known yet"
        parts = [self._mode.name, f"{self._rows:,} rows", split]
        parts += [f"seed {self.seed}", f"epoch {self.epoch}"]
        if self._mode.pool_bytes:
            parts.append(f"pool of {self._mode.pool_bytes:,} bytes")
        if start := self._next_start.position:
            parts.append(f"resumes at {start:,}")
        return f"<{type(self).__name__}: {', '.join(parts)}>"

    @property
    def _mode(self) -> Mode:
        if len(self.dataset) != self._rows:  # as a Subset's may have
            self.shuffle = self._options.shuffle
        return self._chosen

    @property
    def _next_start(self) -> Start:
        return self.position.place or Start()

    def _next_mode(self) -> Mode:
        return self._next_start.mode or self._mode

    def _part(self, *, resumed: bool) -> Part:
        mode, shard = self._next_mode(), self.shard(resumed=resumed)
        facts = self._facts(mode) | self._cutting()
        return Part(self.epoch, self.seed, mode, shard, bool(self.shuffle), facts)

    def _split(self, *, resumed: bool = True) -> Split:
        """Return the next iteration, or all of its epoch. This does not begin it."""
        return Split(self._part(resumed=resumed))

    def _cutting(self) -> Facts:
        """Return what decides the batches, if the sampler makes them."""
        return {}

    def _find_ranks(self) -> Ranks:
        is_told = not (self._rank is self._ranks is None)
        return self._mesh if self._mesh and not is_told else find_ranks(self._rank, self._ranks)

    def _facts(self, mode: Mode) -> Facts:
        return {"mode": mode.name, "rows": self._rows, "seed": self.seed, **mode.facts}

    def _next_state(self, consumed: int | None) -> Saved:
        most = len(self.shard(resumed=True))
        count = 0 if consumed is None else check_consumed(consumed, most, complete=False)
        return self._split().state_after(count)

    def _place_in(self, saved: Saved) -> tuple[Start, bool]:
        if saved.replay is not None and saved.order.get("mode") != "replay":
            raise ValueError(damaged("replay", "must be None for this order", saved.replay))
        window, progress = _saved_window(saved)
        recut = saved.differences({"budget": None, **self._cutting()}) if window else []
        if self._has_named_members(saved):
            return self._place_among_members(saved, window, progress, bool(recut))
        found = saved.differences(self._facts(mode := self._mode))
        earlier = self._with_the_blocks_of(saved) if found else None
        if recut or (found and not earlier):
            raise _another_order(found + recut, isinstance(mode, Mixture))
        start = state_number("position", saved.position, 0, mode.size)
        return Start(start, earlier, window), start == mode.size

    def _keeps_places_of(self, state: Mapping[str, object]) -> bool:
        """Tell whether both this order and a state's are mixtures of named members."""
        return "order" in state and self._has_named_members(Saved.read(state, type(self).__name__))

    def _has_named_members(self, saved: Saved) -> bool:
        mode, members = self._mode, saved.order.get("members")
        return isinstance(mode, Mixture) and bool(mode.members) and isinstance(members, dict)

    def _place_among_members(
        self, saved: Saved, window: Window | None, progress: Progress, is_recut: bool
    ) -> tuple[Start, bool]:
        """Let each named member go on where it stopped, whatever else has changed."""
        options, epoch, members = self._options, saved.epoch, saved_members(saved.order["members"])
        fixed: Facts = {"mode": self._mode.name, "seed": self.seed}
        if options.pool_bytes and self._mode.facts["pool_bytes"] < saved.order.get("pool_bytes", 0):
            fixed["pool_bytes"] = self._mode.facts["pool_bytes"]
        if found := saved.differences(fixed):
            raise _another_order(found, is_mixture=True)
        size = state_number("epoch_size", saved.order.get("epoch_size"), 1)
        start = state_number("position", saved.position, 0, size)
        mode = later = choose_mode(self.dataset, options, kept=members)
        assert isinstance(mode, Mixture)
        if is_recut or saved.differences(self._facts(mode)):
            done = progress_of(members, self.seed, epoch * size, progress)
            has_ended, window = start == size, None
            start = mode.size if has_ended and options.epoch_size is None else min(start, mode.size)
            # An epoch that had ended and is now longer may still be left at that.
            later = mode.going_on(done, self.seed, epoch, mode.size if has_ended else start)
            mode = mode.going_on(done, self.seed, epoch, start)
        self._chosen = later
        return Start(start, mode, window), start == mode.size

    def _with_the_blocks_of(self, saved: Saved) -> Mode | None:
        """An epoch ends with the blocks and the default pool that it began with."""
        if not self._mode.pool_bytes or saved.order.get("mode") != self._mode.name:
            return None
        pool = self._options.pool_bytes or saved.order.get("pool_bytes")
        for layout in (block_layout, functools.partial(version1.layout, mode=self._mode.name)):
            with contextlib.suppress(TypeError, ValueError):  # these blocks do not fit it
                mode = choose_mode(self.dataset, self._options._replace(pool_bytes=pool), layout)
                if not saved.differences(self._facts(mode)):
                    return mode
        return None

    def _start(self) -> Iteration:
        if not (self._mesh or self._ranks):
            refuse_to_ignore_a_mesh()
        split, ranks = self._split(), self._find_ranks()
        if isinstance(mode := split.part.mode, Mixture) and mode.members:
            self._chosen = mode
        warn_if_rereading(View(self.dataset).readers, bool(self.shuffle), mode.pool_bytes)
        if self._is_a_repeat(split.part) and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"Epoch {self.epoch} ran to its end and is starting again in the same order. "
                "Call sampler.set_epoch(epoch) before each epoch to get a new one.",
                stacklevel=5,
            )
        split.open()
        if needs_agreement(ranks):
            data, chunks = describe(self.dataset)
            terms = {**data, **self._terms(split.part)}
            split.agreement = Agreement(ranks, terms, chunks, is_set=self.position.is_set)
        return split

    def _is_a_repeat(self, part: Part) -> bool:
        """Tell whether the user seems to have forgotten ``set_epoch``."""
        last = self.position.completed
        if self.position.is_set or self.position.place or part.mode.is_fixed or not len(part.shard):
            return False
        return isinstance(last, Split) and last.part.key == part.key

    def _terms(self, part: Part) -> dict[str, object]:
        """Return the options that all ranks must have alike."""
        mode = part.mode
        terms = {"shuffle": mode.name, "drop_last": bool(self.drop_last), **mode.facts}
        terms |= self._cutting()
        # Draws with replacement are right with any seed, and ranks may round weights apart.
        terms.pop("weights", None)
        if not (mode.is_fixed or isinstance(mode, Weighted)):
            terms |= {"seed": part.seed, "epoch": part.epoch}
        return terms | {"pad": bool(self._pad), "the start": part.shard.start}


def _saved_window(saved: Saved) -> tuple[Window | None, Progress]:
    """Return the window of a token budget that a state is in, and the positions that are used."""
    match window := saved.order.get("window"):
        case None:
            return None, Progress(saved.position)
        case [int(first), int(carry), int(end), str(owed)]:
            if 0 <= first <= saved.position <= end and carry >= 0:
                return Window(first, carry), Progress(end, owed)
    raise ValueError(damaged("window", "must enclose its position", window))


def _another_order(found: list[str], is_mixture: bool) -> ValueError:
    remedy = "or start afresh with set_epoch(state['epoch'])."
    if is_mixture:  # whose epochs follow on from each other, so that this would repeat rows
        remedy = (
            "or start a new run with another seed. Shares, members and epoch_size may change in "
            "a run whose members had names from its start, as in concat({'web': web, ...})."
        )
    return ValueError(
        f"A state resumes only the order that it was saved from, but {'; '.join(found)}. "
        f"Use the same data and options, {remedy}"
    )


class Part(NamedTuple):
    """All that decides one rank's part of an epoch."""

    epoch: int
    seed: int
    mode: Mode
    shard: Shard
    is_shuffled: bool
    facts: Facts

    @property
    def key(self) -> int:
        return transforms_key(self.seed, self.epoch)

    def order(self) -> Order:
        return self.mode.order(self.seed, self.epoch)

    def following(self) -> Part:
        return self._replace(epoch=self.epoch + 1, shard=dataclasses.replace(self.shard, start=0))


class Split(Iteration):
    """An iteration over a `Part`. Nothing can be drawn before it is opened."""

    agreement: Agreement | None = None

    def __init__(self, part: Part) -> None:
        super().__init__(part.epoch)
        self.part, self._shard, self._key = part, part.shard, part.key
        self.ranks, self.pool_bytes = part.shard.ranks, part.mode.pool_bytes
        self.loaded_per_row = part.mode.loaded_per_row
        self._batching = Batching()
        self._order: Order | None = None
        self._is_early = False  # drawn for a head start, before its epoch

    def open(self) -> Self:
        """Make the order, which may be a whole permutation."""
        self._order = self.part.order()
        return self

    def indices(self) -> np.ndarray:
        """Return all of them, in place of being iterated."""
        indices, order = np.empty(len(self._shard), dtype=np.int64), self.part.order()
        for first in range(0, len(indices), LARGEST_BLOCK):
            indices[first : first + LARGEST_BLOCK] = self._shard.take(order, first, LARGEST_BLOCK)
        return indices

    def count_batches(self, batching: Batching) -> int:
        """Return how many it makes, in place of being iterated."""
        return sum(count for count, _ in self._shard.batches(batching))

    def draw(self, count: int) -> tuple[np.ndarray | list[list[int]], np.ndarray]:
        rows = self._rows(count)
        return rows, rows

    def steps(self, batching: Batching, length: int, seed: int) -> Iterator[Steps]:
        self._batching = batching
        return self._steps(self._shard.batches(batching))

    def following(self, batching: Batching, length: int, seed: int) -> Iterator[Steps]:
        split = self._successor().open()
        split._is_early = True
        self.part.mode.prepare(self.part.seed, split.epoch)  # since that used up what was prepared
        return split.steps(batching, length, seed)

    def state_after(self, count: int) -> Saved:
        shard = self._shard
        # With pad=False a rank that has run out may be one row short of the others.
        is_over = self.is_exhausted and count == self.count
        position = shard.size if is_over else shard.position_after(count, self._batching)
        return Saved(self.epoch, position, self.part.facts)

    def end(self) -> None:
        if self.agreement:
            self.agreement.finish()
        super().end()

    def close(self, is_undone: bool) -> None:
        self._order = None

    def _successor(self) -> Split:
        return Split(self.part.following())

    def _rows(self, count: int) -> np.ndarray:
        assert self._order
        rows = self._shard.take(self._order, self.drawn, count)
        self.drawn += len(rows)
        self.is_drawn = self.drawn == len(self._shard)
        if self.is_drawn and not self._is_early:
            self.part.mode.prepare(self.part.seed, self.epoch + 1)
        if self.agreement:
            self.agreement.check()
        return rows

    def _steps(self, batches: list[tuple[int, int]]) -> Iterator[Steps]:
        shard, blocks = self._shard, block_sizes()
        for left, size in batches:
            while left:
                count = min(max(next(blocks) // size, 1), left)
                positions = shard.positions(self.drawn, count * size)
                rows = self._rows(count * size)
                items = None if self._batching.size else rows.tolist()
                borders = np.arange(count + 1) * size
                yield Steps(rows, positions, borders, self._key, items, self._spares(positions))
                left -= count

    def _spares(self, positions: np.ndarray) -> np.ndarray | None:
        """Take them from the order, so that they keep to its weights, shares and pool."""
        size = self._shard.size
        if not (self._batching.has_spares and self.part.is_shuffled and size > 1):
            return None
        assert self._order
        spares = (positions[:, None] + spare_distances(size, self._key)) % size
        ascending = spares.argsort(axis=None)
        spares.put(ascending, self._order(spares.take(ascending)))
        return spares


class EvenBatches(BatchSampler):
    """Gives each row once, and every rank the same number of batches."""

    sampler: DaskDistributedSampler

    def __iter__(self) -> Iterator[list[int]]:
        batches = self.sampler.shard(resumed=True).batches(self.batching)
        indices = iter(self.sampler)
        for count, size in batches:
            for _ in range(count):
                yield list(islice(indices, size))
        for _ in indices:  # so that the sampler's epoch ends
            pass

    def __len__(self) -> int:
        shard = self.sampler.shard()
        if self.drop_last:
            return shard.total // shard.ranks // self.batch_size
        return -(-shard.total // (shard.ranks * self.batch_size))

    @property
    def batching(self) -> Batching:
        return Batching(self.batch_size, self.drop_last, is_even=True)
