"""The loader."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from dask_torch_data._arguments import whole_number
from dask_torch_data._compat import frameworks
from dask_torch_data._loader.device import transfer_to
from dask_torch_data._loader.iterator import LoaderIterator, Producer
from dask_torch_data._loader.maker import BatchMaker
from dask_torch_data._loader.order import Order
from dask_torch_data._loader.producers import Threads, WorkerPool, Workers
from dask_torch_data._sampling.distributed_sampler import DaskDistributedSampler, Shuffle

_THREADS, _MOST_THREADS = 2, 1024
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

    Its batches equal those of the stock loader over ``DaskDistributedSampler(dataset,
    shuffle=shuffle, seed=seed)``, which is its ``sampler``. Each iteration is the next epoch,
    counted from the last ``set_epoch`` on the loader or its sampler.

    Parameters
    ----------
    dataset : sized dataset
        A ``DaskDataset``, or a ``Subset`` or ``ConcatDataset`` of them. Any other dataset works
        without read-ahead, and is called from several threads unless ``threads`` is 0 or 1.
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
        How many threads run the transforms, ``collate_fn`` and ``after_collate``; by default 2.
        With 0 they run on the calling thread. An error is raised at its batch.
    num_workers : int
        Make batches in this many processes instead, for transforms that hold the GIL.
    **torch_options
        Other arguments of ``DataLoader``. Batches keep their order even with ``in_order=False``.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: Shuffle | None = False,
        *,
        seed: int = 0,
        drop_last: bool = False,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        after_collate: Callable[[Any], Any] | None = None,
        device: str | int | torch.device | None = None,
        threads: int | None = None,
        num_workers: int = 0,
        **torch_options: Any,
    ) -> None:
        if isinstance(dataset, IterableDataset | str) or not hasattr(dataset, "__len__"):
            raise TypeError(
                f"DaskDataLoader reads a dataset by index, but got a {type(dataset).__name__}. "
                "Pass a map-style dataset, such as DaskDataset(name)."
            )
        for name, function in (("collate_fn", collate_fn), ("after_collate", after_collate)):
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be a function or None, but it is {function!r}.")
        self.seed = whole_number("seed", seed)
        self.after_collate = after_collate
        self.device = _checked_device(device)
        self.threads = (
            None if threads is None else whole_number("threads", threads, 0, _MOST_THREADS)
        )
        if sampler is None and batch_sampler is None:
            sampler = DaskDistributedSampler(dataset, shuffle=shuffle or False, seed=seed)
        elif shuffle:
            raise ValueError(
                f"A sampler decides the order, but shuffle={shuffle!r} was given beside one. "
                "Leave shuffle out, and pass it to the sampler."
            )
        super().__init__(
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
        self._order = Order(self, self.seed)
        self._pool: WorkerPool | None = None

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next iteration. A loaded position in that epoch is kept."""
        self._order.sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the batches handed out, whatever has been made ahead."""
        return self._order.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration go on from a state of a loader, or of its sampler.

        With a `DaskDistributedSampler`, the number of ranks and the batch size may have changed.
        If the saved loader had run out, the next iteration is the following epoch.
        """
        if (left := self._order.load_state_dict(state)) is not None:
            frameworks.count_from_the_loaded_position(self, left)

    @property
    def multiprocessing_context(self) -> Any:
        # Accelerate calls no method of a loader that it rebuilds, but it reads this option.
        frameworks.refuse_to_be_rebuilt()
        return super().multiprocessing_context

    @multiprocessing_context.setter
    def multiprocessing_context(self, context: Any) -> None:
        vars(DataLoader)["multiprocessing_context"].fset(self, context)

    def __iter__(self) -> Any:
        if not self.num_workers:
            # Torch's loader draws a seed here. Doing so too keeps a RandomSampler's order the same.
            torch.empty((), dtype=torch.int64, device="cpu").random_(generator=self.generator)
        return LoaderIterator(self._start, self.__len__)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pool": None}

    def _start(self) -> Producer:
        pins = self.pin_memory and torch.accelerator.is_available()
        if self.pin_memory and not pins:
            warnings.warn(
                "pin_memory=True has no effect, since there is no accelerator.", stacklevel=4
            )
        transfer = transfer_to(self.device, pins)
        is_batched = self.batch_sampler is not None
        maker = functools.partial(
            BatchMaker, self.dataset, self.collate_fn, self.after_collate, is_batched
        )
        if not self.num_workers:
            threads = _THREADS if self.threads is None else self.threads
            return Threads(self._order.begin(), maker(), transfer, threads)
        if not (self._pool and self.persistent_workers):
            options = {name: getattr(self, name) for name in _WORKER_OPTIONS}
            # Torch's own thread then pins the batches, and not the training thread.
            pins = pins or transfer.is_asynchronous
            self._pool = WorkerPool(self.dataset, maker, pin_memory=pins, **options)
        return Workers(self._order.begin, self._pool, transfer)


def _checked_device(device: Any) -> torch.device | None:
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
