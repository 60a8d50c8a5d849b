"""Builds the error message for a group of ranks that failed."""

from __future__ import annotations

import signal
from dataclasses import dataclass
from typing import Any

from dask_torch_data._errors import DataUnavailableError, LaunchError

_STAGES = {
    "run": "failed with {}",
    "load": "could not load the function and its arguments ({}). "
    "Install the packages that they use on the Dask workers.",
    "return": "returned a value that cannot be pickled ({}). "
    "Return plain data, such as a state_dict.",
}


@dataclass(eq=False)
class Failure(Exception):
    """What ended one attempt."""

    message: str
    rank: int | None = None
    traceback: str = ""
    secondary: bool = False  # it looks like the effect of another failure
    final: bool = False  # a restart would not help

    def error(self, restarts: int = 0) -> LaunchError:
        after = f"It was the last of {restarts + 1} attempts." if restarts else ""
        parts = (self.message, after, self.traceback.rstrip())
        return LaunchError("\n\n".join(filter(None, parts)), self.rank, self.traceback)


def cluster_lost() -> DataUnavailableError:
    return DataUnavailableError(
        "The launch lost its Dask cluster, which was closed, restarted, cut off or frozen. "
        "The ranks stop by themselves. Connect to a running cluster and launch again."
    )


def from_event(event: dict[str, Any], rank: int | None, address: str) -> Failure:
    """Describe a ``raised``, ``exited``, ``crashed`` or ``lost`` event from a worker."""
    who = "The rendezvous store" if rank is None else f"Rank {rank}"
    if event["kind"] == "lost":
        return Failure(
            f"{who} was lost with its Dask worker {address}. "
            "See that worker's log; max_restarts= lets a launch outlive a worker.",
            rank,
            secondary=rank is None,  # rank 0 is lost with the store, and is the one to name
        )
    who = f"{who} (on {address})"
    if event["kind"] == "crashed":
        return Failure(f"{who} could not be run: {event['error']}", rank, event["traceback"])
    if event["kind"] == "raised":
        what = _STAGES[event["stage"]].format(event["error"])
        final = event["stage"] != "run"
        return Failure(f"{who} {what}", rank, event["traceback"], event["secondary"], final)
    if (code := event["code"]) >= 0:
        return Failure(f"{who} exited with code {code} before it finished. See its output.", rank)
    name = {number: number.name for number in signal.Signals}.get(-code, f"signal {-code}")
    hint = "Its host may be out of memory." if name == "SIGKILL" else "See its output."
    # Both gloo and NCCL may abort a process that has lost a peer.
    return Failure(f"{who} was killed by {name}. {hint}", rank, secondary=name == "SIGABRT")
