"""The distributed sampler."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import json
import warnings
from collections.abc import Iterator, Mapping, Sequence, Sized
from itertools import islice
from typing import Any, Literal, NamedTuple

import numpy as np
from torch.utils.data import BatchSampler, DistributedSampler

from dask_torch_data._arguments import whole_number
from dask_torch_data._order.budget import Window
from dask_torch_data._order.mixture import Mixture, progress_of, saved_members
from dask_torch_data._order.modes import Mode, Order, Shard
from dask_torch_data._order.position import (
    Iteration,
    Progress,
    State,
    check_consumed,
    damaged,
    differences,
    new_state,
    state_number,
)
from dask_torch_data._order.ranks import (
    Agreement,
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
from dask_torch_data._samplers.options import block_layout, choose_mode, describe

Shuffle = bool | Literal["stateless", "block"]


class _Place(NamedTuple):
    start: int
    mode: Mode | None = None  # if the rest of this epoch is in another order than later ones
    window: Window | None = None  # of a token budget, if one has been begun


class _Options(NamedTuple):
    epoch_size: Any
    proportions: Any
    weights: Any = None
    pool_bytes: Any = None


class DaskDistributedSampler(ResumableSampler, DistributedSampler[int]):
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
        weights: Any = None,
        epoch_size: int | None = None,
        pool_bytes: int | str | None = None,
        proportions: Sequence[float] | Mapping[str, float] | None = None,
        mesh: Any = None,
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
        self._given = shuffle, _Options(epoch_size, proportions, weights, pool_bytes)
        self.shuffle = shuffle
        self._ended: tuple[int, int] | None = None  # the last iteration's seed and epoch, if it did
        self._has_warned = False

    @property  # type: ignore[override]
    def shuffle(self) -> Shuffle:
        """The mode of shuffling, which can be changed between epochs."""
        return self._shuffle

    @shuffle.setter
    def shuffle(self, shuffle: Shuffle) -> None:
        first, options = self._given
        if shuffle != first:  # the others were meant for that mode alone
            size = options.epoch_size if options.weights is None else None
            options = _Options(size, options.proportions)
        mode, self._options = choose_mode(self.dataset, shuffle, *options), options
        self._shuffle, self._chosen, self._rows = shuffle, mode, len(self.dataset)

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
        shard, order = self.shard(), self._next_mode().order(self.seed, self.epoch)
        indices = np.empty(len(shard), dtype=np.int64)
        for first in range(0, len(indices), LARGEST_BLOCK):
            indices[first : first + LARGEST_BLOCK] = shard.take(order, first, LARGEST_BLOCK)
        return indices

    def shard(self, *, resumed: bool = False) -> Shard:
        """Return this rank's part of an epoch, or of what the next iteration has left of it."""
        rank, ranks, _ = self._find_ranks()
        start = place.start if resumed and (place := self.position.place) else 0
        if self.drop_last:
            return Shard(self._mode.size, start, rank, ranks, "drop")
        return Shard(self._mode.size, start, rank, ranks, "pad" if self._pad else "keep")

    def batches_left(self, batching: Batching) -> int:
        """Return how many batches this rank makes in the next iteration."""
        return sum(count for count, _ in self.shard(resumed=True).batches(batching))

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
        if (place := self.position.place) and place.start:
            parts.append(f"resumes at {place.start:,}")
        return f"<{type(self).__name__}: {', '.join(parts)}>"

    @property
    def _mode(self) -> Mode:
        if len(self.dataset) != self._rows:  # as a Subset's may have
            self.shuffle = self._shuffle
        return self._chosen

    def _next_mode(self) -> Mode:
        place = self.position.place
        return (place and place.mode) or self._mode

    def _window(self) -> Window:
        place = self.position.place or _Place(0)
        return place.window or Window(place.start)

    def _cutting(self) -> dict[str, Any]:
        """Return what decides the batches, if the sampler makes them."""
        return {}

    def _iteration(self, mode: Mode, shard: Shard, window: Window) -> Split:
        return Split(self, mode, shard)

    def _find_ranks(self) -> Ranks:
        is_told = not (self._rank is self._ranks is None)
        return self._mesh if self._mesh and not is_told else find_ranks(self._rank, self._ranks)

    def _order_of(self, mode: Mode) -> dict[str, Any]:
        return {"mode": mode.name, "rows": self._rows, "seed": self.seed, **mode.facts}

    def _next_state(self, consumed: int | None) -> State:
        shard = self.shard(resumed=True)
        count = 0 if consumed is None else check_consumed(consumed, len(shard), complete=False)
        position = shard.position_after(count, Batching())
        return new_state(self.epoch, position, self._order_of(self._next_mode()))

    def _place_in(self, state: State) -> tuple[_Place, bool]:
        mode, earlier, saved = self._mode, None, json.loads(state["order"])
        if state["replay"] is not None and saved.get("mode") != "replay":
            raise ValueError(damaged("replay", "must be None for this order", state["replay"]))
        window, _ = _saved_window(saved, state["position"])
        recut = differences(state, {"budget": None, **self._cutting()}) if window else []
        if self._keeps_places_of(state):
            return self._place_among_members(state, saved, bool(recut))
        if found := differences(state, self._order_of(mode)):
            earlier = self._with_the_blocks_of(state)
        if recut or (found and not earlier):
            raise _another_order(found + recut, isinstance(mode, Mixture))
        start = state_number("position", state["position"], 0, mode.size)
        return _Place(start, earlier, window), start == mode.size

    def _keeps_places_of(self, state: Mapping[str, Any]) -> bool:
        """Tell whether both this order and a state's are mixtures of named members."""
        mode, saved = self._mode, json.loads(state.get("order", "{}")).get("members")
        return isinstance(mode, Mixture) and bool(mode.members) and isinstance(saved, dict)

    def _place_among_members(
        self, state: State, saved: dict[str, Any], is_recut: bool
    ) -> tuple[_Place, bool]:
        """Let each named member go on where it stopped, whatever else has changed."""
        options, epoch, members = self._options, state["epoch"], saved_members(saved["members"])
        fixed = {"mode": self._mode.name, "seed": self.seed}
        if options.pool_bytes and self._mode.facts["pool_bytes"] < saved.get("pool_bytes", 0):
            fixed["pool_bytes"] = self._mode.facts["pool_bytes"]
        if found := differences(state, fixed):
            raise _another_order(found, is_mixture=True)
        size = state_number("epoch_size", saved.get("epoch_size"), 1)
        start = state_number("position", state["position"], 0, size)
        mode = later = choose_mode(self.dataset, self.shuffle, *options, kept=members)
        assert isinstance(mode, Mixture)
        window, progress = _saved_window(saved, start)
        if is_recut or differences(state, self._order_of(mode)):
            done = progress_of(members, self.seed, epoch * size, progress)
            has_ended, window = start == size, None
            start = mode.size if has_ended and options.epoch_size is None else min(start, mode.size)
            # An epoch that had ended and is now longer may still be left at that.
            later = mode.going_on(done, self.seed, epoch, mode.size if has_ended else start)
            mode = mode.going_on(done, self.seed, epoch, start)
        self._chosen = later
        return _Place(start, mode, window), start == mode.size

    def _with_the_blocks_of(self, state: State) -> Mode | None:
        """An epoch ends with the blocks and the default pool that it began with."""
        saved, options = json.loads(state["order"]), self._options
        pool = options.pool_bytes or saved.get("pool_bytes")
        for layout in (block_layout, functools.partial(version1.layout, saved=saved)):
            if self._mode.pool_bytes and saved.get("mode") == self._mode.name:
                with contextlib.suppress(TypeError, ValueError):  # these blocks do not fit it
                    mode = choose_mode(self.dataset, self.shuffle, *options[:3], pool, layout)
                    if not differences(state, self._order_of(mode)):
                        return mode
        return None

    def _start(self) -> Iteration:
        if not (self._mesh or self._ranks):
            refuse_to_ignore_a_mesh()
        mode, shard, ranks = self._next_mode(), self.shard(resumed=True), self._find_ranks()
        if isinstance(mode, Mixture) and mode.members:
            self._chosen = mode
        warn_if_rereading(View(self.dataset).readers, bool(self.shuffle), mode.pool_bytes)
        is_again = self._ended == (self.seed, self.epoch) and not self.position.is_set
        if (
            is_again
            and not (mode.is_fixed or self.position.place or self._has_warned)
            and len(shard)
        ):
            self._has_warned = True
            warnings.warn(
                f"Epoch {self.epoch} ran to its end and is starting again in the same order. "
                "Call sampler.set_epoch(epoch) before each epoch to get a new one.",
                stacklevel=5,
            )
        iteration, self._ended = self._iteration(mode, shard, self._window()), None
        if needs_agreement(ranks):
            # Draws with replacement are right with any seed, and ranks may round weights apart.
            is_seeded = not (mode.is_fixed or isinstance(mode, Weighted))
            options = {key: value for key, value in mode.facts.items() if key != "weights"}
            data, chunks = describe(self.dataset)
            epoch = {**data, "shuffle": mode.name, "drop_last": bool(self.drop_last), **options}
            epoch |= self._cutting()
            epoch |= {"seed": self.seed, "epoch": self.epoch} if is_seeded else {}
            epoch |= {"pad": bool(self._pad), "the start": shard.start}
            iteration.agreement = Agreement(ranks, epoch, chunks)
        return iteration


