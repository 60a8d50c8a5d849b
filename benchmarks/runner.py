"""Runs trials one after another, each in a fresh process, with the cluster that it needs."""

import contextlib
import dataclasses
import json
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from benchmarks import cluster
from benchmarks.contenders import CONTENDERS
from benchmarks.workloads import WORKLOADS

TRIAL_SECONDS = 240
# annbatch may need a newer Python than the rest, and then has an environment of its own.
_OWN_PYTHON = {"annbatch": cluster.ROOT / ".venv-annbatch/bin/python"}


@dataclasses.dataclass
class Runner:
    data: Path
    scratch: Path
    repeats: int
    scale: float

    def run(self, trials: Iterable[str]) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield each trial's figures. Trials share a cluster where they can, and no other is up."""
        groups: dict[tuple[str, cluster.Cluster | None], list[str]] = {}
        for trial in trials:
            workload, name = trial.split("/")
            groups.setdefault((workload, CONTENDERS[name].cluster), []).append(name)
        for (workload, wanted), names in groups.items():
            work = WORKLOADS[workload].scaled(self.scale)
            start = time.monotonic()
            up = cluster.running(wanted, work, self.scratch) if wanted else contextlib.nullcontext()
            with up as address:
                for name in names:
                    figures = self._in_fresh_process(workload, name, address)
                    took, start = time.monotonic() - start, time.monotonic()
                    print(f"[{took:3.0f} s] {workload}/{name}", file=sys.stderr)
                    yield f"{workload}/{name}", figures

    def _in_fresh_process(self, workload: str, name: str, address: str | None) -> dict[str, Any]:
        python = _OWN_PYTHON.get(name)
        python = python if python and python.exists() else Path(sys.executable)
        arguments = json.dumps([workload, name, address, str(self.data), self.repeats, self.scale])
        result, log = self.scratch / "result.json", self.scratch / "trial.log"
        result.unlink(missing_ok=True)
        command = (python, "-m", "benchmarks.trial", arguments, result)
        with (
            log.open("w") as output,
            cluster.process(*command, stdout=output, stderr=output) as child,
        ):
            try:
                child.wait(TRIAL_SECONDS)
            except subprocess.TimeoutExpired:
                return {"failed": f"it did not end within {TRIAL_SECONDS} s"}
        if result.exists():
            return json.loads(result.read_text())
        print(log.read_text()[-5000:], file=sys.stderr)
        return {"failed": f"it ended with status {child.returncode}"}
