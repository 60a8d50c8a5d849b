"""Users have checkpoints like these. If a test here fails, fix the code, never the file.

The code that first wrote each version saved its states in epoch 3, and gave the rows that follow.
"""

import json
from itertools import islice
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
import zarr
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler

import dask_torch_data as dtd
from tests.sampling.helpers import MODES, rows_of, samplers

FROZEN = json.loads(Path(__file__).with_name("states_v1.json").read_text())


def on_demand(*sources):
    return dtd.DaskDataset(*sources, persist=False)


def rows(count=120):
    return on_demand(da.arange(count, chunks=3, dtype="int64"))


def series():
    """Windows that cross into the next of many small chunks."""
    return on_demand(dtd.windows(da.arange(160, chunks=4, dtype="int64"), 3))


def field(height, width):
    """Windows that cross chunks on both axes."""
    values = da.zeros((height, width), chunks=4, dtype="int64")
    return on_demand(dtd.windows(values, (3, 3), stride=2))


def block(dataset, pool_bytes, **options):
    options.update(shuffle="block", seed=7, pool_bytes=pool_bytes)
    return dtd.DaskDistributedSampler(dataset, **options)


def weighted_block(dataset, pool_bytes, **options):
    return block(dataset, pool_bytes, weights=np.arange(len(dataset)) % 3, **options)


def mixture(**options):
    dataset = dtd.concat([dtd.DaskDataset(np.arange(count)) for count in (30, 7, 12)])
    return dtd.DaskDistributedSampler(dataset, seed=7, proportions=[3, 2, 1], **options)


MIXTURES = {
    "mixture": mixture,
    "mixture, in order": lambda: mixture(shuffle=False),
    "mixture, epoch_size": lambda: mixture(shuffle="stateless", epoch_size=70),
}
BLOCK_ORDERS = {
    "block, rows": lambda: block(rows(), 200),
    "block, rows, default pool": lambda: block(rows(), None),
    "block, rows, epoch_size": lambda: block(rows(), 200, epoch_size=70),
    "block, rows, weights": lambda: weighted_block(rows(), 200),
    "block, rows, subset": lambda: block(rows().subset(np.arange(120) * 7 % 120), 200),
    "block, series": lambda: block(series(), 800),
    "block, series, slice": lambda: block(series().subset(slice(9, 130)), 800),
    "block, series, epoch_size": lambda: block(series(), 800, epoch_size=158),
    "block, series, weights": lambda: weighted_block(series(), 800, epoch_size=90),
    "block, field whose slabs fit": lambda: block(field(128, 8), 5000),
    "block, field whose slabs do not fit": lambda: block(field(16, 48), 5000),
    "block, field, epoch_size": lambda: block(field(128, 8), 5000, epoch_size=189),
    "block, field, weights": lambda: weighted_block(field(16, 48), 5000),
    "block, joined rows": lambda: block(rows(60) + rows(45).subset(np.arange(45)[::-2]), 200),
    "block, joined series": lambda: block(series().subset(slice(70)) + series(), 800),
    "block, joined fields": lambda: block(field(32, 12) + field(16, 48), 5000),
    "block, joined series, weights": lambda: weighted_block(series() + series(), 800),
    "block, mixture": lambda: block(series() + rows(), 1600, proportions=[2, 1], epoch_size=90),
}


def loader(batch_size=4, **options):
    return dtd.DaskDataLoader(dtd.DaskDataset(np.arange(22)), batch_size, **options)


def shuffled():
    return loader(shuffle=True, seed=7)


def on_rank(rank, ranks):
    return loader(2, sampler=dtd.DaskDistributedSampler(range(22), ranks, rank, seed=7))


def seeded():
    return RandomSampler(range(22), generator=torch.Generator().manual_seed(7))


def torchs(rank=0, ranks=1):
    return DistributedSampler(range(22), ranks, rank, seed=7)


