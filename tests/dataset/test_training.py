import json
import re
import sys

import psutil
import pytest

import dask_torch_data as dtd
from tests.support import ROOT, torchrun
from tests.support.pairs import X, Y

pytestmark = pytest.mark.slow

SCRIPT = """
import json, sys
import dask_torch_data as dtd, numpy as np, torch, torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

def train(dataset, sampler, workers):
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(6, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for x, y in DataLoader(dataset, 96, sampler=sampler, num_workers=workers):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x.sin()), y % 3).backward()
            optimizer.step()
    return b"".join(p.detach().numpy().tobytes() for p in model.parameters()).hex()

ours = dtd.DaskDataset("data", "labels")
sampler = dtd.DaskDistributedSampler(ours)  # before the process group
dist.init_process_group("gloo")
theirs = TensorDataset(torch.arange(3999 * 6.0).reshape(-1, 6), torch.arange(3999))
weights = [train(theirs, DistributedSampler(theirs), 0)]
weights += [train(ours, sampler, workers) for workers in (0, 2)]
with open(f"{sys.argv[1]}/{dist.get_rank()}.json", "w") as file:
    json.dump([weights, len(sampler)], file)
dist.destroy_process_group()
"""


def test_ddp_ends_with_the_weights_of_a_tensor_dataset_bit_for_bit(client, tmp_path):
    dtd.publish("data", X[:3999])
    dtd.publish("labels", Y[:3999])
    (tmp_path / "train.py").write_text(SCRIPT)
    torchrun(tmp_path / "train.py", tmp_path, scheduler=client.scheduler.address)
    results = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    expected = results[0][0][0]
    assert results == [[[expected] * 3, 2000]] * 2


def test_the_demo_learns_the_digits_and_leaves_no_process():
    demo = psutil.Popen([sys.executable, ROOT / "examples/demo.py"], stdout=-1, text=True)
    output, started = "", set()
    for line in demo.stdout:
        output += line
        if line.startswith("epoch  1"):
            started = set(demo.children(recursive=True))
    assert demo.wait() == 0
    assert float(re.search(r"held-out accuracy ([\d.]+)%", output)[1]) > 95
    assert "rows per second" in output
    assert len(started) >= 5
    alive = psutil.wait_procs(started, timeout=10)[1]
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
