import json
from itertools import islice

import dask.array as da
import numpy as np
import pytest
from torch.utils.data import DataLoader

import dask_torch_data as dtd
from tests.sampling.helpers import MODES, order_of, rows_of, samplers, through_json

TAILS = {"pad": {}, "drop": {"drop_last": True}, "keep": {"pad": False}}


def run(make, ranks, state, steps=None):
    """Run a job from a state. Return each rank's rows, and the state that they all agree on."""
    shares, states = [], []
    for rank in range(ranks):
        sampler = make(ranks, rank)
        whole_length = len(sampler)
        sampler.load_state_dict(through_json(state))
        sampler.set_epoch(sampler.epoch)
        shares.append(list(islice(sampler, steps)))
        states.append(sampler.state_dict())
        assert len(sampler) == whole_length
    assert states == [states[0]] * ranks
    return shares, states[0]


def split(rest, whole, ranks, tail):
    if tail == "pad":
        rest = rest + (whole * ranks)[: -len(rest) % ranks]
    elif tail == "drop":
        rest = rest[: len(rest) - len(rest) % ranks]
    return [rest[rank::ranks] for rank in range(ranks)]


def start_of(make, epoch):
    sampler = make()
    sampler.set_epoch(epoch)
    return sampler.state_dict()


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("mode", MODES)
def test_stopped_at_any_step_it_resumes_on_any_number_of_ranks(mode, tail):
    make = samplers(mode, 11, seed=5, **TAILS[tail])
    whole = order_of(make, epoch=3)
    for before, after in [(1, 2), (2, 3), (3, 3), (4, 1)]:
        expected = split(whole, whole, before, tail)
        last_step = len(expected[0])
        for step in range(last_step + 1):
            shares, state = run(make, before, start_of(make, 3), step)
            assert shares == [share[:step] for share in expected]
            rest = whole[step * before :] if step < last_step else []
            shares, state = run(make, after, state)
            assert shares == split(rest, whole, after, tail)
            assert tail == "keep" or len({len(share) for share in shares}) == 1
            assert (state["epoch"], state["position"]) == (3, 11)


@pytest.mark.parametrize("mode", MODES)
def test_a_resumed_job_is_interrupted_again(mode):
    make = samplers(mode, 17)
    whole = order_of(make, epoch=1)
    _, first_stop = run(make, 2, start_of(make, 1), steps=2)
    for steps in range(5):
        shares, second_stop = run(make, 3, first_stop, steps)
        assert shares == split(whole[4 : 4 + 3 * steps], whole, 3, "keep")
        assert run(make, 2, second_stop)[0] == split(whole[4 + 3 * steps :], whole, 2, "pad")


def test_the_position_is_right_all_through_a_long_epoch():
    sampler = samplers("stateless", 60_000)(2, 1)
    for count, _ in enumerate(sampler, start=1):
        if count % 1024 in (1023, 0, 1):  # around the ends of the pieces that it draws
            assert sampler.state_dict()["position"] == 2 * count
    assert count == 30_000


def test_resuming_far_into_billions_of_rows_replays_nothing():
    sampler = dtd.DaskDistributedSampler(range(10**12), shuffle=False)
    sampler.load_state_dict(sampler.state_dict(consumed=10**12 - 2))
    assert list(iter(sampler)) == [10**12 - 2, 10**12 - 1]


def test_only_the_next_iteration_resumes():
    sampler = samplers("sequential", 6)()
    sampler.load_state_dict(sampler.state_dict(consumed=4))
    iter(sampler), iter(sampler)  # as loaders do
    assert sampler.generate_indices().tolist() == list(range(6))
    assert sampler.state_dict()["position"] == 4
    assert list(sampler) == [4, 5]
    again = iter(sampler)
    assert sampler.state_dict()["position"] == 0
    assert list(again) == list(range(6))


def test_a_later_epoch_starts_whole():
    make = samplers("shuffled", 10)
    sampler = make()
    sampler.load_state_dict(make().state_dict(consumed=4))
    sampler.set_epoch(1)
    assert sampler.state_dict()["position"] == 0
    assert list(sampler) == order_of(make, 1)


def test_a_running_job_rolls_back_to_an_earlier_state():
    make = samplers("shuffled", 10)
    sampler = make()
    state = sampler.state_dict(consumed=4)
    sampler.set_epoch(1)
    sampler.load_state_dict(state)
    assert (sampler.epoch, list(sampler)) == (0, order_of(make)[4:])


