"""A cluster without torch or the package, and ranks that run many checks in one launch."""

import json
import os
import subprocess
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import numpy as np

from tests.support import ROOT, kill_tree, torchrun


class BareCluster:
    """A scheduler and workers, each a process of `tests.support.node`."""

    def __init__(self):
        self.processes = {}
        [self.scheduler_address] = self._start(1)

    def add_workers(self, count):
        return self._start(count, self.scheduler_address)

    def kill(self, address):
        process = self.processes.pop(address)
        kill_tree(process)
        process.stdout.close()

    def close(self):
        for address in reversed(list(self.processes)):
            self.kill(address)

    def _start(self, count, *args):
        command = [sys.executable, "-m", "tests.support.node", *args]
        options = {"cwd": ROOT, "stdout": subprocess.PIPE, "text": True}
        processes = [subprocess.Popen(command, **options) for _ in range(count)]
        addresses = [process.stdout.readline().strip() for process in processes]
        self.processes.update(zip(addresses, processes, strict=True))
        assert all(addresses), "a node failed to start"
        return addresses


def checks_of(namespace):
    return [name for name in namespace if name.startswith("check_")]


def run_checks(namespace):
    """On a rank: call every ``check_*`` function, and write down how each one ended."""
    import torch.distributed as dist

    dist.init_process_group("gloo", timeout=timedelta(seconds=30))
    outcomes = {}
    for name in checks_of(namespace):
        try:
            namespace[name](dist.get_rank(), dist.get_world_size())
            outcomes[name] = "passed"
        except BaseException:  # pytest.raises fails with one
            outcomes[name] = traceback.format_exc()
        Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(outcomes))
        dist.barrier()
    dist.destroy_process_group()


def outcomes_on_ranks(script, folder, ranks, **options):
    """Run a script's checks under torchrun, and return each one's outcome on every rank."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    run = torchrun(script, folder, ranks=ranks, env={"PYTHONPATH": path}, check=False, **options)
    files = [folder / f"{rank}.json" for rank in range(ranks)]
    assert all(file.exists() for file in files), run.stderr
    reports = [json.loads(file.read_text()) for file in files]
    return lambda name: [report.get(name, f"not reached:\n{run.stderr}") for report in reports]


def weights(table):
    return table.pull(np.arange(table.shape[0]))