class Uneven:
    """A batch sampler with no length, whose batches differ in size."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        order = (np.arange(22) * 5 + self.epoch) % 22
        return (batch.tolist() for batch in np.split(order, [3, 4, 9, 11, 18]))


LOADERS = {
    "loader, not begun": shuffled,
    "loader, mid-epoch": shuffled,
    "loader, at the last batch": shuffled,
    "loader, after the epoch": shuffled,
    "loader, in order": loader,
    "loader, drop_last": lambda: loader(shuffle=True, seed=7, drop_last=True),
    "loader, rank 0 of 3": lambda: on_rank(0, 3),
    "loader, rank 2 of 3": lambda: on_rank(2, 3),
    "loader, from 3 ranks to rank 1 of 2": lambda: on_rank(1, 2),
    "loader, torch's sampler": lambda: loader(sampler=torchs()),
    "loader, torch's sampler, after the epoch": lambda: loader(sampler=torchs()),
    "loader, torch's sampler on rank 1 of 2": lambda: loader(2, sampler=torchs(1, 2)),
    "loader, sampler with a generator": lambda: loader(sampler=seeded()),
    "loader, torch's batch sampler": lambda: loader(
        1, batch_sampler=BatchSampler(torchs(), 5, True)
    ),
    "loader, own batch sampler": lambda: loader(1, batch_sampler=Uneven()),
    "loader, own batch sampler, after the epoch": lambda: loader(1, batch_sampler=Uneven()),
}


@pytest.mark.parametrize("name", [*MODES, "prefetch"])
def test_a_version_1_state_resumes(name):
    if name == "prefetch":
        sampler = dtd.PrefetchSampler(DistributedSampler(range(20), 1, 0, seed=7), range(20))
    else:
        sampler = samplers(name, 20, seed=7)()
    sampler.load_state_dict(FROZEN[name]["state"])
    sampler.load_state_dict(sampler.state_dict())
    assert (sampler.epoch, list(sampler)) == (3, FROZEN[name]["rest"])


@pytest.mark.parametrize("name", MIXTURES)
def test_a_mixture_resumes_and_its_members_go_on_in_the_next_epoch(name):
    sampler = MIXTURES[name]()
    sampler.load_state_dict(FROZEN[name]["state"])
    assert (sampler.epoch, list(sampler)) == (3, FROZEN[name]["rest"])
    sampler.set_epoch(4)
    assert list(sampler) == FROZEN[name]["next"]


@pytest.mark.parametrize("name", BLOCK_ORDERS)
def test_a_block_order_finishes_its_epoch_as_it_began_it(name):
    sampler, saved_again = BLOCK_ORDERS[name](), BLOCK_ORDERS[name]()
    sampler.load_state_dict(FROZEN[name]["state"])
    assert (sampler.epoch, list(sampler)) == (3, FROZEN[name]["rest"])
    saved_again.load_state_dict(sampler.state_dict(consumed=5))
    assert list(saved_again) == FROZEN[name]["rest"][5:]


@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_resumes_and_goes_on_to_the_next_epoch(name):
    """After the epoch, the rest is all of epoch 4."""
    resumed = LOADERS[name]()
    resumed.load_state_dict(FROZEN[name]["state"])
    assert [rows_of([batch]) for batch in resumed] == FROZEN[name]["rest"]
    assert [rows_of([batch]) for batch in resumed] == FROZEN[name]["next"]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_version_1_state_in_a_distributed_checkpoint_resumes_once_converted(tmp_path):
    frozen, resumed = FROZEN["loader, mid-epoch"], shuffled()
    dcp.save({"loader": frozen["state"]}, checkpoint_id=tmp_path / "saved")
    dcp_to_torch_save(tmp_path / "saved", tmp_path / "converted.pt")
    resumed.load_state_dict(torch.load(tmp_path / "converted.pt")["loader"])
    assert [rows_of([batch]) for batch in resumed] == frozen["rest"]


FROZEN_2 = json.loads(Path(__file__).with_name("states_v2.json").read_text())


def named(shuffle=True, **shares):
    dataset = dtd.concat({name: rows({"a": 60, "b": 7, "c": 45}[name]) for name in shares})
    options = {"pool_bytes": 400} if shuffle == "block" else {}
    return dtd.DaskDistributedSampler(
        dataset, shuffle=shuffle, seed=7, proportions=shares, epoch_size=50, **options
    )


# Their states were saved with a=1 and b=1, after a start with a=3 and c=1.
NAMED = {
    "named": lambda: named(a=1, b=1),
    "named, one put back": lambda: named(c=2, b=1, a=1),
    "named, block": lambda: named("block", a=1, b=1),
    "named, block, one put back": lambda: named("block", c=2, b=1, a=1),
}


def budgeted(ranks=1, **shares):
    members = {name: np.arange(20_000) + 10**5 * "abc".index(name) for name in shares or "abc"}
    dataset = dtd.concat({name: dtd.DaskDataset(values) for name, values in members.items()})
    options = {"max_tokens": 900, "lengths": np.arange(len(dataset)) ** 2 % 101}
    options.update(proportions=shares or None, num_replicas=ranks, rank=ranks - 1)
    return dtd.DaskDataLoader(dataset, shuffle="stateless", seed=7, **options)


# Their states were saved on one rank, in the second window. The file has the next three batches.
BUDGETED = {
    "max_tokens": budgeted,
    "max_tokens, on three ranks": lambda: budgeted(3),
    "max_tokens, with one more member": lambda: budgeted(a=1, b=1, c=1),
}
MAKERS = {**LOADERS, **MIXTURES, **BLOCK_ORDERS, **NAMED, **BUDGETED}


@pytest.mark.filterwarnings("ignore:.*re-read")
@pytest.mark.parametrize("name", FROZEN_2)
def test_a_version_2_state_resumes(name):
    resumed = MAKERS[name]()
    resumed.load_state_dict(FROZEN_2[name]["state"])
    if name in BUDGETED:
        resumed = [rows_of([batch]) for batch in islice(resumed, 3)]
    assert (rows_of(resumed) if name in LOADERS else list(resumed)) == FROZEN_2[name]["rest"]


def test_a_loader_resumes_a_sampler_that_drew_from_the_global_generator():
    resumed = loader(sampler=RandomSampler(range(22)))
    resumed.load_state_dict(FROZEN["loader, global generator"]["state"])
    assert [rows_of([batch]) for batch in resumed] == FROZEN["loader, global generator"]["rest"]


@pytest.mark.parametrize(
    ("size", "layout", "following"),
    [
        (None, "5362ea2894fa61bc", [107, 412, 406, 143, 62, 377, 467, 175]),
        ((2, 2), "1cb93522ffe29c31", [308, 231, 51, 912, 132, 441, 646, 869]),
    ],
)
def test_a_state_of_version_1_resumes_over_chunks_that_are_now_joined(
    tmp_path, size, layout, following
):
    stored = zarr.create_array(tmp_path, data=np.zeros((480, 4, 4)), chunks=(20, 4, 4))
    array = da.from_zarr(stored).rechunk({0: 5})
    sources = [dtd.windows(array, size, stride=(1, 2))] if size else [array, np.arange(480)]
    dataset = dtd.DaskDataset(*sources, persist=False)
    assert len(dataset._reader.rows.on_demand.keys) == 24
    sampler = dtd.DaskDistributedSampler(dataset, shuffle="block", seed=1)
    order = {"mode": "block", "rows": len(dataset), "seed": 1, "pool_bytes": 16000}
    sampler.load_state_dict({"version": 1, **order, "layout": layout, "epoch": 0, "position": 100})
    assert list(sampler)[:8] == following
