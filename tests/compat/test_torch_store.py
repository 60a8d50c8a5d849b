"""Fails when torch changes how the rank check gets at the store of a process group."""

import torch.distributed as dist

import dask_torch_data as dtd
from tests.support.processes import in_a_fork


def test_a_sampler_leaves_its_description_in_the_store_of_the_process_group():
    def iterate():
        dist.init_process_group("gloo", store=(store := dist.HashStore()), rank=0, world_size=1)
        keys = store.num_keys()
        dist.distributed_c10d._get_default_store().set("key", "value")
        assert store.num_keys() == keys + 1
        next(iter(dtd.DaskDistributedSampler(range(10), num_replicas=2, rank=0)))
        assert store.num_keys() == keys + 2

    in_a_fork(iterate)
