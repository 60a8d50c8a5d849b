"""The loader."""

from __future__ import annotations

import inspect
import uuid
import weakref
from collections import deque
from collections.abc import Hashable, Iterable, Mapping
from multiprocessing.context import BaseContext
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from dask_torch_data._arguments import whole_number
from dask_torch_data._compat import frameworks
from dask_torch_data._errors import DaskTorchDataError
from dask_torch_data._loader.iterator import HeadStart, LoaderIterator, Run
from dask_torch_data._loader.maker import BatchMaker, BatchOptions, Function
from dask_torch_data._loader.workers import WorkerPool
from dask_torch_data._order.ranks import Mesh, rank_and_size
from dask_torch_data._order.replay import layers
from dask_torch_data._order.steps import Batching
from dask_torch_data._read.batch import check_functions
from dask_torch_data._read.device import transfer_to
from dask_torch_data._samplers.base import ResumableSampler
from dask_torch_data._samplers.distributed import DaskDistributedSampler, EvenBatches
from dask_torch_data._samplers.options import Proportions, Shuffle, Vector
from dask_torch_data._samplers.prefetch import PrefetchSampler
from dask_torch_data._samplers.tokens import TokenBatches, TokenSampler
from dask_torch_data._templates import described, render

# The samplers that loaders have made, and the arguments that were given for each.
_own_samplers: weakref.WeakKeyDictionary[object, dict[str, object]] = weakref.WeakKeyDictionary()

_MOST_THREADS = 1024
_WORKER_OPTIONS = (
    "num_workers",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
)