@pytest.mark.parametrize("load_first", [True, False])
@pytest.mark.parametrize("mode", MODES)
def test_a_finished_epoch_never_costs_the_next(mode, load_first):
    make = samplers(mode, 10)
    _, state = run(make, 3, start_of(make, 2))
    sampler = make()
    calls = [lambda: sampler.load_state_dict(state), lambda: sampler.set_epoch(3)]
    for call in calls if load_first else reversed(calls):
        call()
    assert (sampler.epoch, list(sampler)) == (3, order_of(make, 3))


@pytest.mark.parametrize("mode", ["shuffled", "block"])
def test_consumed_undoes_what_loader_workers_drew_ahead(mode):
    make = samplers(mode, 43)
    sampler, seen, states = make(2, 1), [], []
    for batch in DataLoader(sampler.dataset, 4, sampler=sampler, num_workers=2):
        seen += rows_of([batch])
        states.append(sampler.state_dict(consumed=len(seen)))
        if len(states) == 1:
            assert sampler.state_dict()["position"] > states[0]["position"]
    assert seen == make(2, 1).generate_indices().tolist()
    assert [state["position"] for state in states] == [8, 16, 24, 32, 40, 43]
    assert sampler.state_dict(consumed=6 * 4) == states[-1]  # steps times the batch size


@pytest.mark.parametrize(
    ("consumed", "error", "message"),
    [
        (4, ValueError, "consumed=4 and that is 3. Count on this rank only"),
        (-1, ValueError, "at least 0"),
        (1.0, TypeError, "must be an integer"),
    ],
)
def test_an_impossible_consumed_is_refused(consumed, error, message):
    sampler = samplers("shuffled", 10)()
    list(islice(sampler, 3))
    with pytest.raises(error, match=message):
        sampler.state_dict(consumed)


@pytest.mark.parametrize(
    ("saved", "loading", "message"),
    [
        (("shuffled", 10, {}), ("shuffled", 11, {}), "rows is 10 in the state and 11 here"),
        (("shuffled", 10, {}), ("shuffled", 10, {"seed": 1}), "seed is 0 in the state and 1 here"),
        (("shuffled", 10, {}), ("stateless", 10, {}), "mode is 'shuffled' .* 'stateless' here"),
        (("weighted", 10, {}), ("shuffled", 10, {}), "mode is 'weighted'"),
        (("weighted", 10, {}), ("weighted", 10, {"epoch_size": 9}), "epoch_size is 10 .* 9 here"),
        (("weighted", 10, {}), ("weighted", 10, {"weights": np.ones(10)}), "weights is"),
        (("block", 10, {}), ("block", 10, {"pool_bytes": "1kB"}), "pool_bytes is 64 .* 1000 here"),
    ],
)
def test_a_state_of_another_order_is_refused(saved, loading, message):
    state = samplers(*saved[:2])(**saved[2]).state_dict(consumed=3)
    sampler = samplers(*loading[:2])(**loading[2])
    with pytest.raises(ValueError, match=message):
        sampler.load_state_dict(state)


def test_a_block_state_is_refused_for_other_chunks():
    saved, sampler = (
        dtd.DaskDistributedSampler(
            dtd.DaskDataset(da.arange(60, chunks=chunks), persist=False),
            shuffle="block",
            pool_bytes=128,
        )
        for chunks in (2, 3)
    )
    with pytest.raises(ValueError, match=r"layout is .* in the state"):
        sampler.load_state_dict(saved.state_dict())


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        (
            lambda state: {**state, "version": 3},
            ValueError,
            "up to version 2, but this one has version 3",
        ),
        (lambda state: {**state, "position": 11}, ValueError, "between 0 and 10, but it is 11"),
        (lambda state: {**state, "epoch": "1"}, TypeError, "epoch must be an integer"),
        (lambda state: {"sampler": state}, ValueError, "lacks .*'version'"),
        (json.dumps, TypeError, "must be a dict, but this is a str"),
    ],
)
def test_a_damaged_state_is_refused_and_changes_nothing(damage, error, message):
    sampler = samplers("sequential", 10)()
    sampler.load_state_dict(sampler.state_dict(consumed=7))
    with pytest.raises(error, match=message):
        sampler.load_state_dict(damage(sampler.state_dict()))
    assert list(sampler) == [7, 8, 9]
