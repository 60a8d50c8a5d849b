import dask.array as da
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import Subset

import dask_torch_data as dtd
from dask_torch_data.training import partition

SCHEMES = ["iid", "shards", "dirichlet"]
LABELS = np.random.default_rng(0).permutation(np.arange(1000) % 10)


def as_lists(parts):
    return [part.tolist() for part in parts]


def purity(parts):
    """The mean share of a part's most common class."""
    return np.mean([np.bincount(LABELS[part]).max() / len(part) for part in parts])


@given(
    labels=st.lists(st.integers(-2, 5), min_size=1, max_size=60),
    scheme=st.sampled_from(SCHEMES),
    alpha=st.sampled_from([1e-4, 0.5, 100]),
    seed=st.integers(0, 2**40),
    data=st.data(),
)
def test_parts_are_disjoint_complete_and_never_empty(labels, scheme, alpha, seed, data):
    count = data.draw(st.integers(1, len(labels)))
    each = data.draw(st.integers(1, len(labels) // count))
    parts = partition(labels, count, scheme=scheme, alpha=alpha, seed=seed, shards_per_part=each)
    assert len(parts) == count
    assert all(len(part) and part.dtype == np.int64 for part in parts)
    assert sorted(np.concatenate(parts)) == list(range(len(labels)))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_seed_decides_the_parts(scheme):
    first, again, other = (as_lists(partition(LABELS, 5, scheme=scheme, seed=s)) for s in (1, 1, 2))
    assert first == again != other


def test_iid_parts_are_even_and_mixed_even_if_the_labels_are_sorted():
    parts = partition(np.sort(LABELS), 7)
    assert {len(part) for part in parts} == {142, 143}
    assert all(len(set(np.sort(LABELS)[part])) == 10 for part in parts)


@pytest.mark.parametrize(("count", "each"), [(10, 1), (10, 2), (5, 4)])
def test_a_part_has_no_more_classes_than_shards(count, each):
    parts = partition(LABELS, count, scheme="shards", shards_per_part=each)
    assert {len(part) for part in parts} == {1000 // count}
    assert max(len(set(LABELS[part])) for part in parts) == each


def test_a_smaller_alpha_is_more_skewed():
    skewed, middling, even = (
        purity(partition(LABELS, 10, scheme="dirichlet", alpha=alpha)) for alpha in (0.02, 0.5, 1e3)
    )
    assert skewed > 0.6 > middling > 0.2 > even


def test_parts_suit_subset():
    [part, _] = partition(LABELS, 2, scheme="shards")
    assert list(Subset(LABELS.tolist(), part)) == LABELS[part].tolist()


@pytest.mark.parametrize(
    "convert",
    [
        torch.from_numpy,
        lambda labels: labels[:, None],
        lambda labels: labels.astype(str),
        lambda labels: pd.Series(labels, index=np.arange(1000)[::-1], dtype="category"),
        lambda labels: da.from_array(labels, chunks=300),
    ],
)
def test_every_form_of_labels_gives_the_same_parts(convert):
    expected = as_lists(partition(LABELS, 4, scheme="dirichlet"))
    assert as_lists(partition(convert(LABELS), 4, scheme="dirichlet")) == expected


@pytest.mark.parametrize("convert", [np.asarray, pd.Series])
def test_labels_may_be_a_name(client, convert):
    dtd.publish("labels", convert(LABELS))
    expected = as_lists(partition(LABELS, 4, scheme="shards"))
    assert as_lists(partition("labels", 4, scheme="shards")) == expected
    with pytest.raises(dtd.NameNotFoundError, match="labels"):
        partition("lables", 4)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"parts": 0}, ValueError, "parts"),
        ({"parts": 5}, ValueError, "4 rows"),
        ({"scheme": "even"}, ValueError, "dirichlet"),
        ({"alpha": 0}, ValueError, "alpha"),
        ({"scheme": "shards", "shards_per_part": 3}, ValueError, "shards_per_part=2"),
        ({"scheme": "shards", "labels": np.eye(4)}, ValueError, "argmax"),
        ({"scheme": "shards", "labels": ["a", None, "b", "a"]}, TypeError, "missing"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        partition(**{"labels": [0, 1, 0, 1], "parts": 2, **options})
