"""What both samplers do alike: their position, their state, and an iteration for torch's loader."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np

from dask_torch_data._compat import frameworks
from dask_torch_data._order import position
from dask_torch_data._order.position import Iteration, Position
from dask_torch_data._order.replay import layers
from dask_torch_data._order.steps import LARGEST_BLOCK, block_sizes
from dask_torch_data._read.index_buffer import IndexWriter
from dask_torch_data._read.read_ahead import limits_of
from dask_torch_data._read.view import View
from dask_torch_data._samplers import version1


class ResumableSampler:
    """A sampler that can resume in mid-epoch.

    `DaskDataLoader` runs it through `position` and `begin`. Any other loader iterates it, and it
    then writes its indices to an index buffer well before it hands them out.
    """

    dataset: Any

    def __init__(self) -> None:
        self.position = Position()
        self._is_opening = False  # from a call of `iter` until its first index
        self._reopenings = -1  # calls of `iter` since torchdata loaded a finished epoch
        self._counted = (0, 0)  # a framework's last count of epochs, and the epoch that it meant

    def __iter__(self) -> Iterator[Any]:
        self.position.current, self._is_opening = None, True
        if self._reopenings >= 0:
            self._reopenings += 1
        return chain.from_iterable(self._published())

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "position": copy.copy(self.position)}

    @property
    def epoch(self) -> int:
        """The epoch that was last set or loaded."""
        return self.position.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self.position.set_epoch(epoch)
        self._is_opening = False

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next iteration. A loaded position in this epoch is kept."""
        if frameworks.is_setting_its_count():  # which starts at 0, whatever the user has chosen
            frameworks.refuse_a_second_split(list(layers(self)))  # also where no index is drawn
        else:
            self.epoch = epoch

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Return the epoch and the position in it, as a small dict.

        Parameters
        ----------
        consumed : int, optional
            How many indices (for a batch sampler, batches) this rank has trained on since this
            iteration began. By default all that were handed out, which is too many when loader
            workers draw ahead.
        """
        if (iteration := self.position.current) is None:
            return dict(self._next_state(consumed))
        count = iteration.count
        if consumed is not None:
            count = position.check_consumed(consumed, count, complete=iteration.is_complete)
        return dict(iteration.state_after(count))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the epoch, and make the next iteration resume at the saved position.

        A finished epoch's state does not undo a ``set_epoch`` of a later one.
        """
        self.load(state)

    def load(self, state: Mapping[str, Any]) -> bool:
        """Load a state, and tell whether it is that of a loader which had run out."""
        owner = type(self).__name__
        checked = position.checked(version1.upgraded(state, owner), owner)
        place, is_finished = self._place_in(checked)
        # torchdata's loader calls `iter` and then this, after the user's `set_epoch`. If it had
        # ended, it then calls `iter` twice more, and draws from the first only if it has workers.
        is_past = self._is_opening and self.position.is_set and checked["epoch"] < self.epoch
        self.position.load(checked["epoch"], place, is_finished or is_past)
        self._reopenings = 0 if self._is_opening and is_finished and self.position.place else -1
        return checked["exhausted"] and is_finished

    def skip_epoch(self) -> None:
        """Go on to the epoch after a loaded one that is finished."""
        self.position.skip_epoch()

    def begin(self, loader: int | None = None) -> Iteration:
        """Start an iteration, for the `DaskDataLoader` with this id or else for any other loader.

        Each of a `DaskDataLoader`'s is the next epoch, unless one has been chosen.
        """
        if loader is None:
            self._follow_the_framework()
        self._is_opening = False
        return self.position.begin(self._start, loader, self._move_on)

    def _move_on(self, epoch: int) -> None:
        self.set_epoch(epoch)

    def _follow_the_framework(self) -> None:
        """Under a loader that counts epochs, go on as it does from the last one that was chosen."""
        frameworks.refuse_a_second_split(list(layers(self)))
        if (count := frameworks.counted_epoch()) is None:
            return
        if not (self.position.is_set or self.position.place):
            last_count, last_epoch = self._counted
            epoch = last_epoch + count - last_count if count - last_count in (0, 1) else count
            if epoch != self.epoch:
                self.set_epoch(epoch)
        self._counted = count, self.epoch

    def _start(self) -> Iteration:
        raise NotImplementedError

    def _next_state(self, consumed: int | None) -> position.State:
        """Return the state at the start of the next iteration."""
        raise NotImplementedError

    def _place_in(self, state: position.State) -> tuple[Any, bool]:
        """Check a state, and return where it resumes, and whether that is the end of its epoch."""
        raise NotImplementedError

    def _published(self) -> Iterator[Iterator[Any]]:
        """Run one iteration. Being a generator, it reads epoch and rank at the first ``next``."""
        if self._reopenings == 1 and self.position.place:
            return self._follow_the_framework()
        if self._reopenings > 1 and not self.position.is_numbered:  # so this is the next epoch
            self.position.forget_place()
        self._reopenings = -1
        iteration = self.begin()
        try:
            yield from _handed_out(iteration, View(self.dataset))
        finally:
            self.position.close(iteration)


def _handed_out(iteration: Iteration, view: View) -> Iterator[Iterator[Any]]:
    """Yield blocks of items, which are then handed out at the speed of a list."""
    buffer, lookahead = None, 0
    if view.length:
        view.begin_epoch()
        limits = limits_of(view, iteration.ranks, iteration.pool_bytes, iteration.loaded_per_row)
        buffer = IndexWriter([reader.id for reader in view.readers], limits)
        lookahead = limits.lookahead
    blocks: deque[tuple[Any, int, int]] = deque()  # each with its end in the buffer and in rows
    drawn = used = 0
    try:
        for size in block_sizes(min(-(-lookahead // 4) or LARGEST_BLOCK, LARGEST_BLOCK)):
            wanted = min(lookahead, 256 * max(used, 256))  # beyond the next block
            while not iteration.is_drawn and (len(blocks) < 2 or drawn - blocks[0][2] < wanted):
                items, rows = iteration.draw(size)
                drawn += max(len(items), len(rows))
                if buffer:
                    buffer.write(_ours(view, rows), is_last=iteration.is_drawn)
                if len(items):
                    blocks.append((items, buffer.end if buffer else 0, drawn))
            if not blocks:
                return iteration.end()
            items, end, used = blocks.popleft()
            iteration.waiting = iter(items.tolist() if isinstance(items, np.ndarray) else items)
            iteration.released += len(items)
            if buffer:
                buffer.hand_out(end)
            yield iteration.waiting
    finally:
        if buffer:
            (buffer.finish if iteration.is_complete else buffer.close)()


def _ours(view: View, indices: np.ndarray) -> np.ndarray:
    try:
        return view.ours(view.flatten(indices))
    except IndexError:  # which a Subset will raise at the read
        return indices[:0]
