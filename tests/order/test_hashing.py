import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dask_torch_data._order.hashing import Permutations, below, digest, hash64

words = st.integers(0, 2**64 - 1)


def test_hash_is_splitmix64():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert hash64(np.arange(1, 4), np.uint64(1234567)).tolist() == published


@given(bits=words, bound=st.integers(1, 2**63 - 1))
def test_scaling_is_exact(bits, bound):
    assert below(np.array([bits], dtype=np.uint64), bound)[0] == bits * bound >> 64


def test_digest_tells_where_one_array_ends():
    assert digest(np.array([1, 2]), np.array([3])) != digest(np.array([1]), np.array([2, 3]))


@given(st.lists(st.tuples(st.integers(1, 3000), words), min_size=1, max_size=6))
def test_permutations_are_the_same_together_and_alone(pairs):
    sizes = np.array([size for size, _ in pairs])
    keys = np.array([key for _, key in pairs], dtype=np.uint64)
    which = np.repeat(np.arange(len(sizes)), sizes)
    values = np.concatenate([np.arange(size) for size in sizes])
    together = Permutations(sizes, keys, rounds=4).look_up(values, which)
    for k, size in enumerate(sizes):
        alone = Permutations(sizes[[k]], keys[[k]], rounds=4).look_up(np.arange(size))
        assert np.array_equal(np.sort(alone), np.arange(size))
        assert np.array_equal(together[which == k], alone)
