"""The same behaviour, for every kind of source in every place that its chunks can be."""

import contextlib
import pickle
import uuid
from unittest import mock

import numpy as np
import psutil
import pytest
import scipy.sparse
import torch
from distributed import Client
from torch.utils.data import ConcatDataset, DataLoader, default_collate

import dask_torch_data as dtd
from tests.sources.kinds import KINDS, ROWS
from tests.support import local_cluster
from tests.support.oracle import assert_same, collated, pick, via_rows

HOMES = ["memory", "local on demand", "cluster on demand", "name"]
ORDER = [7, 2, 19, 7, 0, 3, 5, 4, 12, 15, 11, 1]
BATCHES = [ORDER[:5], ORDER[5:8], ORDER[8:], [15]]

pytestmark = pytest.mark.filterwarnings("ignore:This order takes rows from all chunks")


@pytest.fixture(scope="module")
def remote(cluster):
    with Client(cluster, set_as_default=False) as client:
        yield client


@contextlib.contextmanager
def opening(kind, home, client, **options):
    name = uuid.uuid4().hex
    if home == "name":
        dtd.publish(name, kind.lazy, client=client)
    data = {"memory": kind.memory, "name": name}.get(home, kind.lazy)
    try:
        with dtd.DaskDataset(
            kind.source(data),
            np.arange(ROWS),
            client=client if home.startswith(("cluster", "name")) else None,
            persist=False if home.endswith("on demand") else None,
            **options,
        ) as dataset:
            yield dataset
    finally:
        if home == "name":
            dtd.unpublish(name, client=client)


@pytest.fixture(
    scope="module", params=[(kind, home) for kind in KINDS for home in HOMES], ids=", ".join
)
def case(request, remote):
    """A dataset of one kind beside its row numbers, and all of its rows."""
    kind = KINDS[request.param[0]]
    with opening(kind, request.param[1], remote) as dataset:
        yield dataset, (kind.rows, np.arange(ROWS))


def test_reads(case):
    dataset, whole = case
    assert len(dataset) == ROWS
    for index in (0, 5, -1, ORDER, slice(None, None, -3), np.arange(ROWS) % 3 == 1, []):
        assert_same(dataset[index], pick(whole, index))
    assert_same(dataset.__getitems__(ORDER), [pick(whole, row) for row in ORDER])


def test_every_way_to_collate_gives_the_same_batches(case):
    dataset, whole = case
    expected = [collated(pick(whole, batch)) for batch in BATCHES]
    assert_same(list(DataLoader(dataset, batch_sampler=BATCHES)), expected)
    assert_same(list(DataLoader(dataset, batch_sampler=BATCHES, collate_fn=via_rows)), expected)
    halves = ConcatDataset([dataset.subset(slice(6)), dataset.subset(slice(6, None))])
    assert_same(list(DataLoader(halves, batch_sampler=BATCHES[1:2])), expected[1:2])
    untouched = dataset.subset(slice(None), transform=lambda row: row)
    assert_same(list(DataLoader(untouched, batch_sampler=BATCHES)), expected)


def test_read_ahead(case):
    dataset, whole = case
    with dataset.subset(slice(None)) as own:
        sampler = dtd.DaskDistributedSampler(own)
        order = sampler.generate_indices()
        expected = [collated(pick(whole, order[start : start + 3])) for start in range(0, ROWS, 3)]
        assert_same(list(DataLoader(own, batch_size=3, sampler=sampler)), expected)

        own.prefetch(ORDER)
        assert_same(own[ORDER[::-1]], pick(whole, ORDER[::-1]))


@pytest.mark.parametrize("home", HOMES)
@pytest.mark.parametrize("kind", KINDS)
def test_prefetched_rows_take_no_further_request(kind, home, remote):
    """A cache would fill in the background, with requests of its own."""
    whole = KINDS[kind].rows, np.arange(ROWS)
    with opening(KINDS[kind], home, remote, cache=False) as dataset:
        dataset.prefetch(ORDER)
        assert_same(dataset[ORDER[::-1]], pick(whole, ORDER[::-1]))
        requests = dataset.stats().requests
        assert_same(dataset[ORDER[3]], pick(whole, ORDER[3]))
        assert dataset.stats().requests == requests


