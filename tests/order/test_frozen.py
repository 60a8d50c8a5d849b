"""Saved states point into these orders. If a test here fails, fix the code, never the numbers."""

import numpy as np
import pytest

from dask_torch_data._order.blocks import Blocks, Layout
from dask_torch_data._order.hashing import digest
from dask_torch_data._order.modes import Sequential, Stateless, TorchShuffle
from dask_torch_data._order.weighted import Weighted

SIZES = np.arange(60) * 37 % 501

MODES = {
    "sequential": Sequential(1000),
    "shuffled": TorchShuffle(1000),
    "stateless, last table": Stateless(2**14),
    "stateless, first network": Stateless(2**14 + 1),
    "stateless, huge": Stateless(10**10),
    "weighted": Weighted(np.arange(1000) % 7 / 10, 5000),
    "block, sliding pool": Blocks(Layout(SIZES, SIZES * 8), 40_000),
    "block, all in the pool": Blocks(Layout(SIZES, SIZES * 8), 2**30),
}

# The first rows for seed 7 and epoch 3, and a digest of the first 20,000.
FROZEN = {
    "sequential": ([0, 1, 2, 3, 4], "ca7275cd17a6d29d"),
    "shuffled": ([937, 859, 548, 487, 148], "4b2814ae360b68a0"),
    "stateless, last table": ([11582, 5339, 10543, 8440, 13586], "0f99b37d358cbc60"),
    "stateless, first network": ([9362, 15603, 2460, 4202, 15250], "b35aa1817bbe02e3"),
    "stateless, huge": ([3547679061, 3492618794, 2667836514], "03315447264c3cda"),
    "weighted": ([718, 419, 797, 571, 293], "e46652ee18877193"),
    "block, sliding pool": ([146, 7900, 6169, 9801, 6295], "42944510f0db4676"),
    "block, all in the pool": ([12581, 6651, 10517, 7422, 10381], "5abe2e047b2e44fe"),
}


@pytest.mark.parametrize("name", MODES)
def test_the_order_never_changes(name):
    first, fingerprint = FROZEN[name]
    rows = MODES[name].order(7, 3)(np.arange(min(MODES[name].size, 20_000)))
    assert rows[: len(first)].tolist() == first
    assert digest(rows) == fingerprint


def test_what_a_state_records_of_a_mode_never_changes():
    assert MODES["weighted"].facts == {"epoch_size": 5000, "weights": "795065f3aa374e9a"}
    assert MODES["block, sliding pool"].facts == {"pool_bytes": 40000, "layout": "fb7498c96aa437a8"}
