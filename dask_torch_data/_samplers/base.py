"""What all samplers do alike: their position, their state, and an iteration for torch's loader."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, Generic, NamedTuple

import numpy as np

from dask_torch_data._compat import frameworks
from dask_torch_data._order.position import Iteration, Place, Position, Saved, check_consumed
from dask_torch_data._order.replay import layers
from dask_torch_data._order.steps import LARGEST_BLOCK, block_sizes
from dask_torch_data._read.index_buffer import IndexWriter
from dask_torch_data._read.read_ahead import limits_of
from dask_torch_data._read.view import View
from dask_torch_data._samplers import version1


class ResumableSampler(Generic[Place]):
    """A sampler that can resume in mid-epoch.

    `DaskDataLoader` runs it through `position` and `begin`. Any other loader iterates it, and it
    then writes its indices to an index buffer well before it hands them out.
    """

    dataset: Any

    def __init__(self) -> None:
        self.position: Position[Place] = Position()

    def __iter__(self) -> Iterator[Any]:
        self.position.note_iter()
        return chain.from_iterable(self._published())

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "position": copy.copy(self.position)}

    @property
    def epoch(self) -> int:
        """The epoch that was last set or loaded."""
        return self.position.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self.position.set_epoch(epoch)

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
            return dict(self._next_state(consumed).as_state())
        count = iteration.count
        if consumed is not None:
            count = check_consumed(consumed, count, complete=iteration.is_complete)
        return dict(iteration.state_after(count).as_state())

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        """Restore the epoch, and make the next iteration resume at the saved position.

        A finished epoch's state does not undo a ``set_epoch`` of a later one.
        """
        self.load(state)

    def load(self, state: Mapping[str, object]) -> bool:
        """Load a state, and tell whether it is that of a loader which had run out."""
        saved = Saved.read(version1.upgraded(state, self), type(self).__name__)
        place, is_finished = self._place_in(saved)
        self._resume_at(saved.epoch, place, is_finished)
        return saved.exhausted and is_finished

    def skip_epoch(self) -> None:
        """Go on to the epoch after a loaded one that is finished."""
        self.position.skip_epoch()

    def begin(self, loader: int | None = None) -> Iteration:
        """Start an iteration, for the `DaskDataLoader` with this id or else for any other loader.

        Each of a `DaskDataLoader`'s is the next epoch, unless one has been chosen.
        """
        frameworks.refuse_to_resume_without_the_callback()
        if loader is None:
            self._follow_the_framework()
        return self.position.begin(self._start, loader, self._move_on)

    def _resume_at(self, epoch: int, place: Place, is_finished: bool) -> None:
        self.position.load(epoch, place, is_finished)

    def _move_on(self, epoch: int) -> None:
        self.set_epoch(epoch)

    def _follow_the_framework(self) -> None:
        frameworks.refuse_a_second_split(list(layers(self)))
        if (count := frameworks.counted_epoch()) is not None:
            self.position.follow_count(count, self.set_epoch)

    def _start(self) -> Iteration:
        raise NotImplementedError

    def _next_state(self, consumed: int | None) -> Saved:
        """Return the state at the start of the next iteration."""
        raise NotImplementedError

    def _place_in(self, saved: Saved) -> tuple[Place, bool]:
        """Check a state, and return where it resumes, and whether that is the end of its epoch."""
        raise NotImplementedError

    def _published(self) -> Iterator[Iterator[object]]:
        """Run one iteration. Being a generator, it reads epoch and rank at the first ``next``."""
        if not self.position.note_first_next():
            self._follow_the_framework()
            return
        iteration = self.begin()
        try:
            yield from _handed_out(iteration, View(self.dataset))
        finally:
            self.position.close(iteration)


class _Block(NamedTuple):
    items: np.ndarray | Sequence[object]
    end: int  # in the index buffer
    drawn: int  # rows, up to its end


def _handed_out(iteration: Iteration, view: View) -> Iterator[Iterator[object]]:
    """Yield blocks of items, which are then handed out at the speed of a list."""
    buffer, lookahead = None, 0
    if view.length:
        view.begin_epoch()
        limits = limits_of(view, iteration.ranks, iteration.pool_bytes, iteration.loaded_per_row)
        buffer = IndexWriter([reader.id for reader in view.readers], limits)
        lookahead = limits.lookahead
    blocks: deque[_Block] = deque()
    drawn = used = 0
    try:
        for size in block_sizes(min(-(-lookahead // 4) or LARGEST_BLOCK, LARGEST_BLOCK)):
            wanted = min(lookahead, 256 * max(used, 256))  # beyond the next block
            while not iteration.is_drawn and (len(blocks) < 2 or drawn - blocks[0].drawn < wanted):
                items, rows = iteration.draw(size)
                drawn += max(len(items), len(rows))
                if buffer:
                    buffer.write(_ours(view, rows), is_last=iteration.is_drawn)
                if len(items):
                    blocks.append(_Block(items, buffer.end if buffer else 0, drawn))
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
