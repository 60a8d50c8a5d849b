"""Mixtures whose members have names, and so may change at a resume."""

import json
from collections import defaultdict
from itertools import islice

import dask.array as da
import numpy as np
import pytest
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_torch_data as dtd
from tests.sampling.helpers import rows_of, through_json

# A row's value tells its member.
VALUES = {
    "web": range(300),
    "code": range(1000, 1020),
    "books": range(2000, 2130),
    "é": range(-7, 0),
}


def corpora(names, on_demand=False):
    def member(values):
        if not on_demand:
            return [(value,) for value in values]
        array = da.arange(values.start, values.stop, chunks=5, dtype="int64")
        return dtd.DaskDataset(array, persist=False)

    return dtd.concat({name: member(VALUES[name]) for name in names})


def sampler(shares, ranks=1, rank=0, shuffle=True, **options):
    if shuffle == "block":
        options.setdefault("pool_bytes", 1000)
    dataset = corpora(shares, shuffle == "block")
    return dtd.DaskDistributedSampler(dataset, ranks, rank, shuffle, proportions=shares, **options)


def values_of(one):
    return np.concatenate([VALUES[name] for name in one.dataset.names])


def by_member(values):
    own = defaultdict(list)
    for value in values:
        own[next(name for name in VALUES if value in VALUES[name])].append(value)
    return own


def assert_whole_passes(values):
    for name, own in by_member(values).items():
        for start in range(0, len(own), len(VALUES[name])):
            one_pass = own[start : start + len(VALUES[name])]
            assert len(set(one_pass)) == len(one_pass), name


SHARES = st.dictionaries(st.sampled_from(list(VALUES)), st.integers(0, 9), min_size=1).filter(
    lambda shares: any(shares.values())
)
RUNS = st.lists(
    st.tuples(SHARES, st.none() | st.integers(1, 400), st.integers(0, 500)), min_size=2, max_size=5
)


@pytest.mark.parametrize("shuffle", [False, True, "block"])
@settings(max_examples=20)
@given(runs=RUNS, seed=st.integers(0, 99))
def test_no_row_repeats_before_its_member_is_used_up_whatever_changes(shuffle, runs, seed):
    state, seen = None, []
    for shares, epoch_size, count in runs:
        one = sampler(shares, shuffle=shuffle, epoch_size=epoch_size, seed=seed)
        if state:
            one.load_state_dict(through_json(state))
        rows = one.generate_indices()[one.state_dict()["position"] :].tolist()
        while len(rows) < count:
            next(iter(one), None)
            one.set_epoch(one.epoch + 1)
            seen, count = seen + values_of(one)[rows].tolist(), count - len(rows)
            rows = one.generate_indices().tolist()
        state = one.state_dict(consumed=count)
        own = by_member(new := values_of(one)[rows[:count]].tolist())
        for name, share in shares.items():
            assert abs(len(own[name]) - count * share / sum(shares.values())) < 4
        seen += new
    assert_whole_passes(seen)


def test_the_order_of_the_mappings_does_not_matter():
    first, second = sampler({"web": 3, "code": 1}), sampler({"code": 0.25, "books": 0, "web": 0.75})
    assert values_of(first)[list(first)].tolist() == values_of(second)[list(second)[:320]].tolist()
    listed = dtd.DaskDistributedSampler(first.dataset, proportions=[3, 1])
    assert list(listed) == first.generate_indices().tolist()


def loader(shares, **options):
    return dtd.DaskDataLoader(corpora(shares), 10, shuffle=True, proportions=shares, **options)


def test_a_longer_run_goes_on_as_if_it_had_been_that_long():
    shares = {"web": 2, "code": 1}
    short, longer = loader(shares, epoch_size=100), loader(shares, epoch_size=250)
    seen = rows_of(short)
    longer.load_state_dict(short.state_dict())
    whole = loader(shares, epoch_size=250)
    assert seen + rows_of(longer) + rows_of(longer) == rows_of(whole) + rows_of(whole)


@pytest.mark.parametrize("epoch_size", [None, 50, 700])
def test_the_epoch_after_a_finished_one_skips_no_row(epoch_size):
    first = loader({"web": 2, "code": 1})
    seen = rows_of(first)
    second = loader({"web": 2, "code": 1, "books": 1}, epoch_size=epoch_size)
    second.load_state_dict(first.state_dict())
    assert second.sampler.epoch == (epoch_size != 700)
    second.set_epoch(1)
    assert_whole_passes(seen + [value for _ in range(4) for value in rows_of(second)])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_loads_into_more_members_on_other_ranks(tmp_path):
    before = [loader({"web": 2, "code": 1}, num_replicas=2, rank=rank) for rank in range(2)]
    seen = np.array([rows_of(islice(one, 5)) for one in before]).T.ravel().tolist()
    dcp.save({"loader": before[1]}, checkpoint_id=tmp_path)
    shares, rest = {"books": 1, "web": 4, "code": 1}, []
    for rank in range(3):
        after = loader(shares, num_replicas=3, rank=rank, epoch_size=700)
        dcp.load({"loader": after}, checkpoint_id=tmp_path)
        rest.append(rows_of(after))
    assert_whole_passes(seen := seen + np.array(rest).T.ravel().tolist())
    assert (len(seen), set(by_member(seen))) == (700, set(shares))


def test_what_cannot_go_on_is_refused_and_changes_nothing():
    shares = {"web": 1, "code": 1}
    state = sampler(shares).state_dict(consumed=9)
    grown = dtd.concat({"web": range(301), "code": range(20)})
    unnamed = dtd.concat([range(300), range(20)])
    for other, message in [
        (sampler(shares, seed=1), "seed is 0 in the state and 1 here"),
        (sampler(shares, shuffle=False), "mode is 'stateless-mixture'"),
        (dtd.DaskDistributedSampler(grown, proportions=shares), "'web' had 300 rows.*a new name"),
        (dtd.DaskDistributedSampler(unnamed, proportions=[1, 1]), "names from its start"),
    ]:
        before = other.state_dict()
        with pytest.raises(ValueError, match=message):
            other.load_state_dict(state)
        assert other.state_dict() == before
    smaller = sampler(shares, shuffle="block", pool_bytes=900)
    with pytest.raises(ValueError, match="pool_bytes is 1000 in the state and 900 here"):
        smaller.load_state_dict(sampler(shares, shuffle="block").state_dict())


@pytest.mark.parametrize("fault", [{"share": "a"}, {"shift": 1.5}, {"rows": None}, {"new": 1}])
def test_a_damaged_member_is_refused(fault):
    state = (one := sampler({"web": 1, "code": 1})).state_dict()
    (order := json.loads(state["order"]))["members"]["web"].update(fault)
    with pytest.raises(ValueError, match="A state's members must"):
        one.load_state_dict({**state, "order": json.dumps(order)})


def test_names_that_do_not_match_are_refused():
    for dataset in (corpora(["web", "code"]), dtd.concat([range(3)])):
        with pytest.raises(ValueError, match=r"they name \['web'\] and the dataset's members are"):
            dtd.DaskDistributedSampler(dataset, proportions={"web": 1})
    with pytest.raises(TypeError, match="name must be a string"):
        dtd.concat({1: range(3)})
    with pytest.raises(ValueError, match="one or more datasets"):
        dtd.concat({})
