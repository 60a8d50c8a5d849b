import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dask_torch_data._order import blocks as module
from dask_torch_data._order.blocks import Blocks, Layout
from tests.order.evenness import assert_even, pair_counts


@st.composite
def layouts(draw):
    block = st.tuples(st.integers(0, 3) | st.integers(0, 200), st.integers(0, 1000))
    sizes, nbytes = np.array(draw(st.lists(block, min_size=1, max_size=60))).T
    sizes[0] += 1
    return Blocks(Layout(sizes, nbytes), draw(st.integers(4, 30)) * max(int(nbytes.max()), 1))


def even(count, size, pool):
    """``count`` blocks of ``size`` one-byte rows, and a pool of ``pool`` blocks."""
    return Blocks(Layout(np.full(count, size), np.full(count, size)), pool * size)


def whole(mode, seed=0, epoch=0):
    return mode.order(seed, epoch)(np.arange(mode.size))


@given(layouts(), st.integers(0, 100))
def test_every_row_comes_once(mode, seed):
    rows = whole(mode, seed)
    assert rows.dtype == np.int64
    assert np.array_equal(np.sort(rows), np.arange(mode.size))


@given(layouts(), st.integers(0, 100))
def test_blocks_begun_and_not_finished_fit_the_pool(mode, seed):
    block_at = np.repeat(np.arange(len(mode.sizes)), mode.sizes)[whole(mode, seed)]
    held = np.zeros(mode.size, dtype=np.int64)
    for block in np.unique(block_at):
        first, last = np.flatnonzero(block_at == block)[[0, -1]]
        held[first : last + 1] += mode.nbytes[block]
    assert held.max() <= mode.pool_bytes


@given(layouts(), st.data())
def test_any_positions_are_looked_up_directly(mode, data):
    positions = np.array(sorted(data.draw(st.sets(st.integers(0, mode.size - 1), min_size=1))))
    assert np.array_equal(mode.order(0, 0)(positions), whole(mode)[positions])


def test_splitting_a_large_look_up_changes_nothing(monkeypatch):
    mode = even(40, 9, pool=6)
    expected = whole(mode)
    monkeypatch.setattr(module, "_LARGEST_TABLE", 8)
    assert np.array_equal(whole(mode), expected)
    assert np.array_equal(mode.order(0, 0)(np.array([0, 200, 359])), expected[[0, 200, 359]])


def test_blocks_may_list_their_rows():
    rows, sizes = np.random.default_rng(0).permutation(200), np.full(20, 10)
    assert np.array_equal(
        whole(Blocks(Layout(sizes, sizes, rows), 50)), rows[whole(even(20, 10, pool=5))]
    )


@pytest.mark.parametrize("count", [0, 3])
def test_no_rows(count):
    assert whole(Blocks(Layout(np.zeros(count), np.zeros(count)), 100)).size == 0


def test_billions_of_rows():
    mode = even(10_000, 10**6, pool=100)
    rows = mode.order(0, 0)(np.arange(mode.size - 10_000, mode.size))
    assert len(np.unique(rows)) == 10_000
    assert 0 <= rows.min() < 2**32 < rows.max() < mode.size


def test_each_seed_and_epoch_visits_the_blocks_in_its_own_order():
    mode = even(100, 50, pool=8)
    pairs = [(0, 0), (0, 1), (1, 0)]
    assert len({frozenset(whole(mode, *pair)[:200] // 50) for pair in pairs}) == len(pairs)


def test_every_batch_mixes_many_blocks_from_the_first_to_the_last():
    batches = whole(even(200, 1024, pool=20)).reshape(-1, 256) // 1024
    mixed = np.array([len(set(batch)) for batch in batches.tolist()])
    assert np.median(mixed) >= 18
    assert mixed.min() >= 10


def test_rows_of_a_block_come_in_a_random_order():
    rows = whole(even(200, 1000, pool=20))
    by_block = rows[np.argsort(rows // 1000, kind="stable")].reshape(200, 1000) % 1000
    assert_even(*pair_counts(np.broadcast_to(np.arange(1000), by_block.shape), by_block, 1000, 25))
    assert_even(*pair_counts(by_block[:, :-1], by_block[:, 1:], 1000, 25))


def test_a_pool_that_holds_everything_is_an_even_shuffle():
    mode = even(10, 3000, pool=10)
    rows = np.array([whole(mode, epoch=epoch) for epoch in range(10)])
    positions = np.broadcast_to(np.arange(mode.size), rows.shape)
    assert_even(*pair_counts(positions, rows, mode.size, 30))
    assert_even(*pair_counts(rows[:, :-1], rows[:, 1:], mode.size, 30))


def test_a_pool_too_small_to_mix_names_one_that_works():
    with pytest.raises(ValueError, match=r"pool_bytes=300 .* 100 bytes\. Pass pool_bytes=400 or"):
        even(10, 100, pool=3)
    assert len(whole(even(10, 100, pool=4))) == 1000
    assert len(whole(even(2, 100, pool=2))) == 200


@pytest.mark.parametrize("seed", range(5))
def test_every_stretch_of_data_sorted_by_label_has_a_fair_share_of_each(seed):
    sizes = np.full(500, 100)
    labels = Blocks(Layout(sizes, sizes), 5000).order(seed, 0)(np.arange(50_000)) // 5000
    for stretch in labels.reshape(-1, 2000):
        assert np.bincount(stretch, minlength=10).min() > 100
