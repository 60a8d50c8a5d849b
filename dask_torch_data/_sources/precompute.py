"""Finds the results that on-demand chunks have in common, so that each is computed only once.

A small result that many need, such as the mean in ``x - x.mean()``, is computed at the opening.
Neighbours that are cut from one stored chunk, as in xarray's ``groupby`` arithmetic, become one.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence

import dask.array as da
from dask.core import toposort
from dask.sizeof import sizeof
from dask.typing import DaskCollection, Key
from dask.utils import format_bytes, key_split
from toolz import groupby

from dask_torch_data._cluster.endpoint import Endpoint
from dask_torch_data._compat.graph import Alias, DataNode
from dask_torch_data._errors import DataUnavailableError
from dask_torch_data._graph.recipe import Recipe, is_array
from dask_torch_data._progress import progress_bar
from dask_torch_data._shipped.compat.tasks import is_pattern, is_read, name_of, pattern_rows
from dask_torch_data._stores.held import PersistedBackend

_MANY = 4
_LARGEST_JOINED = 1 << 27  # bytes, of which the default pool holds several
_MOST_BYTES, _MOST_OF_MEMORY = 1 << 30, 0.1  # for all common results together

Span = tuple[float, float]  # the first and last place along axis 0 at which a result is needed
Report = Callable[[int], None]  # takes the number of tasks done


def with_common_results(
    recipe: Recipe, label: str, memory: int, endpoint: Endpoint | None, stack: contextlib.ExitStack
) -> Recipe:
    """Return an equal recipe that starts from the common results, as far as they are small.

    With no cluster they are in its graph. On a cluster they are among its inputs, and are held
    until ``stack`` closes. Other ranks ask for the same keys, and so share them.
    """
    room = min(int(memory * _MOST_OF_MEMORY), _MOST_BYTES) or _MOST_BYTES
    values: dict[Key, object] = {}

    def compute(keys: list[Key]) -> list[int]:
        part = recipe.only(keys)
        try:
            with progress_bar(f"Preparing {label}", len(part.graph), "tasks") as report:
                if endpoint:
                    return _compute_on_cluster(part, label, endpoint, stack, report)
                values.update(zip(keys, _compute_here(part, report), strict=True))
                return [sizeof(values[key]) for key in keys]
        except DataUnavailableError:
            raise
        except Exception as error:
            raise DataUnavailableError(
                f"The chunks of {label} need {key_split(keys[0])!r}, which cannot be computed: "
                f"{error!r}. Repair or restore what it is read from, and open the data again."
            ) from error

    for stage in common_results(recipe):
        # A graph does not tell sizes, so the first result of each step stands for the others.
        steps, kept = list(groupby(name_of, stage).values()), []
        for keys, size in zip(steps, compute([keys[0] for keys in steps]), strict=True):
            if size * len(keys) <= room:
                room -= size * len(keys)
                kept.append(keys)
            else:
                _warn_too_large(label, keys[0], size * len(keys), room)
        recipe = recipe.given([keys[0] for keys in kept], values)
        if others := [key for keys in kept for key in keys[1:]]:
            compute(others)
            recipe = recipe.given(others, values)
    return recipe.only(recipe.ends, recipe.outputs)


def _compute_here(part: Recipe, report: Report) -> list[object]:
    done = itertools.count(1)
    chunks = range(len(part.keys))
    return part.compute_here(chunks, threads=True, after_task=lambda *_: report(next(done)))


def _compute_on_cluster(
    part: Recipe, label: str, endpoint: Endpoint, stack: contextlib.ExitStack, report: Report
) -> list[int]:
    backend = PersistedBackend(part.keys, [label] * len(part.keys), endpoint)
    stack.callback(backend.close)

    def each_round(_: int) -> None:
        unfinished = backend.cluster.session.call("unfinished", keys=part.keys)
        report(max(len(part.graph) - unfinished, 0))

    backend.compute(part, each_round)
    return backend.cluster.session.call("inspect", keys=part.keys)["nbytes"]


def _warn_too_large(label: str, key: Key, nbytes: int, room: int) -> None:
    warnings.warn(
        f"Many chunks of {label} depend on {key_split(key)!r}, which takes about "
        f"{format_bytes(nbytes)}. Only {format_bytes(room)} can be kept, so it is computed again "
        "for each of them. Write the result of that step to storage, and read it from there.",
        stacklevel=2,
    )


def common_results(recipe: Recipe) -> list[list[Key]]:
    """Return their keys in stages, each of which depends only on the stages before it.

    Computing all stages at once would keep the whole of ``x`` in memory for
    ``(x - x.mean()).max()``.
    """
    stages = groupby(lambda item: item[1], _Uses(recipe).common.items())
    return [sorted((key for key, _ in stages[stage]), key=repr) for stage in sorted(stages)]


def with_neighbours_joined(
    collections: Sequence[DaskCollection], recipe: Recipe
) -> list[DaskCollection]:
    """Return equal collections. An array is rechunked if that at least halves its reads."""
    joined, reads = list(collections), _Uses(recipe).reads()
    for number, (one, keys) in enumerate(zip(collections, recipe.outputs, strict=True)):
        if reads and is_array(one) and one.size > 0 and not pattern_rows(keys):
            tiles = math.prod(one.numblocks[1:])
            needs = [reads.get(key, frozenset()) for key in keys]
            rows = [frozenset().union(*needs[at : at + tiles]) for at in range(0, len(keys), tiles)]
            joined[number] = _joined(one, rows)
    return joined


def _joined(array: da.Array, needs: list[frozenset[Key]]) -> da.Array:
    """Add each chunk along axis 0 to the one before it, if it ``needs`` nothing more."""
    most = _LARGEST_JOINED / max(math.prod(array.chunksize[1:]) * array.dtype.itemsize, 1)
    lengths: list[int] = []
    has, reads = frozenset[Key](), 0
    for length, own in zip(array.chunks[0], needs, strict=True):
        if own and own <= has and lengths[-1] + length <= most:
            lengths[-1] += length
        else:
            lengths.append(length)
            has, reads = own, reads + len(own)
    is_worth_it = 0 < 2 * reads <= sum(map(len, needs))
    return array.rechunk({0: tuple(lengths)}, method="tasks") if is_worth_it else array


class _Uses:
    """Who needs each result of a recipe.

    Attributes
    ----------
    order : list
        The keys, each after those that it needs. It is empty if no two places share a result.
    common : dict
        The stage of each common result.
    """

    def __init__(self, recipe: Recipe) -> None:
        self._graph, self._outputs = recipe.graph, set(recipe.ends)
        self._everywhere = len(set(map(_place, self._outputs)))
        self._users: defaultdict[Key, list[Key]] = defaultdict(list)
        self.order: list[Key] = []
        self.common: dict[Key, int] = {}
        for key, task in self._graph.items():
            for dependency in task.dependencies:
                self._users[dependency].append(key)
        is_shared = (
            len(users) > 1 and not isinstance(self._graph.get(key), DataNode)
            for key, users in self._users.items()
        )
        if self._everywhere < 2 or not any(is_shared):
            return
        self._needs = {
            key: self._graph.keys() & one.dependencies for key, one in self._graph.items()
        }
        self.order = toposort(self._graph, self._needs)
        self._spans: dict[Key, Span] = {}
        for key in reversed(self.order):
            self._note_span(key)
        reads = self._find_common()
        # What a common result needs is needed only once, so its use there does not count.
        self._spans = {}
        for key in reversed(self.order):
            users = [
                one for one in self._users[key] if one in self._spans and one not in self.common
            ]
            if users or key in self._outputs:
                self._users[key] = users
                self._note_span(key)
                if key in self.common and not self._is_common(key, reads[key]):
                    del self.common[key]

    def reads(self) -> dict[Key, frozenset[Key]]:
        """Return the first steps behind each result, as far as those are not common.

        One that has none may be cut from a common result that only its neighbours need. It then has
        that result, which is likely to be too large to keep.
        """
        reads: dict[Key, frozenset[Key]] = {}
        parts: dict[Key, frozenset[Key]] = {}
        for key in self.order:
            task, needs, itself = self._graph[key], self._needs[key], frozenset([key])
            if key in self.common or key not in self._spans:
                first, last = self._spans.get(key, (0, math.inf))
                is_a_part = last - first + 1 < self._everywhere and not self._has_gaps(key)
                reads[key], parts[key] = frozenset(), itself if is_a_part else frozenset()
            else:
                for found in reads, parts:
                    own = frozenset[Key]().union(*map(found.__getitem__, needs))
                    found[key] = own if len(own) <= _MANY**2 else itself
                if is_read(task, self._graph) or len(needs) < len(task.dependencies):  # or a future
                    reads[key] |= itself
        return {key: reads[key] or parts[key] for key in self._outputs & reads.keys()}

    def _note_span(self, key: Key) -> None:
        spans = [self._spans[user] for user in self._users[key]]
        if key in self._outputs:
            place = _place(key)
            spans.append((place, place) if isinstance(place, int) else (-math.inf, math.inf))
        firsts, lasts = zip(*spans or [(0, 0)], strict=True)
        self._spans[key] = min(firsts), max(lasts)

    def _find_common(self) -> dict[Key, int]:
        """Return how many reads each of them combines, counted up to a few."""
        counts: dict[Key, int] = {}
        ready_after: dict[Key, int] = {}  # a number of stages
        reads: dict[Key, set[Key]] = {}  # some of the first tasks that it would run again
        for key in self.order:
            needs = self._needs[key]
            stage = ready_after[key] = max(map(ready_after.__getitem__, needs), default=0)
            own = reads[key] = set()
            for dependency in needs:
                if len(own) < _MANY:
                    own |= reads[dependency]
            if not own and not isinstance(self._graph[key], Alias | DataNode):
                own.add(key)
            if own and len(self._users[key]) > 1 and self._is_common(key, len(own)):
                self.common[key], counts[key] = stage, len(own)
                ready_after[key], reads[key] = stage + 1, set()
        return counts

    def _is_common(self, key: Key, reads: int) -> bool:
        """It is if it is used at every place, or at many and is no mere part of the data."""
        first, last = self._spans[key]
        if first == last or key in self._outputs or is_pattern(key):
            return False
        if any(map(is_pattern, users := self._users[key])):
            return True
        enough = (min if reads >= _MANY else max)(_MANY, self._everywhere)
        if len(set(map(_place, users))) >= enough:
            return True
        is_used_often = any(len(spans) >= _MANY for spans in self._spans_by_step(key))
        return is_used_often and (reads > 1 or self._has_gaps(key))

    def _has_gaps(self, key: Key) -> bool:
        """Tell whether one step needs it at places that lie apart, as for a month of each year."""
        pairs = itertools.chain(*map(itertools.pairwise, self._spans_by_step(key)))
        return any(last + 1 < first for (_, last), (first, _) in pairs)

    def _spans_by_step(self, key: Key) -> list[list[Span]]:
        by_step = groupby(name_of, self._users[key]).values()
        return [sorted({self._spans[user] for user in users}) for users in by_step]


def _place(key: Key) -> Key:
    """Return a chunk's position along axis 0."""
    return key[1] if isinstance(key, tuple) and len(key) > 1 else key
