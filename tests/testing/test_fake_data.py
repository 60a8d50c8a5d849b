import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dask_torch_data.testing import fake_data

MODES = ["random", "ones", "zeros", "unique"]
DTYPES = ["bool", "uint8", "int8", "int64", "uint64", "float16", ">f4", "float64", "complex64"]


def computed(*args, **options):
    return [array.compute(scheduler="sync") for array in fake_data(*args, **options)]


def test_it_is_lazy():
    data, labels = fake_data(10**9, (3, 224, 224), chunk_rows=10**6, one_hot=True, classes=7)
    assert (data.shape, data.dtype) == ((10**9, 3, 224, 224), "float32")
    assert (labels.shape, labels.dtype) == ((10**9, 7), "float32")
    assert data.chunksize == (10**6, 3, 224, 224)


@given(
    mode=st.sampled_from(MODES),
    size=st.integers(0, 30),
    shape=st.lists(st.integers(1, 3), max_size=3).map(tuple),
    chunk_rows=st.integers(1, 40),
    seed=st.integers(0, 2**70),
)
def test_a_row_depends_only_on_the_seed_and_its_index(mode, size, shape, chunk_rows, seed):
    whole = computed(30, shape, mode=mode, seed=seed)
    chunked = computed(size, shape, mode=mode, seed=seed, chunk_rows=chunk_rows)
    for expected, found in zip(whole, chunked, strict=True):
        np.testing.assert_array_equal(found, expected[:size], strict=True)


def test_slices_of_the_lazy_arrays_hold_the_same_rows():
    for lazy in fake_data(40, 3, chunk_rows=16):
        whole = lazy.compute(scheduler="sync")
        for rows in (slice(3, None, 7), slice(None, None, -1), [33, 2, 2]):
            np.testing.assert_array_equal(lazy[rows].compute(scheduler="sync"), whole[rows])


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_numeric_dtype(dtype):
    for mode, value in (("ones", 1), ("zeros", 0)):
        data, _ = computed(3, 2, mode=mode, dtype=dtype)
        np.testing.assert_array_equal(data, np.full((3, 2), value, dtype), strict=True)
    data, _ = computed(2000, 4, dtype=dtype)
    assert data.dtype == dtype
    top = np.iinfo(dtype).max if data.dtype.kind in "iu" else 1
    assert data.real.min() >= 0
    assert data.real.max() < 1 or data.dtype.kind in "biu"
    assert data.real.astype(float).mean() / top == pytest.approx(0.5, abs=0.02)


def test_unique_values_tell_their_row_and_position():
    data, labels = computed(25, (2, 3), mode="unique", classes=4, chunk_rows=7)
    row, position = np.divmod(data.reshape(25, 6), 6)
    assert (row == np.arange(25)[:, None]).all()
    assert (position == np.arange(6)).all()
    assert labels.tolist() == [i % 4 for i in range(25)]


@pytest.mark.parametrize(("dtype", "most"), [("uint8", 256), ("float16", 2049)])
def test_unique_refuses_a_dtype_that_would_repeat_values(dtype, most):
    assert len(set(computed(most, (), mode="unique", dtype=dtype)[0].tolist())) == most
    with pytest.raises(ValueError, match="int64"):
        fake_data(most + 1, (), mode="unique", dtype=dtype)


def test_labels_cover_the_classes_and_one_hot_agrees():
    _, labels = computed(500, 1, classes=7)
    _, one_hot = computed(500, 1, classes=7, one_hot=True, chunk_rows=64)
    assert labels.dtype == "int64"
    assert set(labels) == set(range(7))
    np.testing.assert_array_equal(one_hot, np.eye(7, dtype="float32")[labels], strict=True)


def test_different_arguments_never_share_chunks():
    variants = [{}, {"seed": 1}, {"mode": "ones"}, {"dtype": "float64"}]
    assert len({fake_data(8, 2, **options)[0].name for options in variants}) == len(variants)
    assert fake_data(8, 2)[0].name == fake_data(8, 2)[0].name
    for first, second in zip(computed(50, 2), computed(50, 2, seed=1), strict=True):
        assert (first != second).mean() > 0.7


def test_global_random_state_is_left_alone():
    def states():
        return random.getstate(), repr(np.random.get_state()), torch.get_rng_state().tolist()

    before = states()
    computed(20, 3, chunk_rows=5)
    assert states() == before


def test_workers_need_nothing_from_the_package(client):
    for lazy, local in zip(fake_data(20, 3, chunk_rows=6), computed(20, 3), strict=True):
        np.testing.assert_array_equal(client.compute(lazy).result(), local)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"size": -1}, ValueError),
        ({"size": 2.5}, TypeError),
        ({"shape": (2, 0)}, ValueError),
        ({"classes": 0}, ValueError),
        ({"mode": "noise"}, ValueError),
        ({"dtype": "U3"}, TypeError),
        ({"dtype": torch.float32}, TypeError),
        ({"seed": -1}, ValueError),
        ({"chunk_rows": 0}, ValueError),
    ],
)
def test_bad_arguments_are_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        fake_data(**{"size": 4, "shape": 2, **options})
