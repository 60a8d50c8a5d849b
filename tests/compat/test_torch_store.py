"""Fails when torch changes how we get at a process group's store and time-out."""

import datetime

import torch.distributed as dist

from dask_torch_data._compat import torch
from tests.support.processes import in_a_fork


def test_the_store_and_the_time_out_are_found():
    def look():
        store, timeout = dist.HashStore(), datetime.timedelta(seconds=77)
        dist.init_process_group("gloo", store=store, rank=0, world_size=1, timeout=timeout)
        keys = store.num_keys()
        torch.job_store().set("key", "value")
        assert store.num_keys() == keys + 1
        assert torch.job_timeout() == 77

    in_a_fork(look)
