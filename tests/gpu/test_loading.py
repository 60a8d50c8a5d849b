"""Batches reach a device whole, however far that lags behind."""

import collections
import contextlib

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import dask_torch_data as dtd
from tests.loader.support import ROWS, X, Y, labels_of
from tests.loader.test_device import OPTIONS, assert_all_on, in_containers, make

with_each_way = pytest.mark.parametrize("options", OPTIONS, ids=str)


def on_the_cpu(batches):
    return ([one.cpu() for one in batch] for batch in batches)


@with_each_way
def test_containers_arrive_on_the_device(device, options):
    for batch in make(ROWS // 2, device=device, after_collate=in_containers, **options):
        assert_all_on(device.type, batch)


@with_each_way
def test_a_batch_may_be_dropped_before_the_device_has_read_it(device, options, client):
    module, kept = torch.get_device_module(device), []
    dtd.publish({"x": X, "y": Y})
    with dtd.DaskDataset("x", "y") as dataset, module.stream(module.Stream()):
        loader = dtd.DaskDataLoader(dataset, 10, shuffle=True, device=device, **options)
        for _ in range(2):  # the second epoch may come from the host's cache
            for batch in loader:
                if device.type == "cuda":
                    torch.cuda._sleep(10**7)
                kept.append([one.clone() for one in batch])
    module.synchronize()
    assert sorted(labels_of(on_the_cpu(kept))) == Y.repeat(2).tolist()


@with_each_way
def test_the_devices_memory_does_not_grow_with_the_epochs(device, options):
    loader, reserved = make(device=device, **options), []
    for _ in range(6):
        last = collections.deque(loader, maxlen=1)
        assert labels_of(on_the_cpu(last)) == Y[-10:].tolist()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[1]


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("kind", [DataLoader, dtd.DaskDataLoader])
def test_both_loaders_pin(device, kind, num_workers):
    dataset = dtd.DaskDataset({"x": X, "y": Y})
    sampler = dtd.DaskDistributedSampler(dataset, shuffle=False)
    batches = list(kind(dataset, 50, sampler=sampler, pin_memory=True, num_workers=num_workers))
    assert labels_of((one["x"], one["y"]) for one in batches) == Y.tolist()
    assert all(one["x"].is_pinned() for one in batches) or device.type == "cpu"


@with_each_way
def test_a_graph_is_captured_while_the_loader_runs_ahead(device, options):
    def step():
        total.add_(static.sum(dtype=torch.float64))

    static = torch.zeros(10, 3, device=device)
    total = torch.zeros((), dtype=torch.float64, device=device)
    step()  # a kernel is loaded at its first use, which a capture forbids
    replay = None
    for x, _ in make(device=device, **options):
        if replay is None:
            graph = torch.cuda.CUDAGraph() if device.type == "cuda" else None
            with torch.cuda.graph(graph) if graph else contextlib.nullcontext():
                step()
            replay = graph.replay if graph else step
        static.copy_(x)
        replay()
    assert total.item() == X.sum(dtype="float64")


def test_threads_compute_on_the_device_under_the_callers_autocast(device):
    def project(batch):
        return batch[0].to(device) @ torch.eye(3, device=device)

    with torch.autocast(device.type, torch.float16):
        batches = list(make(threads=2, after_collate=project, device=device))
    assert {(one.dtype, one.device.type) for one in batches} == {(torch.float16, device.type)}
    np.testing.assert_array_equal(torch.cat(batches).cpu(), X)


def test_indices_and_weights_may_be_on_the_device(device):
    dataset = dtd.DaskDataset(X, Y)
    assert dataset[torch.tensor([7, 2], device=device)][1].tolist() == [7, 2]
    weights = (torch.arange(ROWS, device=device) < 3).float()
    loader = dtd.DaskDataLoader(dataset, 100, shuffle=True, weights=weights)
    assert set(labels_of(loader)) == {0, 1, 2}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_writer_takes_tensors_that_the_device_fills_again(device, dtype):
    dataset = dtd.DaskDataset(Y % 100, with_index=True)
    out = torch.empty(10, dtype=dtype, device=device)
    with dtd.Writer(like=dataset) as writer:
        for values, index in dtd.DaskDataLoader(dataset, 10, shuffle=True, device=device):
            writer.write(index, out.copy_(2 * values))
    np.testing.assert_array_equal(writer.result.compute(), 2 * (Y % 100))
