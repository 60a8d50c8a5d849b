"""One contender on one workload, in a fresh process: ``python -m benchmarks.trial ARGS FD``."""

import importlib
import importlib.metadata
import importlib.util
import json
import math
import sys
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks import isolation, timing
from benchmarks.contenders import CONTENDERS
from benchmarks.workloads import WORKLOADS


def run(
    runner: Connection,
    workload: str,
    name: str,
    address: str | None,
    folder: str,
    repeats: int,
    scale: float,
) -> timing.Figures:
    def wait_for_turn() -> None:
        runner.send(None)
        runner.recv()

    contender = CONTENDERS[name]
    if contender.peer and not importlib.util.find_spec(contender.peer):
        return {"skipped": f"{contender.peer} is not installed"}
    if contender.peer and not isolation.is_isolated():
        return {"skipped": "peers run only in a network namespace, and none could be made"}
    cap = contender.cap or math.inf
    work = WORKLOADS[workload].scaled(scale)
    repeats = repeats if contender.timed else 0
    setting = timing.Setting(work, address, Path(folder), repeats, scale, cap, wait_for_turn)
    module, _, attribute = contender.function.rpartition(".")
    function = getattr(importlib.import_module(f"benchmarks.{module}"), attribute)
    if contender.peer == "anndata":  # so that its code is not counted as data, as for annbatch
        importlib.import_module("anndata.experimental")
    wait_for_turn()
    if module.startswith("feeds."):
        figures = timing.measure(lambda: function(setting, **contender.options), setting)
    else:
        figures = function(setting, **contender.options)
    if contender.peer:
        figures["version"] = importlib.metadata.version(contender.peer)
    return figures


if __name__ == "__main__":
    runner = Connection(int(sys.argv[2]))
    runner.send(run(runner, *json.loads(sys.argv[1])))
