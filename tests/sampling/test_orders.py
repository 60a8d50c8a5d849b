"""Tiles, weighted blocks, short epochs and proportions, as a sampler gives them."""

import itertools
import json
import re
import tracemalloc
from functools import partial

import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import dask_torch_data as dtd
from dask_torch_data._order.hashing import digest
from tests.sampling.helpers import order_of, through_json

SHUFFLES = [False, True, "stateless", "block"]


def numbers(start, stop, chunk=10):
    return dtd.DaskDataset(da.arange(start, stop, chunks=chunk, dtype="int64"), persist=False)


def crops(size, stride):
    image = da.zeros((48, 96), chunks=4, dtype="int64")
    return dtd.DaskDataset(dtd.windows(image, (size, size), stride=stride), persist=False)


def forecasts():
    series = da.zeros((600, 2), chunks=(10, 2), dtype="int64")
    inputs, targets = dtd.windows(series, 4, stop=-2), dtd.windows(series, 2, start=4)
    return dtd.DaskDataset(inputs, targets, persist=False)


def members():
    return dtd.concat([numbers(0, 300), numbers(300, 320), numbers(320, 500)])


def maker(dataset, shuffle, pool_bytes=1200, **options):
    if shuffle == "block":
        options["pool_bytes"] = pool_bytes
    return partial(dtd.DaskDistributedSampler, dataset, shuffle=shuffle, **{"seed": 7, **options})


