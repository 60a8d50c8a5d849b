import json
import os
import re

import dask.array as da
import numpy as np
from distributed import Client
from torch.utils.data import DistributedSampler

import dask_torch_data as dtd
from tests.compat.frameworks.ranks import BATCH, ROWS
from tests.support import ROOT, torchrun

PATH = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONPATH": PATH}


class Job:
    """The outcomes of a script's scenarios on two ranks, with row numbers published as "rows"."""

    def __init__(self, script, cluster, folder):
        with Client(cluster):
            dtd.publish("rows", da.arange(ROWS, chunks=ROWS // 8))
            try:
                path = ROOT / "tests/compat/frameworks" / script
                torchrun(
                    path, folder, scheduler=cluster.scheduler_address, env=OFFLINE, timeout=400
                )
            finally:
                dtd.unpublish("rows")
        self.ranks = [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in (0, 1)]

    def results(self, scenario):
        assert [rank[scenario].get("refusal") for rank in self.ranks] == [None, None]
        return [rank[scenario]["result"] for rank in self.ranks]

    def refusal(self, scenario):
        """Return what both ranks raised."""
        (message,) = {rank[scenario].get("refusal", "not refused") for rank in self.ranks}
        return message

    def warnings(self, scenario):
        return "\n".join(self.ranks[0][scenario]["warnings"])


def order(epoch, rank=0, ranks=1, seed=0):
    """Return torch's order, which is the default one."""
    sampler = DistributedSampler(range(ROWS), ranks, rank, seed=seed)
    sampler.set_epoch(epoch)
    return list(sampler)


def dealt(rows, rank, batch=BATCH):
    """Return the rows of every second batch, as Accelerate deals them."""
    return np.reshape(rows, (-1, batch))[rank::2].ravel().tolist()


def epochs_printed(printed):
    return re.findall(r"epoch (\d): (\d+) rows, (\d+) distinct, first (.*)", printed)


def assert_read_ahead(printed):
    """Without read-ahead, a batch takes a request to each of the two workers."""
    batches, requests = re.search(r"read (\d+) batches in (\d+) requests", printed).groups()
    assert 0 < int(requests) < int(batches)
