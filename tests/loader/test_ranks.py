import json
import runpy

import dask.array as da
import numpy as np
import pytest
from torch.utils.data import DistributedSampler

import dask_torch_data as dtd
from tests.loader import long_run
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


@pytest.mark.slow
@pytest.mark.timeout(330)  # two jobs, each with a limit of its own
def test_a_budgeted_mixture_with_bad_rows_resumes_on_more_ranks_with_another_member(tmp_path):
    script, seen = ROOT / "tests/loader/long_run.py", []
    runs = [(2, {"web": 2, "code": 1}, 15), (3, {"books": 1, "web": 3, "code": 1}, 0)]
    for count, shares, steps in runs:
        torchrun(script, tmp_path, json.dumps(shares), steps, ranks=count)
        own = [json.loads((tmp_path / f"{count}-{rank}.json").read_text()) for rank in range(count)]
        assert len({len(rank["batches"]) for rank in own}) == 1
        seen += own
    batches = [np.array(batch) for rank in seen for batch in rank["batches"]]
    assert all(len(batch) * (batch**2 % 97).max() <= 400 for batch in batches)
    rows, errors = np.concatenate(batches), sum(len(rank["errors"]) for rank in seen)
    assert len(rows) == 600
    assert set(rows) & set(long_run.MEMBERS["books"])
    assert not set(rows) & set(long_run.BAD)
    assert 0 < errors >= len(rows) - len(set(rows))  # only a replacement comes twice
