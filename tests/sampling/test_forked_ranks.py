"""OpenMP's threads do not survive a fork, and a child that needs them waits for ever.

The other tests give torch one thread, so these start a Python of their own with two.
"""

import pytest

from tests.support import run_python

SCRIPT = """
import multiprocessing, sys
import numpy as np, torch
from torch.utils.data import DataLoader
import dask_torch_data as dtd
from dask_torch_data._order.modes import TorchShuffle

SIZES = TorchShuffle._LARGEST_SERIAL, 100_000
datasets = [dtd.DaskDataset(np.arange(size)) for size in SIZES]

def check(loaders):
    assert tuple(sum(len(rows) for (rows,) in loader) for loader in loaders) == SIZES

def stock():
    check(DataLoader(one, 1000, sampler=dtd.DaskDistributedSampler(one)) for one in datasets)

def ours():
    check(dtd.DaskDataLoader(one, 1000, shuffle=True) for one in datasets)

def compute():
    assert torch.get_num_threads() == 2 and torch.ones(100_000).sum() == 100_000

in_parent, in_child = (globals()[name] for name in sys.argv[1:])
torch.set_num_threads(2)
in_parent()
child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
child.start()
child.join(60)
print(child.exitcode)
"""


@pytest.mark.parametrize("loader", ["stock", "ours"])
def test_a_rank_shuffles_after_its_parent_has_used_torchs_threads(loader):
    assert run_python("-c", SCRIPT, "compute", loader).stdout == "0\n"


@pytest.mark.parametrize("loader", ["stock", "ours"])
def test_a_rank_can_use_torchs_threads_after_its_parent_has_shuffled(loader):
    assert run_python("-c", SCRIPT, loader, "compute").stdout == "0\n"