ORDERS = {
    "tiles": lambda: maker(crops(2, 2), "block"),
    "crops": lambda: maker(crops(3, 2), "block", 8000),
    "sliced crops": lambda: maker(
        numbers(0, 50) + crops(3, 2).subset(slice(99, 900)), "block", 8000
    ),
    "forecasts": lambda: maker(forecasts(), "block", 4000, epoch_size=595),
    "weighted": lambda: maker(numbers(0, 500), "block", weights=np.arange(500) // 20 % 7 / 10),
    "weighted tiles": lambda: maker(crops(2, 2), "block", weights=np.arange(1152) % 5),
    **{
        f"short {s}": partial(lambda s: maker(numbers(0, 500), s, epoch_size=99), s)
        for s in SHUFFLES
    },
    **{
        f"mixed {s}": partial(lambda s: maker(members(), s, proportions=[0.5, 0.2, 0.3]), s)
        for s in SHUFFLES
    },
}

# The first rows for seed 7 and epoch 3, a digest of the epoch, and what a state records. Saved
# states point into these orders. If the test fails, fix the code, never the numbers.
FROZEN = {
    "tiles": ([898, 1032, 420, 595, 186], "ff1679d1ac0c9f09", "f8cdbab929797d8f"),
    "crops": ([948, 527, 750, 385, 657], "a452779b1ef437b2", "4c4343853e12070f"),
    "sliced crops": ([707, 473, 602, 650, 462], "e72298e5152c0870", "ed4268635c3a7060"),
    "forecasts": ([173, 159, 156, 84, 150], "6d0fbcff164aaef3", "508d5d74e4497d3a"),
    "weighted": ([119, 478, 333, 354, 28], "8c97ecb30d7800c9", "7feb5c10bdfdd849"),
    "weighted tiles": ([174, 1117, 738, 852, 151], "1d5df1c7e9679814", "54b875ba5180d4d5"),
    "short False": ([0, 1, 2, 3, 4], "9d2330a08dc30452", "b5a82d7c0af4da6b"),
    "short True": ([437, 387, 380, 487, 4], "208bccf5808b751c", "06671f20c217be1b"),
    "short stateless": ([130, 123, 21, 410, 210], "771ece5a1f323032", "679adc306d5dacc9"),
    "short block": ([472, 334, 68, 274, 200], "45e8049bf43444d3", "c3dac3cec6361277"),
    "mixed False": ([150, 410, 300, 151, 152], "c61009af059cf66a", "8e5c9fbffada6013"),
    "mixed True": ([0, 356, 308, 188, 255], "7387fe9b9849fb99", "55c7c9a9d1955451"),
    "mixed stateless": ([0, 356, 308, 188, 255], "7387fe9b9849fb99", "55c7c9a9d1955451"),
    "mixed block": ([256, 366, 308, 178, 192], "cc482150124d2777", "b139d5708f807878"),
}

pytestmark = pytest.mark.filterwarnings("ignore:.*re-read")


def sample_of(name):
    make = ORDERS[name]()
    rows, state = order_of(make, 3), {**json.loads(make(1, 0).state_dict()["order"]), "version": 1}
    facts = [f"{key}={state[key]}" for key in sorted(state.keys() - {"seed"})]
    return rows[:5], digest(np.array(rows)), digest(np.array(list(" ".join(facts).encode())))


@pytest.mark.parametrize("name", ORDERS)
def test_the_order_never_changes(name):
    assert sample_of(name) == FROZEN[name]


@pytest.mark.parametrize("name", ORDERS)
def test_ranks_share_one_order_and_resume_on_another_number_of_ranks(name):
    make = partial(ORDERS[name](), pad=False)
    whole = order_of(make, 2)
    for rank in range(3):
        sampler = make(3, rank)
        sampler.set_epoch(2)
        assert list(itertools.islice(sampler, 20)) == whole[rank:60:3]
    state = through_json(sampler.state_dict())
    for rank in range(2):
        resumed = make(2, rank)
        resumed.load_state_dict(state)
        assert list(resumed) == whole[60 + rank :: 2]


@pytest.mark.parametrize(
    "other", [{"proportions": [5, 3, 2]}, {"proportions": None}, {"epoch_size": 400}]
)
def test_a_state_of_other_proportions_is_refused(other):
    make = ORDERS["mixed block"]()
    make(proportions=[5, 2, 3]).load_state_dict(make().state_dict())
    with pytest.raises(ValueError, match="resumes only the order"):
        make(**other).load_state_dict(make().state_dict())


def test_billions_of_crops_fit_the_default_pool_and_take_no_memory():
    volume = da.zeros((2048, 2048, 2048), dtype="f4", chunks=(128, 128, 64))
    dataset = dtd.DaskDataset(dtd.windows(volume, (64, 64, 64)), persist=False)
    train = dataset.subset(slice(len(dataset) // 10, None))
    tracemalloc.start()
    try:
        sampler = dtd.DaskDistributedSampler(train + dataset, shuffle="block")
        rows = sampler._mode.order(0, 0)(np.arange(1000) + 2**33)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()
    assert len(set(rows)) == 1000


@pytest.mark.parametrize("name", ["tiles", "crops", "sliced crops", "forecasts"])
def test_every_window_comes_once(name):
    make = ORDERS[name]()
    assert sorted(order_of(make)) == list(range(len(make.args[0])))


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_a_short_epoch_is_the_start_of_the_whole_one(shuffle):
    dataset = numbers(0, 500)
    for epoch in range(2):
        whole = order_of(maker(dataset, shuffle), epoch)
        assert order_of(maker(dataset, shuffle, epoch_size=99), epoch) == whole[:99]


def test_changing_shuffle_keeps_the_epoch_size():
    sampler = dtd.DaskDistributedSampler(range(50), epoch_size=3)
    sampler.shuffle = False
    assert list(sampler) == [0, 1, 2]


@pytest.mark.parametrize("size", [7, 3000])
def test_weighted_blocks_draw_each_row_in_proportion(size):
    weights = np.arange(200) % 4 * (1 + 30 * (np.arange(200) // 10 == 5))
    sampler = maker(numbers(0, 200), "block", 320, weights=weights, epoch_size=size)()
    counts = np.zeros(200)
    for sampler.epoch in range(epochs := 600 if size == 7 else 30):
        counts += np.bincount(sampler.generate_indices(), minlength=200)
    expected = weights / weights.sum() * size * epochs
    assert not counts[weights == 0].any()
    assert ((counts - expected)[weights > 0] ** 2 / expected[weights > 0]).mean() < 1.4


@given(st.lists(st.sampled_from([0, 1e-3, 1, 50]), min_size=30, max_size=30), st.integers(0, 99))
def test_weighted_blocks_begun_and_not_finished_fit_the_pool(weights, seed):
    weights = np.repeat([1, *weights], 10)
    chunks = (
        np.array(order_of(maker(numbers(0, 310), "block", 400, weights=weights, seed=seed))) // 10
    )
    held = np.zeros(len(chunks))
    for chunk in set(chunks):
        first, last = np.flatnonzero(chunks == chunk)[[0, -1]]
        held[first : last + 1] += 80
    assert held.max() <= 400


def test_class_weights_balance_every_batch_of_sorted_classes():
    labels = np.arange(30).repeat(60_000 // np.arange(1, 31) ** 2)
    weights = 1 / np.bincount(labels)[labels]
    make = maker(numbers(0, len(labels), 200), "block", 8 * len(labels) // 10, weights=weights)
    batches = labels[order_of(make)][: 180 * 512].reshape(-1, 512)
    assert min(len(set(batch)) for batch in batches.tolist()) >= 25


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_members_keep_their_shares_and_repeat_only_when_used_up(shuffle):
    make = maker(members(), shuffle, proportions=[5, 2, 3], epoch_size=333)
    rows = np.concatenate([order_of(make, epoch) for epoch in range(7)])
    for start, stop, share in [(0, 300, 0.5), (300, 320, 0.2), (320, 500, 0.3)]:
        is_own = (start <= rows) & (rows < stop)
        assert np.abs(is_own.cumsum() - share * np.arange(1, len(rows) + 1)).max() < 2
        own = rows[is_own]
        passes = own[: len(own) // (stop - start) * (stop - start)].reshape(-1, stop - start)
        assert (np.sort(passes) == np.arange(start, stop)).all()
        assert len(np.unique(passes, axis=0)) == (len(passes) if shuffle else 1)
        assert shuffle or (passes == np.arange(start, stop)).all()


def test_every_rank_sees_every_member_that_has_a_share():
    for rank in range(2):
        rows = maker(members(), True, proportions=[1, 0, 1])(2, rank).generate_indices()
        assert 100 < (rows < 300).sum() == len(rows) - (rows >= 320).sum() < 150


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_a_loader_reads_each_epoch_of_a_mixture(shuffle):
    make = maker(dataset := members(), shuffle, proportions=[5, 2, 3])
    loader = DataLoader(dataset, 32, sampler=make())
    for epoch in [0, 1, -1, 2**64 - 1]:
        loader.sampler.set_epoch(epoch)
        assert [row for (batch,) in loader for row in batch.tolist()] == order_of(make, epoch)


@pytest.mark.parametrize(
    ("proportions", "error", "message"),
    [
        ([1], ValueError, "has 2 members"),
        (0.5, ValueError, "one value for each member"),
        ([1, -1], ValueError, "member 1 has -1"),
        ([np.nan, 0], ValueError, "member 0 has nan"),
        ([0, 0], ValueError, "all proportions are zero"),
        (["1", "0"], TypeError, "real numbers"),
        ([1, 1], ValueError, "member 1 is empty"),
    ],
)
def test_bad_proportions_are_refused(proportions, error, message):
    with pytest.raises(error, match=message):
        dtd.DaskDistributedSampler(dtd.concat([range(3), []]), proportions=proportions)


def test_a_pool_too_small_for_all_members_names_one_that_works():
    make = maker(members(), "block", 400, proportions=[1, 1, 1])
    with pytest.raises(ValueError, match="chunks of each member") as caught:
        make()
    advised = int(re.search(r"Pass pool_bytes=(\d+)", str(caught.value))[1])
    assert len(make(pool_bytes=advised).generate_indices()) == 500
