"""A whole job under `launch`: with NCCL on a GPU each, or with gloo."""

import numpy as np
import pytest
import torch

import dask_torch_data as dtd
from tests.support import local_cluster

pytestmark = pytest.mark.slow


def train_and_predict(kind):
    import torch.distributed as dist

    rank, is_gpu = dist.get_rank(), kind == "cuda"
    own = torch.device("cuda", torch.cuda.current_device()) if is_gpu else torch.device("cpu")
    layer = torch.nn.Linear(1, 1, bias=False, device=own)
    torch.nn.init.zeros_(layer.weight)
    model = torch.nn.parallel.DistributedDataParallel(layer)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    with dtd.DaskDataset("x", with_index=True) as dataset:
        loader = dtd.DaskDataLoader(dataset, 8, shuffle=True, device=own)
        for _ in range(20):
            for x, _ in loader:
                optimizer.zero_grad()
                (model(x) - 3 * x).square().mean().backward()
                optimizer.step()
        with dtd.Writer("scores", like=dataset) as writer, torch.no_grad():
            for x, index in dtd.DaskDataLoader(dataset, 8, device=own):
                writer.write(index, layer(x))

    if is_gpu:
        torch.cuda.set_device(0)  # as in a script that only moves its model
    torch.nn.init.constant_(layer.weight, rank)
    dtd.training.average_parameters(layer)
    loss = dtd.training.reduce_dict({"loss": torch.tensor(float(rank), device=own)})["loss"]
    assert loss.device == own and dist.get_backend() == ("nccl" if is_gpu else "gloo")
    place = str(torch.cuda.get_device_properties(own).uuid) if is_gpu else rank
    return place, layer.weight.item(), loss.item()


def test_each_device_gets_one_rank_which_trains_and_writes(device):
    """With GPUs there is a worker too many, and the backend is left to `launch`."""
    is_gpu, x = device.type == "cuda", np.linspace(0.5, 1, 128, dtype="float32")[:, None]
    ranks = torch.cuda.device_count() if is_gpu else 2
    with local_cluster(ranks + is_gpu) as cluster, cluster.get_client():
        dtd.publish("x", x)
        backend = None if is_gpu else "gloo"
        results = dtd.launch(train_and_predict, args=[device.type], backend=backend)
        np.testing.assert_allclose(dtd.named_array("scores").compute(), 3 * x, rtol=1e-2)
    places, weights, losses = zip(*results, strict=True)
    assert len(set(places)) == len(results) == ranks
    assert [*weights, *losses] == pytest.approx([(ranks - 1) / 2] * 2 * ranks)
