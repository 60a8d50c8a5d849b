import numpy as np
import pytest

from dask_torch_data._order.weighted import Weighted
from tests.order.evenness import assert_even


def draw(weights, count, seed=0, epoch=0):
    weights = np.asanyarray(weights)
    return Weighted(weights, count).order(seed, epoch)(np.arange(count))


@pytest.mark.parametrize("scale", [1, 1e-310, 1e-30, 1e306])
def test_frequencies_follow_the_weights_at_any_scale(scale):
    weights = np.array([0, 1, 2.5, 0, 100, 0.05, 7, 0])
    counts = np.bincount(draw(weights * scale, 200_000), minlength=len(weights))
    assert not counts[weights == 0].any()
    assert_even(counts[weights > 0], weights[weights > 0])


@pytest.mark.parametrize("dtype", [bool, "uint8", "int64", "float16", ">f4"])
def test_the_dtype_does_not_change_the_draws(dtype):
    assert np.array_equal(draw(np.array([1, 0, 1], dtype), 100), draw([1.0, 0.0, 1.0], 100))


def test_draws_are_independent_of_their_neighbours_and_of_other_epochs():
    weights = np.array([1, 2, 3, 4])
    rows, next_epoch = draw(weights, 100_000), draw(weights, 100_000, epoch=1)
    joint = np.outer(weights, weights)
    assert_even(np.bincount(rows[::2] * 4 + rows[1::2]), joint)
    assert_even(np.bincount(rows * 4 + next_epoch), joint)
    assert_even(np.bincount(draw(weights, 100_000, seed=1) * 4 + next_epoch), joint)


def test_rows_beyond_two_to_the_24_are_drawn_fairly():
    weights = np.ones(2**24 + 1000, dtype=np.float32)  # a float32 sum stops growing at 2**24
    weights[-3:] = [2**20, 2**21, 0]
    rows = draw(weights, 200_000)
    edges = [0, 2**23, 2**24, len(weights) - 3, len(weights) - 2, len(weights) - 1]
    assert rows.max() == len(weights) - 2
    assert_even(np.histogram(rows, edges)[0], [2**23, 2**23, 997, 2**20, 2**21])


def test_the_callers_weights_are_left_alone():
    weights = np.array([0.25, 0.75])
    draw(weights, 1)
    assert weights.tolist() == [0.25, 0.75]


def test_a_masked_weight_is_an_error():
    with pytest.raises(ValueError, match="row 1 has nan"):
        draw(np.ma.array([1, 2, 3], mask=[0, 1, 0]), 1)