class DaskDataLoader(DataLoader[Any]):
    """A ``DataLoader`` that splits by rank, counts epochs, and makes batches ahead of training.

    Its order is that of a `DaskDistributedSampler`, which is its ``sampler``. Each iteration is the
    next epoch, counted from the last ``set_epoch`` on the loader or its sampler. A look at one
    batch with ``next(iter(loader))`` moves neither the epoch nor the state, unless another came
    just before it.

    Parameters
    ----------
    dataset : sized dataset
        A ``DaskDataset``, or a ``Subset`` or ``ConcatDataset`` of them. Any other dataset works
        without read-ahead.
    batch_size : int or None
        The rows in each batch, on each rank. With ``None``, rows come one by one.
    shuffle : bool, "stateless" or "block"
        The mode of the `DaskDistributedSampler` that is made.
    seed : int
        Decides the order and the transforms' ``rng``. A ``sampler`` with a seed uses its own.
    drop_last : bool
        Leave out a short last batch.
    sampler, batch_sampler : iterable, optional
        Any sampler, in place of ``shuffle``. It gets read-ahead, and is not split by rank.
    collate_fn : callable, optional
        Gets a list of rows, which is much slower than ``after_collate``.
    after_collate : callable, optional
        Gets each collated batch, and may return anything.
    device : str or torch.device, optional
        Where tensors arrive. For CUDA they are copied on a side stream while the last step runs.
    threads : int, optional
        Run the transforms, ``collate_fn`` and ``after_collate`` ahead on so many threads, with the
        caller's grad mode, autocast and device. By default they run on the calling thread.
    num_workers : int
        Make batches in this many processes instead, for transforms that hold the GIL.
    pad : bool, optional
        Whether to repeat the first rows so that all ranks get equally many. By default a shuffled
        epoch does. With ``shuffle=False`` each row comes once, and a rank that would be one batch
        short splits its last in two. With ``pad=False``, ranks may differ by one batch.
    max_tokens : int, optional
        In place of ``batch_size``: make batches of similar lengths, whose number of rows times
        their longest length is at most this. Each row comes once, and the ranks make equal steps.
    lengths : column name or array-like, optional
        Each row's length for ``max_tokens``, by default that of the first column of lists.
    max_errors : int
        How many rows may fail in a transform or in `map_rows`, in each epoch on each rank. A
        shuffled order replaces each with another row, and any other leaves it out.
    mesh, num_replicas, rank, weights, epoch_size, proportions, pool_bytes
        As for `DaskDistributedSampler`.
    **torch_options
        Other arguments of ``DataLoader``. Batches keep their order even with ``in_order=False``.

    Attributes
    ----------
    errors : list of DaskTorchDataError
        One for each row that has failed in the latest iteration, with its index as ``row``.
    """

    dataset: Any  # which has a length, though torch's ``Dataset`` declares none

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: Shuffle | None = False,
        *,
        seed: int = 0,
        drop_last: bool = False,
        sampler: Iterable[object] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        collate_fn: Function | None = None,
        after_collate: Function | None = None,
        device: str | int | torch.device | None = None,
        threads: int | None = None,
        num_workers: int = 0,
        pad: bool | None = None,
        max_tokens: int | None = None,
        lengths: Vector | Hashable = None,
        max_errors: int = 0,
        mesh: Mesh | None = None,
        num_replicas: int | None = None,
        rank: int | None = None,
        weights: Vector | None = None,
        epoch_size: int | None = None,
        proportions: Proportions | None = None,
        pool_bytes: int | str | None = None,
        **torch_options: Any,
    ) -> None:
        if isinstance(dataset, IterableDataset | str) or not hasattr(dataset, "__len__"):
            raise TypeError(
                f"DaskDataLoader reads a dataset by index, but got a {type(dataset).__name__}. "
                "Pass a map-style dataset, such as DaskDataset(name)."
            )
        check_functions(collate_fn=collate_fn, after_collate=after_collate)
        self.seed = whole_number("seed", seed)
        self.max_errors = whole_number("max_errors", max_errors, 0)
        self.errors: list[DaskTorchDataError] = []
        self.after_collate = after_collate
        self.device = _checked_device(device)
        self.threads = (
            None if threads is None else whole_number("threads", threads, 0, _MOST_THREADS)
        )
        options: dict[str, Any] = {
            "pad": pad,
            "mesh": mesh,
            "num_replicas": num_replicas,
            "rank": rank,
            "weights": weights,
            "epoch_size": epoch_size,
            "proportions": proportions,
            "pool_bytes": pool_bytes,
        }
        arguments = {**options, "max_tokens": max_tokens, "lengths": lengths}
        given = {name: value for name, value in arguments.items() if value is not None}
        source: Any = batch_sampler if sampler is None else sampler
        is_foreign = source is not None and not _is_rebuilt(source, given)
        if max_tokens is not None or (isinstance(sampler, TokenSampler) and batch_size != 1):
            if is_foreign or batch_size not in (1, None):
                raise ValueError(
                    "max_tokens decides each batch's rows, but "
                    f"{'a sampler' if is_foreign else f'batch_size={batch_size}'} was given too. "
                    "Leave that out. The loader takes the options of DaskDistributedSampler itself."
                )
            batch_size = 1
        elif lengths is not None:
            raise ValueError("lengths are for max_tokens, which is None. Pass both, or neither.")
        self._is_even = source is None and pad is None and not shuffle and max_tokens is None
        if source is None:
            options |= {"shuffle": shuffle or False, "seed": seed}
            if max_tokens is None:
                options["pad"] = bool(shuffle) if pad is None else pad
                sampler = DaskDistributedSampler(dataset, **options)
            else:
                sampler = TokenSampler(dataset, max_tokens, lengths, drop_last=drop_last, **options)
            _own_samplers[sampler] = given
        elif shuffle or (given and is_foreign):
            option = f"shuffle={shuffle!r}" if shuffle else next(iter(given))
            raise ValueError(
                f"A sampler decides the order, but {option} was given beside one. Leave "
                f"{option.partition('=')[0]} out, and pass it to the sampler."
            )
        # Lightning wraps the loader classes that exist when a hook begins, to record their
        # arguments. If this one is imported later, it would be built again from torch's alone.
        inspect.unwrap(super(DaskDataLoader, type(self)).__init__)(
            self,
            dataset,
            batch_size,
            sampler=sampler,
            batch_sampler=batch_sampler,
            num_workers=num_workers,
            collate_fn=collate_fn,
            drop_last=drop_last,
            **torch_options,
        )
        if self.timeout and not num_workers:
            raise ValueError(
                f"timeout applies to loader workers, but timeout={self.timeout} came with "
                "num_workers=0. Set torch-data.timeout in Dask's configuration instead."
            )
        if self._is_even and batch_size:  # torch refuses a batch sampler beside a sampler
            vars(self)["batch_sampler"] = EvenBatches(self.sampler, batch_size, drop_last)
        elif isinstance(sampler, TokenSampler):
            vars(self)["batch_sampler"] = TokenBatches(sampler, 1, drop_last)
        source = self.sampler if self.batch_sampler is None else self.batch_sampler
        source = source.sampler if self._groups_indices() else source
        is_ours = getattr(type(source), "__iter__", None) is ResumableSampler.__iter__
        self._order: ResumableSampler = source if is_ours else PrefetchSampler(source, dataset)
        self._id = uuid.uuid4().int  # since loaders may share a sampler
        self._pools: deque[WorkerPool] = deque()  # those of persistent workers that are idle
        self._head_start = HeadStart()
        self._deferred: Mapping[str, object] | None = None  # to load at the next first batch
        self._steps_are_counted = False  # by a trainer, which acts when it has had them all

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next iteration. A loaded position in that epoch is kept."""
        self._order.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the batches handed out, whatever has been made ahead."""
        iteration = self._order.position.current
        return {**self._order.state_dict(), "exhausted": bool(iteration and iteration.is_exhausted)}

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        """Make the next iteration go on from a state of a loader, or of its sampler.

        With a `DaskDistributedSampler`, the number of ranks and the batch size may have changed.
        If the saved loader had run out, the next iteration is the following epoch.
        """
        if self._order.load(state) and self._order.position.place:
            self._order.skip_epoch()  # as the saved loader would have done

    @property
    def multiprocessing_context(self) -> BaseContext | None:
        # Accelerate calls no method of a loader that it rebuilds, but it reads this option.
        frameworks.refuse_to_be_rebuilt()
        return super().multiprocessing_context

    @multiprocessing_context.setter
    def multiprocessing_context(self, context: BaseContext | str | None) -> None:
        vars(DataLoader)["multiprocessing_context"].fset(self, context)

    def __iter__(self) -> Any:
        if not self.num_workers:
            # Torch's loader draws a seed here. Doing so too keeps a RandomSampler's order the same.
            torch.empty((), dtype=torch.int64, device="cpu").random_(generator=self.generator)
        return LoaderIterator(self._start, self.__len__)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_pools": deque()}

    def _repr_html_(self) -> str:
        where = f"{self.threads} threads" if self.threads else "the training thread"
        size = None if self._has_a_budget else self.batch_size
        facts = {
            "dataset": described(self.dataset),
            "order": described(self._order),
            "batches": f"of {size:,} rows" if size else "as the order gives",
            "transforms run on": f"{self.num_workers} loader workers"
            if self.num_workers
            else where,
            "device": str(self.device or "cpu"),
        }
        if iteration := self._order.position.current:
            facts["batches handed out"] = f"{iteration.batches:,}"
        try:
            summary = f"{len(self):,} batches in an epoch"
        except (TypeError, ValueError):  # the sampler has no length, or does not know its rank yet
            summary = ""
        return render("card", self, summary, facts=facts)

    def _state_for_a_trainer(self, is_over: bool, is_ahead: bool) -> dict[str, object]:
        """A trainer may end an epoch early, or hold one batch that it has not used yet."""
        order, state = self._order, None
        if isinstance(order, PrefetchSampler) and is_over:
            state = order.state_between_epochs()
        elif isinstance(order, PrefetchSampler) and is_ahead:
            state = order.state_before_the_last_batch()
        return dict(state or self.state_dict())

    def _resume_at_the_first_batch(self, state: Mapping[str, object]) -> int | None:
        """Resume inside a trainer's epoch, and return the number of batches left, if it is known.

        The trainer calls ``set_epoch`` first, and a loader that it cycles is in a later epoch.
        """
        self._deferred = {**state, "exhausted": False}
        self.load_state_dict(self._deferred)
        if not isinstance(order := self._order, DaskDistributedSampler):
            return None
        return order.batches_left(self._batching())

    def _take_the_members_places(self, state: Mapping[str, object]) -> None:
        """Between a trainer's epochs, only a mixture of named members needs its state."""
        if isinstance(self._order, DaskDistributedSampler) and self._order._keeps_places_of(state):
            self._order.load(state)
            self._order.position.forget_place()

    @property
    def _has_a_budget(self) -> bool:
        return isinstance(self._order, TokenSampler)

    def _end_the_iteration(self) -> None:
        """A trainer that has counted the batches drops its iterator, which is then no peek."""
        if iteration := self._order.position.current:
            self._order.position.close(iteration)

    def _groups_indices(self) -> bool:
        """Tell whether the batch sampler does no more than that, so that it need not be run."""
        return type(self.batch_sampler) in (BatchSampler, EvenBatches, TokenBatches)

    def _batching(self) -> Batching:
        batches: Any = self.batch_sampler
        if type(batches) is BatchSampler:
            return Batching(batches.batch_size, batches.drop_last)
        if self._groups_indices():
            return batches.batching
        return Batching(is_even=self._is_even, keeps_items=batches is None)

    def _start(self) -> Run:
        state, self._deferred = self._deferred, None
        if state:
            self.load_state_dict(state)
        is_batched = self.batch_sampler is not None
        batches = BatchOptions(
            self.dataset, self.collate_fn, self.after_collate, is_batched, self.max_errors
        )
        maker, self.errors = BatchMaker(batches), []
        transfer, pool = transfer_to(self.device, self.pin_memory), None
        if self.num_workers:
            options = {name: getattr(self, name) for name in _WORKER_OPTIONS}
            pool = self._pools.pop() if self._pools else WorkerPool(batches, self._pools, **options)
        return Run(
            loader_id=self._id,
            sampler=self._order,
            batching=self._batching(),
            seed=self.seed,
            maker=maker,
            transfer=transfer,
            threads=self.threads or 0,
            pool=pool,
            head_start=self._head_start,
            errors=self.errors,
            may_skip=bool(self.max_errors) and self._may_skip_a_step(),
        )

    def _may_skip_a_step(self) -> bool:
        if self._steps_are_counted:
            return False
        if not isinstance(self._order, DaskDistributedSampler):
            return rank_and_size()[1] == 1
        shard = self._order.shard()
        return shard.ranks == 1 or (shard.tail == "keep" and not self._is_even)


def _is_rebuilt(sampler: object, given: Mapping[str, object]) -> bool:
    """Lightning builds a loader again from its arguments, with its sampler among them."""
    return any(
        all(_own_samplers[one].get(name) is value for name, value in given.items())
        for one in layers(sampler)
        if isinstance(one, DaskDistributedSampler) and one in _own_samplers
    )


def _checked_device(device: str | int | torch.device | None) -> torch.device | None:
    try:
        found = None if device is None else torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(
            f"device must name a device of this machine, but it is {device!r}. "
            "Pass a name such as 'cuda' or 'cpu'."
        ) from None
    if found and found.type == "cuda" and (found.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"device must name a device of this machine, but it is {device!r} and torch finds "
            f"{torch.cuda.device_count()} GPUs. Leave device out to stay on the CPU."
        )
    return found
