"""Users have checkpoints like these. If a test here fails, fix the code, never the file."""

import json
from pathlib import Path

import pytest
from torch.utils.data import DistributedSampler

import dask_torch_data as dtd
from tests.sampling.helpers import MODES, samplers

FROZEN = json.loads(Path(__file__).with_name("states_v1.json").read_text())


@pytest.mark.parametrize("name", [*MODES, "prefetch"])
def test_a_version_1_state_resumes(name):
    if name == "prefetch":
        sampler = dtd.PrefetchSampler(DistributedSampler(range(20), 1, 0, seed=7), range(20))
    else:
        sampler = samplers(name, 20, seed=7)()
    sampler.load_state_dict(FROZEN[name]["state"])
    assert sampler.state_dict() == FROZEN[name]["state"]
    assert (sampler.epoch, list(sampler)) == (3, FROZEN[name]["rest"])
