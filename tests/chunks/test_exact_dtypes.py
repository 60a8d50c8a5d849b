"""Which dtypes hold which values, against Python's own exact comparison of numbers."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from dask_torch_data._shipped.chunks.dtypes import exactly_as

NUMBERS = list(map(np.dtype, [*"?bBhHiIlLefdFD", ">i4", ">f8"]))


def extremes(dtype):
    if dtype.kind in "iu":
        return np.array([np.iinfo(dtype).min, 1, np.iinfo(dtype).max], dtype)
    return np.array([1, 0.1, np.inf, 0.1j][: 3 + (dtype.kind == "c")]).astype(dtype)


def test_extremes_are_converted_only_if_they_stay_equal():
    for source, target in itertools.product(NUMBERS, repeat=2):
        for value in extremes(source)[:, None].astype(source):
            for given_as in (value, np.array([value[0]], object)):
                converted = exactly_as(given_as, target)
                assert converted is None or converted.tolist() == value.tolist()
                assert converted is None or converted.dtype == target
            assert value[0] != 1 or exactly_as(value, target) is not None


@given(npst.arrays(st.sampled_from(NUMBERS), 3), st.sampled_from(NUMBERS))
def test_a_conversion_can_be_undone(values, dtype):
    if (converted := exactly_as(values, dtype)) is not None:
        np.testing.assert_array_equal(exactly_as(converted, values.dtype), values)


@pytest.mark.parametrize(
    ("values", "dtype", "is_exact"),
    [
        (np.array([np.nan]), "f4", True),
        (np.array([np.nan]), "i8", False),
        (np.array([2.0**63]), "i8", False),
        (np.array(["1"]), "i8", False),
        (np.array([1]), "m8[s]", False),
        (np.array(["ab"]), "U1", False),
        (np.array(["2020", "NaT"], "M8[s]"), "M8[ns]", True),
        (np.array(["2500"], "M8[s]"), "M8[ns]", False),
        (np.array([(2**53 + 1, 1)], "i8,i8"), "f8,i8", False),
        (np.array([(2**53, 1)], "i8,i8"), "f8,i1", True),
    ],
)
def test_other_conversions(values, dtype, is_exact):
    assert (exactly_as(values, dtype) is not None) == is_exact
