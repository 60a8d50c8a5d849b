import numpy as np
import pytest

import dask_torch_data as dtd
from dask_torch_data._samplers import options as sampler_options

ONES = np.ones(4)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_replicas": 2, "rank": 2}, ValueError, r"\[0, 1\] for num_replicas=2, but it is 2"),
        ({"num_replicas": 2, "rank": -1}, ValueError, "rank must be at least 0"),
        ({"num_replicas": 0}, ValueError, "num_replicas must be at least 1"),
        ({"num_replicas": True}, TypeError, "num_replicas must be an integer"),
        ({"seed": 1.5}, TypeError, "seed must be an integer, but it is 1.5"),
        ({"shuffle": "blocks"}, ValueError, "'stateless' or 'block', but it is 'blocks'"),
        ({"drop_last": True, "pad": False}, ValueError, "only one of them"),
        ({"pool_bytes": 100}, ValueError, "only to shuffle='block'"),
        ({"shuffle": "block", "pool_bytes": "lots"}, ValueError, "must be a size"),
        ({"shuffle": "block", "pool_bytes": 0}, ValueError, "pool_bytes must be at least 1"),
        ({"epoch_size": 5}, ValueError, "epoch_size=5 and the dataset has 4 rows"),
        ({"proportions": [1]}, ValueError, r"0 members.*concat\(datasets\)"),
        ({"weights": ONES, "epoch_size": 0}, ValueError, "epoch_size must be at least 1"),
        ({"weights": ONES, "shuffle": False}, ValueError, "either shuffle or weights"),
        ({"weights": ONES, "shuffle": "stateless"}, ValueError, "either shuffle or weights"),
        ({"weights": ONES, "proportions": [1]}, ValueError, "Leave out proportions"),
        ({"weights": [1, -2, 1, 1]}, ValueError, "row 1 has -2"),
        ({"weights": [1, 1, np.nan, 1]}, ValueError, "row 2 has nan"),
        ({"weights": [1, 1, 1, np.inf]}, ValueError, "row 3 has inf"),
        ({"weights": 0 * ONES}, ValueError, "all weights are zero"),
        ({"weights": ONES[:3]}, ValueError, r"shape is \(3,\) and the dataset has 4 rows"),
        ({"weights": ONES[:, None]}, ValueError, r"\(4, 1\)"),
        ({"weights": ONES * 1j}, TypeError, "real numbers"),
    ],
)
def test_bad_options_are_refused_at_construction(options, error, message):
    with pytest.raises(error, match=message):
        dtd.DaskDistributedSampler(range(4), **options)


@pytest.mark.parametrize("dataset", ["name", iter(())])
def test_the_dataset_must_be_one(dataset):
    with pytest.raises(TypeError, match=r"DaskDataset\(name\)"):
        dtd.DaskDistributedSampler(dataset)
    with pytest.raises(TypeError, match=r"PrefetchSampler\(sampler, dataset\)"):
        dtd.PrefetchSampler(range(3), dataset)


def test_an_epoch_is_an_integer():
    sampler = dtd.DaskDistributedSampler(range(4))
    sampler.set_epoch(np.int32(3))
    with pytest.raises(TypeError, match="epoch must be an integer"):
        sampler.set_epoch(0.5)
    assert sampler.epoch == 3


def test_a_rank_without_a_size_is_checked_when_used():
    sampler = dtd.DaskDistributedSampler(range(4), rank=1)
    assert "rank not known yet" in repr(sampler)
    with pytest.raises(ValueError, match="Pass both rank and num_replicas"):
        len(sampler)


@pytest.mark.parametrize("rank", ["2", "-1", "first"])
def test_a_bad_rank_in_the_environment_is_named(monkeypatch, rank):
    monkeypatch.setenv("RANK", rank)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match=f"RANK='{rank}' and WORLD_SIZE='2'"):
        list(dtd.DaskDistributedSampler(range(4)))


def test_a_permutation_that_cannot_fit_is_refused_at_once():
    with pytest.raises(ValueError, match=r"10,000,000,000,000 rows .* shuffle='stateless'"):
        dtd.DaskDistributedSampler(range(10**13))


def test_every_rank_on_the_machine_needs_its_own_permutation(monkeypatch):
    monkeypatch.setattr(sampler_options, "MEMORY_LIMIT", 10**6)
    assert len(dtd.DaskDistributedSampler(range(10**5))) == 10**5
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    with pytest.raises(ValueError, match="shuffle='stateless'"):
        dtd.DaskDistributedSampler(range(10**5))
