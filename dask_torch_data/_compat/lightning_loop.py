"""Where Lightning's training loop stood in a checkpoint, and how it is made to go on from there.

Left alone, it would take an epoch that ``max_steps`` cut short for a whole one, apply the last
epoch's count of batches to the next, and start its loaders before it has told them their epoch.
"""

from __future__ import annotations

import contextlib
from typing import Any, Literal, NamedTuple

_BATCHES = "epoch_loop.batch_progress"


class Moment(NamedTuple):
    """At the ``"end"`` of an epoch its batches are done, but not yet its last hooks."""

    epoch: int
    stage: Literal["start", "middle", "end"]
    batches: int = 0


def moment_of(loop: dict[str, Any]) -> Moment:
    """Return where a run goes on from the state of a training loop."""
    epochs, batches = loop["epoch_progress"]["current"], loop[_BATCHES]["current"]
    epoch, count, is_last = epochs["processed"], batches["ready"], loop[_BATCHES]["is_last_batch"]
    is_in_a_step = batches["completed"] < count and epochs["completed"] >= epoch
    if epochs["ready"] > epochs["started"]:
        return Moment(epoch, "start")
    if epochs["started"] <= epoch and not is_in_a_step:
        is_cut_short = count and not is_last
        return Moment(epoch - 1, "middle", count) if is_cut_short else Moment(epoch, "start")
    if is_last:
        return Moment(epoch + 1, "start") if is_in_a_step else Moment(epoch, "end")
    return Moment(epoch, "middle", count)


def is_restarted(trainer: Any, loop: dict[str, Any]) -> bool:
    """Tell whether Lightning would give the loaders their states."""
    epochs = loop["epoch_progress"]["current"]
    return trainer.max_steps != -1 or {epochs["ready"], epochs["started"]} != {epochs["processed"]}


def loader_states(loop: dict[str, Any]) -> list[Any]:
    """Return an entry for each loader that has a state."""
    return loop.get("state_dict", {}).get("combined_loader", [])


def set_loader_states(loop: dict[str, Any], states: list[Any]) -> None:
    loop["state_dict"]["combined_loader"] = states


def rewrite(loop: dict[str, Any], moment: Moment) -> None:
    """Give a state the form that Lightning resumes rightly at this moment."""
    begun = moment.epoch + (moment.stage != "start")
    for counts in loop["epoch_progress"].values():
        counts.update(ready=begun, started=begun, processed=moment.epoch, completed=moment.epoch)
    total, current = loop[_BATCHES]["total"], loop[_BATCHES]["current"]
    for counts in (total, current):  # a step that had begun has taken its batch
        counts.update(started=counts["ready"], processed=counts["ready"])
    if moment.stage == "start":
        loop["epoch_loop.state_dict"]["_batches_that_stepped"] += (
            current["completed"] < current["ready"]
        )
        total["completed"] = total["ready"]
        loop[_BATCHES].update(current=dict.fromkeys(current, 0), is_last_batch=False)


def stop_loaders(trainer: Any) -> None:
    trainer.fit_loop._data_fetcher.combined_loader._iterator.reset()


def start_loaders(trainer: Any, moment: Moment | None) -> None:
    """Start them again, and count the epoch's batches from this moment."""
    fetcher, loop = trainer.fit_loop._data_fetcher, trainer.fit_loop.epoch_loop
    if moment and moment.stage == "end":
        fetcher.reset()
        fetcher.done = True
        return
    iter(fetcher)
    if moment and moment.stage == "start":
        loop.restarting = False
    elif moment:
        counts = loop.batch_progress.current
        counts.increment_by(moment.batches - counts.ready)


def count_again(trainer: Any) -> None:
    """Ask the loaders for this epoch's number of batches, as it does only for the first."""
    loop, limit = trainer.fit_loop, trainer.limit_train_batches
    if loop.max_batches == float("inf"):
        return
    loaders = loop._data_fetcher.combined_loader
    for number, loader in enumerate(loaders.flattened):
        with contextlib.suppress(TypeError, NotImplementedError):  # it has no length
            length = len(loader)
            own = min(length, limit) if isinstance(limit, int) else max(int(length * limit), 1)
            loaders.limits[number] = own  # a list that their iterator has too
    loop.max_batches = loop._data_fetcher.length = len(loaders)
    if trainer.val_check_batch and isinstance(trainer.val_check_interval, float):
        trainer.val_check_batch = max(int(loop.max_batches * trainer.val_check_interval), 1)


def end_the_restart(trainer: Any) -> None:
    """Or the first epoch would step no scheduler that waits for a plateau."""
    trainer.fit_loop.on_iteration_done()
