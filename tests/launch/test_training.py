"""Launched ranks that read published names."""

import json

import dask.array as da
import numpy as np
import psutil
import pytest
import torch
from distributed import Client

import dask_torch_data as dtd
from tests.launch.support import worker_pids
from tests.support import local_cluster, wait_until

pytestmark = pytest.mark.slow

ROWS, BATCH, EPOCHS = 24, 2, 2


def test_restarts_resume_from_a_checkpoint_after_an_error_and_a_lost_worker(
    tmp_path, threads, capsys
):
    def train(folder):
        """The "model" is the list of all ranks' rows, in the order of training."""
        import os
        import time

        import torch.distributed as dist

        attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), dist.get_rank()
        dataset = dtd.DaskDataset("data", "labels")
        sampler = dtd.DaskDistributedSampler(dataset, seed=5)
        loader = torch.utils.data.DataLoader(dataset, BATCH, sampler=sampler, num_workers=2)
        checkpoint = folder / "checkpoint.json"
        seen = []
        if checkpoint.exists():
            seen, state = json.loads(checkpoint.read_text())
            sampler.load_state_dict(state)
        first_row = len(seen)
        for epoch in range(sampler.epoch, EPOCHS):
            sampler.set_epoch(epoch)
            for step, (data, labels) in enumerate(loader, start=1):
                assert data[:, 0].tolist() == (3 * labels).tolist()
                batches = [torch.empty_like(labels) for _ in range(dist.get_world_size())]
                dist.all_gather(batches, labels)
                seen += torch.stack(batches, dim=1).flatten().tolist()
                if rank == 0:
                    checkpoint.write_text(json.dumps([seen, sampler.state_dict(step * BATCH)]))
                dist.barrier()
                if (attempt, rank, len(seen)) == (0, 1, 8):
                    raise ArithmeticError("a bad step")
                if (attempt, rank, len(seen)) == (1, 1, ROWS + 12):
                    (folder / "strike").touch()
                    time.sleep(600)
        return attempt, first_row, seen

    with local_cluster() as cluster, Client(cluster) as client:
        dtd.publish("data", da.arange(3 * ROWS, chunks=9).reshape(ROWS, 3))
        dtd.publish("labels", da.arange(ROWS, chunks=5))
        done = threads.submit(dtd.launch, train, args=[tmp_path], max_restarts=2, timeout=150)
        wait_until(lambda: (tmp_path / "strike").exists() or done.done(), timeout=150)
        victim, pid = min(worker_pids(client).items())  # rank 0's, which also has the store
        assert client.has_what()[victim]
        psutil.Process(pid).kill()
        results = done.result()

    reference = torch.utils.data.DistributedSampler(range(ROWS), 1, 0, seed=5)
    expected = []
    for epoch in range(EPOCHS):
        reference.set_epoch(epoch)
        expected += reference
    assert results == [(2, ROWS + 12, expected)] * 2
    notices = [line for line in capsys.readouterr().err.splitlines() if line.startswith("[launch]")]
    assert len(notices) == 2
    assert "Restart 1 of 2: Rank 1" in notices[0] and "ArithmeticError: a bad step" in notices[0]
    assert f"Restart 2 of 2: Rank 0 was lost with its Dask worker {victim}" in notices[1]


def test_a_dataset_is_an_argument_like_any_other(client):
    def read(dataset):
        return dataset[[7, 2]][0].tolist()

    with dtd.DaskDataset(da.from_array(np.arange(10) ** 2, chunks=3)) as dataset:
        assert dtd.launch(read, args=[dataset], world_size=1, timeout=100) == [[49, 4]]