def _saved_window(saved: dict[str, Any], position: int) -> tuple[Window | None, Progress]:
    """Return the window of a token budget that a state is in, and the positions that are used."""
    if (window := saved.get("window")) is None:
        return None, Progress(position)
    is_whole = isinstance(window, list) and list(map(type, window)) == [int, int, int, str]
    if not (is_whole and 0 <= window[0] <= position <= window[2] and window[1] >= 0):
        raise ValueError(damaged("window", "must enclose its position", window))
    return Window(*window[:2]), Progress(*window[2:])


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


class Split(Iteration):
    """One rank's part of an epoch."""

    agreement: Agreement | None = None

    def __init__(self, sampler: DaskDistributedSampler, mode: Mode, shard: Shard) -> None:
        super().__init__(sampler.epoch)
        self._sampler: DaskDistributedSampler | None = sampler
        self._seed, self._mode, self._shard = sampler.seed, mode, shard
        self._described = {**sampler._order_of(mode), **sampler._cutting()}
        self._key, self._is_shuffled = transforms_key(self._seed, self.epoch), bool(sampler.shuffle)
        self._batching = Batching()
        self.ranks, self.pool_bytes = shard.ranks, mode.pool_bytes
        self.loaded_per_row = mode.loaded_per_row
        self._order: Order | None = mode.order(self._seed, self.epoch)

    def draw(self, count: int) -> tuple[Any, np.ndarray]:
        assert self._order
        rows = self._shard.take(self._order, self.drawn, count)
        self.drawn += len(rows)
        self.is_drawn = self.drawn == len(self._shard)
        if self.is_drawn and self.count:
            self._mode.prepare(self._seed, self.epoch + 1)
        if self.agreement:
            self.agreement.check()
        return rows, rows

    def steps(self, batching: Batching, length: int, seed: int) -> Iterator[Steps]:
        self._batching = batching
        return self._steps(self._shard.batches(batching))

    def following(self, batching: Batching, length: int, seed: int) -> Iterator[Steps]:
        sampler = copy.copy(self._sampler)  # with a position of its own
        assert sampler is not None
        sampler.position.set_epoch(self.epoch + 1)
        whole = dataclasses.replace(self._shard, start=0)
        iteration = sampler._iteration(self._mode, whole, Window(0))
        self._mode.prepare(self._seed, iteration.epoch)  # since that has used up what was prepared
        return iteration.steps(batching, length, seed)

    def state_after(self, count: int) -> State:
        shard = self._shard
        # With pad=False a rank that has run out may be one row short of the others.
        is_over = self.is_exhausted and count == self.count
        position = shard.size if is_over else shard.position_after(count, self._batching)
        return new_state(self.epoch, position, self._described)

    def end(self) -> None:
        if self.agreement:
            self.agreement.finish()
        super().end()

    def close(self, is_undone: bool) -> None:
        if self.is_complete and self._sampler:
            self._sampler._ended = self._seed, self.epoch
        self._order = self._sampler = None

    def _steps(self, batches: list[tuple[int, int]]) -> Iterator[Steps]:
        shard, blocks = self._shard, block_sizes()
        for left, size in batches:
            while left:
                count = min(max(next(blocks) // size, 1), left)
                positions = shard.positions(self.drawn, count * size)
                rows = self.draw(count * size)[0]
                items = None if self._batching.size else rows.tolist()
                borders = np.arange(count + 1) * size
                yield Steps(rows, positions, borders, self._key, items, self._spares(positions))
                left -= count

    def _spares(self, positions: np.ndarray) -> np.ndarray | None:
        """Take them from the order, so that they keep to its weights, shares and pool."""
        if not (self._batching.has_spares and self._is_shuffled and (size := self._shard.size) > 1):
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
