"""`read-ahead` bounds the real bytes that one running sampler has fetched and not delivered."""

import itertools

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from torch.utils.data import ConcatDataset, DataLoader

import dask_torch_data as dtd
from tests.support.processes import wait_for_fetches

BUDGET = 1 << 20
LARGE = 10_000  # bytes of a large row

pytestmark = pytest.mark.usefixtures("anywhere")


@pytest.fixture(autouse=True)
def _a_small_budget():
    with dask.config.set({"torch-data.read-ahead": BUDGET, "dataframe.convert-string": False}):
        yield


def most_ahead(dataset, sizes, asked_for, *, shuffle, batch=8):
    """Read most of an epoch, and return the most bytes that were asked for and not delivered."""
    sampler = dtd.DaskDistributedSampler(dataset, shuffle=shuffle)
    delivered = sizes[sampler.generate_indices()].cumsum()[batch - 1 :: batch]
    loader = DataLoader(dataset, batch, sampler=sampler, collate_fn=len)
    batches, fetched, most = iter(loader), 0, 0
    asked_for.clear()
    for step, _ in enumerate(itertools.islice(batches, last := len(loader) * 9 // 10)):
        if step == last - 1:
            wait_for_fetches()
        while asked_for:
            fetched += sizes[asked_for.pop()].sum()
        most = max(most, fetched - delivered[step])
    return most


@pytest.mark.parametrize("join", [ConcatDataset, lambda parts: sum(parts[1:], parts[0])])
def test_the_members_of_a_concatenation_share_one_budget(asked_for, join):
    members = [dtd.DaskDataset(da.zeros((120, LARGE), dtype="u1", chunks=-1)) for _ in range(6)]
    ahead = most_ahead(join(members), np.full(720, LARGE), asked_for, shuffle=True)
    assert BUDGET / 2 < ahead <= 1.1 * BUDGET


def column(make, lengths, chunks):
    parts = [pd.Series(list(map(make, part)), dtype=object) for part in np.split(lengths, chunks)]
    return dd.from_delayed(list(map(dask.delayed, parts)), meta=parts[0][:0], verify_meta=False)


def sparse(lengths, chunks):
    def block(counts):
        starts = np.append(0, counts.cumsum())
        columns = np.concatenate(list(map(np.arange, counts))).astype("i4")
        parts = np.ones(starts[-1], "f4"), columns, starts.astype("i4")
        matrix = scipy.sparse.csr_matrix(parts, (len(counts), LARGE))
        return da.from_delayed(dask.delayed(matrix), matrix.shape, meta=matrix[:0, :0])

    return da.concatenate([block(part // 8) for part in np.split(lengths, chunks)])


KINDS = {
    "bytes": lambda *layout: column(lambda size: b"x" * size, *layout),
    "arrays": lambda *layout: column(lambda size: np.ones(size, "u1"), *layout),
    "objects": lambda *layout: column(lambda size: {"id": 1, "parts": [b"x" * size]}, *layout),
    "sparse": sparse,
}
# Each row's bytes, and where the chunks are cut.
LAYOUTS = {
    "even": (np.full(1000, LARGE), [500]),
    "uneven between chunks": (np.repeat([16, LARGE, 16], [3000, 600, 3000]), [3000, 3300, 3600]),
    "uneven inside chunks": (np.tile(np.repeat([16, LARGE], [3000, 300]), 2), [3300]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", KINDS)
def test_rows_count_as_what_they_really_take(asked_for, kind, layout):
    sizes, chunks = LAYOUTS[layout]
    with dtd.DaskDataset(KINDS[kind](sizes, chunks)) as dataset:
        assert BUDGET / 4 < most_ahead(dataset, sizes, asked_for, shuffle=False) <= 1.25 * BUDGET
