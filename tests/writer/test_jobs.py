"""Whole jobs. Under torchrun the ranks have no process group, and under `launch` they have one."""

from pathlib import Path

import dask.array as da
import pytest
import torch

import dask_torch_data as dtd
from tests.support import torchrun

pytestmark = pytest.mark.slow

ROWS = 31
SCRIPT = Path(__file__).with_name("predict.py")


@pytest.mark.parametrize("launcher", ["torchrun", "launch"])
def test_every_rank_gets_the_whole_result_and_the_name_outlives_them(client, tmp_path, launcher):
    dtd.publish("numbers", da.arange(ROWS, chunks=7))
    if launcher == "torchrun":
        torchrun(SCRIPT, tmp_path, scheduler=client.scheduler.address)
    else:
        dtd.launch(SCRIPT, args=[str(tmp_path)], world_size=2, timeout=150)
    assert [torch.load(tmp_path / rank) for rank in "01"] == [list(range(0, 2 * ROWS, 2))] * 2

    order = list(dtd.DaskDistributedSampler(range(ROWS)))
    writers = dtd.named_array("ranks").compute()[order].tolist()
    assert writers[1:] == [place % 2 for place in range(1, ROWS)]
    assert writers[0] in (0, 1)  # which both wrote, to pad the epoch
