import math

import numpy as np
import pytest

from dask_torch_data._order.modes import Stateless
from tests.order.evenness import assert_even, pair_counts


def around_powers_of_two(*exponents):
    return [2**exponent + step for exponent in exponents for step in (-1, 0, 1)]


def orders(size, count, positions=None):
    """Neighbouring seeds and epochs, which a weak key would show."""
    positions = np.arange(size) if positions is None else np.array(positions)
    return np.array([Stateless(size).order(k % 7, k // 7)(positions) for k in range(count)])


def test_it_is_a_bijection():
    sizes = [*range(1, 300), *range(2**14 + 2, 2**14 + 140), *around_powers_of_two(*range(9, 21))]
    for size in [*sizes, 10**6, 999_983]:
        rows = Stateless(size).order(size, 1)(np.arange(size))
        assert rows.dtype == np.int64
        assert np.array_equal(np.bincount(rows), np.ones(size)), size


@pytest.mark.parametrize("size", [10**10, 10**15, 2**63 - 1, *around_powers_of_two(31, 32, 62)])
def test_huge_orders_repeat_nothing_and_cover_their_range(size):
    positions = np.concatenate([np.arange(50_000), np.arange(size - 50_000, size)])
    rows = Stateless(size).order(0, 0)(positions)
    assert rows.min() >= 0
    assert rows.max() < size
    assert np.diff(np.sort(rows)).all()
    assert_even(np.histogram(rows, bins=50, range=(0, size))[0])
    assert_even(np.bincount(rows % 64))


@pytest.mark.parametrize("size", [100, 10**6])
def test_seed_and_epoch_are_not_interchangeable(size):
    order, positions = Stateless(size).order, np.arange(50)
    pairs = [(0, 0), (0, 1), (1, 0), (1, 1), (-1, 1), (11, 1), (1, 11), (2**64, 0)]
    assert len({tuple(order(*pair)(positions)) for pair in pairs}) == len(pairs)


@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_every_tiny_permutation_is_equally_likely(size):
    _, counts = np.unique(orders(size, 3000), axis=0, return_counts=True)
    assert len(counts) == math.factorial(size)
    assert_even(counts)


@pytest.mark.parametrize("size", around_powers_of_two(3, 4, 5))
def test_small_orders_have_even_positions_and_neighbours(size):
    rows = orders(size, 1000)
    assert_even(*pair_counts(np.broadcast_to(np.arange(size), rows.shape), rows, size, size))
    neighbours, _ = pair_counts(rows[:, :-1], rows[:, 1:], size, size)
    assert_even(neighbours[~np.eye(size, dtype=bool).ravel()])


@pytest.mark.parametrize("size", around_powers_of_two(14, 15, 16, 17))
def test_large_orders_have_even_positions_and_neighbours(size):
    rows = orders(size, 12)
    positions = np.broadcast_to(np.arange(size), rows.shape)
    assert_even(*pair_counts(positions, rows, size, 32))
    assert_even(np.bincount((positions % 32 * 32 + rows % 32).ravel()))
    for lag in (1, 2, 128, 256):  # the last two are a line of the network's grid apart
        assert_even(*pair_counts(rows[:, :-lag], rows[:, lag:], size, 32))
        assert_even(np.bincount(((rows[:, lag:] - rows[:, :-lag]) % size).ravel())[1:])


@pytest.mark.parametrize("size", [2**14 + 1, 2**15 - 1, 2**16])
def test_fixed_positions_are_even_over_seeds_and_epochs(size):
    first, second, last = orders(size, 800, positions=[0, 1, size - 1]).T
    assert_even(*pair_counts(first, second, size, 8))
    assert_even(*pair_counts(first, last, size, 8))
