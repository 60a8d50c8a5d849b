import json
import runpy

import dask.array as da
import pytest
from torch.utils.data import DistributedSampler

import dask_torch_data as dtd
from tests.support import ROOT, torchrun

ROWS, SCRIPT = 96, ROOT / "tests/loader/ranks.py"


@pytest.mark.slow
def test_a_job_under_torchrun_resumes_under_launch_on_more_ranks(client, tmp_path):
    dtd.publish("rows", da.arange(ROWS, chunks=10))
    epochs = json.loads(torchrun(SCRIPT, tmp_path, scheduler=client.scheduler.address).stdout)
    sampler = DistributedSampler(range(ROWS), 1, 0)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        assert [row for row, _ in epochs[epoch]] == list(sampler)
    assert len({noise for rows in epochs for _, noise in rows}) == 2 * ROWS

    train = runpy.run_path(SCRIPT)["train"]
    resumed = dtd.launch(train, args=[tmp_path], world_size=3)
    assert resumed == [[epochs[1][2 * 3 * 4 :]]] * 3
