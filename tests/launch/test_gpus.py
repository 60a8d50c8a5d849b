"""`launch` and the training helpers with NCCL, where there are GPUs."""

import pytest
import torch

import dask_torch_data as dtd
from tests.support import local_cluster, run_python

HIDDEN_FROM_THE_SUITE = "import os; del os.environ['CUDA_VISIBLE_DEVICES']"


def average_without_a_current_device():
    import torch.distributed as dist

    rank, own = dist.get_rank(), torch.device("cuda", torch.cuda.current_device())
    torch.cuda.set_device(0)  # as in a script that only moves its model
    layer = torch.nn.Linear(1, 1, bias=False, device=own)
    torch.nn.init.constant_(layer.weight, rank)
    dtd.training.average_parameters(layer)
    loss = dtd.training.reduce_dict({"loss": torch.tensor(float(rank), device=own)})["loss"]
    assert loss.device == own and dist.get_backend() == "nccl"
    return str(torch.cuda.get_device_properties(own).uuid), layer.weight.item(), loss.item()


def with_more_workers_than_gpus():
    if not (gpus := torch.cuda.device_count()):
        return print("no GPU")
    with local_cluster(gpus + 1) as cluster:
        results = dtd.launch(average_without_a_current_device, client=cluster)
    uuids, weights, losses = zip(*results, strict=True)
    assert len(set(uuids)) == len(results) == gpus
    assert [*weights, *losses] == pytest.approx([(gpus - 1) / 2] * 2 * gpus)


@pytest.mark.slow
@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="this torch has no CUDA")
def test_each_gpu_gets_one_rank():
    code = f"{HIDDEN_FROM_THE_SUITE}; import {__name__} as here; here.with_more_workers_than_gpus()"
    if run_python("-c", code).stdout == "no GPU\n":
        pytest.skip("there is no GPU")
