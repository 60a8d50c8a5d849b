import json
import os
import re

import dask.array as da
import numpy as np
import pytest
import torch
from distributed import Client
from torch.nn.functional import cross_entropy
from torch.utils.data import DistributedSampler

import dask_torch_data as dtd
from tests.compat.frameworks.ranks import BATCH, ROWS
from tests.support import ROOT, torchrun

PATH = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONPATH": PATH}


class Job:
    """The outcomes of a script's scenarios on each rank, with row numbers published as "rows"."""

    def __init__(self, script, cluster, folder, ranks=2):
        with Client(cluster):
            dtd.publish("rows", da.arange(ROWS, chunks=ROWS // 8))
            try:
                path = ROOT / "tests/compat/frameworks" / script
                address = cluster.scheduler_address
                torchrun(path, folder, ranks=ranks, scheduler=address, env=OFFLINE, timeout=400)
            finally:
                dtd.unpublish("rows")
        self.ranks = [
            json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(ranks)
        ]

    def results(self, scenario):
        assert [rank[scenario].get("refusal") for rank in self.ranks] == [None] * len(self.ranks)
        return [rank[scenario]["result"] for rank in self.ranks]

    def refusal(self, scenario):
        """Return what all ranks raised."""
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
    found = re.findall(r"epoch (\d): rate (\S+), loss (\S+), (\d+) of (\d+) right", printed)
    return np.array(found, float)


def epochs_of_one_process():
    """Run the job of the Lightning and Accelerate examples with torch alone."""
    x = da.random.default_rng(0).standard_normal((3521, 8), chunks=(400, 8), dtype="float32")
    x = torch.from_numpy(x.compute(scheduler="sync"))
    y, epochs, sampler = x[:, :4].argmax(1), [], DistributedSampler(range(3200), 1, 0)
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=150)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for rows in torch.tensor(list(sampler)).split(64):
            optimizer.zero_grad()
            cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
            schedule.step()
        scores, labels = model(x[3200:]).detach(), y[3200:]
        loss, right = cross_entropy(scores, labels), (scores.argmax(1) == labels).sum()
        epochs.append([epoch, *schedule.get_last_lr(), loss, right, len(labels)])
    return pytest.approx(np.array(epochs, float), abs=2e-5)


def assert_read_ahead(printed):
    """Without read-ahead, a batch takes a request to each of the two workers."""
    batches, requests = re.search(r"read (\d+) batches in (\d+) requests", printed).groups()
    assert 0 < int(requests) < int(batches)
