"""The callback that Lightning adds to every ``Trainer``, through the package's entry points.

It is loaded in every job, so it imports little, and leaves jobs alone that have none of our loaders
or samplers.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeGuard

import torch.distributed as dist
from torch.utils.data import DataLoader

from dask_torch_data._compat import frameworks
from dask_torch_data._compat.frameworks import Moment, is_ours, is_stateful
from dask_torch_data._order import ranks

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

    from dask_torch_data._loader import DaskDataLoader
    from dask_torch_data._samplers.base import ResumableSampler

States = list[Mapping[str, object]]  # one for each loader that has a state

_RANKS_STATES = "dask_torch_data_ranks"  # in a checkpoint, since Lightning keeps only rank 0's
_MARKS = ("position", "snapshot")  # every state of ours has one of these keys


def _callback(package: str) -> object:
    return _callback_class(package)()


for_lightning = functools.partial(_callback, "lightning.pytorch")
for_pytorch_lightning = functools.partial(_callback, "pytorch_lightning")


@functools.cache
def _callback_class(package: str) -> type:
    """Each of the two packages has a ``Callback`` of its own."""
    bases = (_Hooks, importlib.import_module(package).Callback)
    return type("DaskLoaders", bases, {"_package": package})


class _Hooks:
    """Tells loaders the strategy's mesh, and saves and resumes them in Lightning's place."""

    _package: str
    _moment: Moment | None = None  # of the loaded checkpoint, if it has states of ours
    _loaded: States | None = None  # its loaders' states
    _is_restarted = False
    _idle_states: States | None = None  # what to save until the loaders have used them

    def __reduce__(self) -> tuple[object, ...]:
        return _callback, (self._package,)

    def setup(self, trainer: Trainer, pl_module: object, stage: str) -> None:
        # Lightning appends to the user's list, so one that is used twice has two of these.
        copies = [one for one in trainer.callbacks if isinstance(one, _Hooks)][1:]
        if copies:
            trainer.callbacks = [one for one in trainer.callbacks if one not in copies]
        if stage == "fit":
            self._moment = self._loaded = self._idle_states = None
        mesh = getattr(trainer.strategy, "device_mesh", None)
        if "data_parallel" in (getattr(mesh, "mesh_dim_names", None) or ()):
            ranks.tell(ranks.ranks_of(trainer.strategy.device_mesh["data_parallel"]))

    def teardown(self, *_: object, **__: object) -> None:
        ranks.tell(None)

    on_exception = teardown

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: object, checkpoint: dict[str, Any]
    ) -> None:
        loop = checkpoint["loops"]["fit_loop"]
        if not (states := self._idle_states or self._states(trainer, loop)):
            return
        frameworks.set_loader_states(loop, states)
        if trainer.world_size > 1 and dist.is_initialized() and _has_key(states, "snapshot"):
            checkpoint[_RANKS_STATES] = [None] * trainer.world_size
            dist.all_gather_object(checkpoint[_RANKS_STATES], states)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: object, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn != "fit" or "loops" not in checkpoint:
            return
        loop = checkpoint["loops"]["fit_loop"]
        self._loaded = frameworks.loader_states(loop)
        self._is_restarted = bool(self._loaded) and frameworks.is_restarted(trainer, loop)
        if any(_has_key(self._loaded, "version", "epoch", key) for key in _MARKS):
            if len(of_ranks := checkpoint.get(_RANKS_STATES, ())) == trainer.world_size:
                self._loaded = of_ranks[trainer.global_rank]
            self._moment, self._idle_states = frameworks.moment_of(loop), self._loaded
            frameworks.rewrite(loop, self._moment)
            frameworks.set_loader_states(loop, [])

    def on_train_start(self, trainer: Trainer, pl_module: object) -> None:
        loaders, epoch = self._loaders(trainer), trainer.current_epoch
        self._count_steps(trainer)
        # Their workers have drawn indices already, and Lightning sets the epoch only later.
        stock = [
            one for loader in loaders if not _is_our_loader(loader) for one in _samplers(loader)
        ]
        if not (self._moment or any(one.epoch != epoch for one in stock)):
            return
        frameworks.stop_loaders(trainer)
        if self._loaded:
            self._resume(trainer, loaders, self._loaded)
        for sampler in stock:
            sampler.set_epoch(epoch)
        frameworks.start_loaders(trainer, self._moment)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: object) -> None:
        self._count_steps(trainer)
        if any(map(_has_a_budget, self._loaders(trainer))):
            frameworks.count_again(trainer)

    def on_train_batch_start(self, *_: object, **__: object) -> None:
        self._idle_states = None

    def on_train_batch_end(self, trainer: Trainer, *_: object, **__: object) -> None:
        if self._moment:
            self._moment = None
            frameworks.end_the_restart(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: object) -> None:
        for loader in filter(_is_our_loader, self._loaders(trainer)):
            loader._end_the_iteration()

    def on_train_end(self, trainer: Trainer, pl_module: object) -> None:
        self._count_steps(trainer, is_training=False)

    def _count_steps(self, trainer: Trainer, is_training: bool = True) -> None:
        """After a step too few, Lightning would neither validate nor apply the last gradients."""
        for loader in filter(_is_our_loader, self._loaders(trainer)):
            loader._steps_are_counted = is_training and trainer.num_training_batches < math.inf

    def _loaders(self, trainer: Trainer) -> list[object]:
        if (loaders := trainer.train_dataloader) is None:
            return []
        utilities = importlib.import_module(f"{self._package}.utilities")
        return utilities.CombinedLoader(loaders).flattened

    def _states(self, trainer: Trainer, loop: dict[str, Any]) -> States | None:
        """Return the loaders' states as of the last step, if any of them is ours."""
        loaders = list(filter(is_stateful, self._loaders(trainer)))
        if not any(_is_our_loader(loader) or _samplers(loader) for loader in loaders):
            return None
        is_over = frameworks.moment_of(loop).stage != "middle"
        # Without a length, Lightning stays one batch ahead to learn which is the last.
        is_ahead = trainer.num_training_batches == float("inf")
        return [
            loader._state_for_a_trainer(is_over, is_ahead) if _is_our_loader(loader) else state
            for loader, state in zip(loaders, frameworks.loader_states(loop), strict=True)
        ]

    def _resume(self, trainer: Trainer, loaders: list[object], states: States) -> None:
        moment, stateful = self._moment, list(filter(is_stateful, loaders))
        is_middle = bool(moment and moment.stage == "middle")
        if len(stateful) != len(states):
            if not is_middle:
                return
            raise ValueError(
                f"A checkpoint in mid-epoch resumes only the loaders that it was saved with, but "
                f"it has the states of {len(states)} and this run has {len(stateful)}. "
                "Pass the same loaders, or resume from the end of an epoch."
            )
        begun = []
        for loader, state in zip(stateful, states, strict=True):
            if _is_our_loader(loader) and moment and is_middle:
                begun.append((loader._resume_at_the_first_batch(state), loader, moment))
            elif _is_our_loader(loader) and moment:
                if not trainer.reload_dataloaders_every_n_epochs:  # or it may have other members
                    loader._take_the_members_places(state)
                loader.set_epoch(moment.epoch)
                if moment != Moment(0, "start") and _has_key(state, "snapshot"):
                    with contextlib.suppress(ValueError):  # a new epoch may have another sampler
                        loader.load_state_dict(state)
            elif is_middle or (self._is_restarted and not _samplers(loader)):
                loader.load_state_dict(state)
        if moment and (budgeted := list(filter(_has_a_budget, loaders))):
            for loader in budgeted:  # one that is cycled is in a later epoch
                loader.set_epoch(moment.epoch)
            frameworks.count_again(trainer)
        for left, loader, saved in begun:
            self._count_from(left, loader, saved, trainer, is_alone=len(loaders) == 1)

    def _count_from(
        self,
        left: int | None,
        loader: DaskDataLoader,
        moment: Moment,
        trainer: Trainer,
        is_alone: bool,
    ) -> None:
        """Count the epoch's batches anew, since the ranks or the batch size may have changed.

        Lightning validates and steps schedulers when its count reaches the total.
        """
        total = trainer.num_training_batches
        if left is not None and len(loader) == total:
            self._moment = moment._replace(batches=total - left)
        elif left is not None and is_alone:  # limit_train_batches counts steps of any size
            self._moment = moment._replace(
                batches=total - min(left, max(total - moment.batches, 1))
            )


def _is_our_loader(loader: object) -> TypeGuard[DaskDataLoader]:
    return is_ours(loader) and isinstance(loader, DataLoader)


def _has_a_budget(loader: object) -> TypeGuard[DaskDataLoader]:
    """With ``max_tokens``, a loader's length may differ from epoch to epoch."""
    return _is_our_loader(loader) and loader._has_a_budget


def _samplers(loader: object) -> list[ResumableSampler]:
    """Return those of ours whose epoch Lightning sets."""
    owners = (loader, getattr(loader, "batch_sampler", None))
    return [one.sampler for one in owners if hasattr(one, "sampler") and is_ours(one.sampler)]


def _has_key(states: object, *keys: str) -> bool:
    """Tell whether a dict in these states, at any depth, has all the keys."""
    if isinstance(states, Mapping):
        return all(key in states for key in keys) or _has_key(list(states.values()), *keys)
    return isinstance(states, list | tuple) and any(_has_key(one, *keys) for one in states)