def test_results_belong_to_the_caller(case):
    dataset, whole = case
    with dataset.subset(slice(None)) as own:
        for _ in ("as they are read", "from a prefetch"):
            kept = own[ORDER]
            first, again = own.__getitems__([7, 7])
            spoil(first)
            assert_same(again, pick(whole, 7))
            spoil(own[ORDER])
            spoil(list(DataLoader(own, batch_sampler=[ORDER])))
            assert_same(own[ORDER], pick(whole, ORDER))
            assert_same(kept, pick(whole, ORDER))
            own.prefetch(ORDER)


def spoil(value):
    """Change in place everything that can be changed."""
    if isinstance(value, dict):
        spoil(list(value.values()))
        value.clear()
    elif isinstance(value, tuple | list):
        for item in value:
            spoil(item)
        if isinstance(value, list):
            value.clear()
    elif torch.is_tensor(value):
        spoil((value.values() if value.is_sparse_csr else value).numpy())
    elif scipy.sparse.issparse(value):
        spoil([value.data, value.indices, value.indptr])
    elif isinstance(value, np.ndarray):
        spoil(list(value.flat) if value.dtype == object else None)
        value[...] = np.zeros((), value.dtype)


NUMERIC = ["scalars", "tiled", "wide", "fortran", "masked", "xarray", "series", "labels"]


@pytest.mark.parametrize("name", [*NUMERIC, "string series", "short windows"])
def test_batches_are_what_torch_makes_of_plain_rows(name):
    kind, rows = KINDS[name], [7, 2, 19, 7]
    (batch,) = DataLoader(dtd.DaskDataset(kind.source(kind.lazy)), batch_sampler=[rows])
    assert_same(batch, default_collate([(pick(kind.rows, row),) for row in rows]))


@pytest.mark.parametrize("name", KINDS)
def test_rows_survive_pickling_and_an_identity_transform(name):
    kind = KINDS[name]
    dataset = dtd.DaskDataset({"x": kind.source(kind.memory)})
    rows = pickle.loads(pickle.dumps(dataset.__getitems__([2, 3])))
    assert_same(default_collate(rows), collated({"x": pick(kind.rows, [2, 3])}))
    restacked = dataset.subset(slice(None), transform=lambda row: row)[[2, 3]]
    assert_same(collated(restacked), collated({"x": pick(kind.rows, [2, 3])}))


@pytest.mark.parametrize("name", ["csr", "times", "string series", "structured", "big-endian"])
def test_a_transform_may_build_its_own_rows(name):
    kind = KINDS[name]
    dataset = dtd.DaskDataset(kind.lazy, transform=lambda row: {"x": row[0]})
    expected = [collated({"x": pick(kind.rows, batch)}) for batch in ([1, 2], [2, 1])]
    assert_same(list(DataLoader(dataset, batch_sampler=[[1, 2], [2, 1]])), expected)


@pytest.mark.parametrize("name", KINDS)
def test_publishing_from_memory(name, remote):
    kind = KINDS[name]
    with opening(kind._replace(lazy=kind.memory), "name", remote) as dataset:
        assert_same(dataset[:][0], kind.rows)


def all_kinds(**options):
    sources = {name: kind.source(kind.lazy) for name, kind in KINDS.items()}
    with mock.patch("dask_torch_data._sources.alike.check_grids"):  # these windows are unrelated
        dataset = dtd.DaskDataset(sources, **options)
    return dataset, {name: kind.rows for name, kind in KINDS.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("on_cluster", "persist", "start"),
    [(True, True, "spawn"), (True, False, "fork"), (False, True, "fork"), (False, False, "fork")],
)
def test_loader_workers(remote, on_cluster, persist, start):
    dataset, whole = all_kinds(client=remote if on_cluster else None, persist=persist)
    with dataset:
        assert_same(dataset[ORDER], pick(whole, ORDER))
        sampler = dtd.DaskDistributedSampler(dataset)
        order = sampler.generate_indices()
        loader = DataLoader(
            dataset, 10, sampler=sampler, num_workers=1, multiprocessing_context=start, timeout=120
        )
        assert_same(list(loader), [collated(pick(whole, half)) for half in np.split(order, 2)])


@pytest.mark.slow
def test_every_kind_survives_the_loss_of_a_worker():
    with local_cluster() as cluster, Client(cluster, set_as_default=False) as client:
        dataset, whole = all_kinds(client=client)
        with dataset:
            assert_same(dataset[:], whole)
            victim, keys = max(client.has_what().items(), key=lambda held: len(held[1]))
            assert len(keys) > len(KINDS)
            (nanny,) = (one for one in cluster.workers.values() if one.worker_address == victim)
            psutil.Process(nanny.pid).kill()
            assert_same(dataset[:], whole)
            assert dataset.stats().retries > 0
