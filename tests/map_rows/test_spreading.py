"""Opening a `map_rows` gives each of the cluster's threads an equal share of its chunks."""

import math
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import numpy as np
import pytest
from distributed import futures_of
from hypothesis import given
from hypothesis import strategies as st

import dask_torch_data as dtd
from dask_torch_data._shipped.compat.placement import Capacity
from dask_torch_data._shipped.server.copies import Chunk, plan_moves
from dask_torch_data._stores import held
from tests.support import wait_until
from tests.support.shell import frozen, shell_cluster

ROWS = 120


@given(
    st.lists(st.tuples(st.integers(1, 100), st.sampled_from("abcd"), st.booleans()), max_size=40),
    st.dictionaries(
        st.sampled_from("abcde"), st.builds(Capacity, st.integers(1, 4), st.integers(-10, 500))
    ),
)
def test_moves_are_allowed_and_never_add_to_the_greatest_load(placed, workers):
    chunks = [Chunk(key, *one) for key, one in enumerate(placed)]
    moves = dict(plan_moves(chunks, workers))

    def greatest_load(moves):
        held = Counter()
        for chunk in chunks:
            held[moves.get(chunk, chunk.worker)] += chunk.nbytes
        return max((held[name] / one.threads for name, one in workers.items()), default=0)

    assert greatest_load(moves) <= greatest_load({})
    assert all(chunk.may_move and chunk.worker in workers for chunk in moves)
    for name in moves.values():
        received = sum(chunk.nbytes for chunk, to in moves.items() if to == name)
        assert received <= workers[name].free_bytes


@given(st.lists(st.sampled_from("abc"), max_size=60), st.tuples(*[st.integers(1, 4)] * 3))
def test_equal_chunks_end_up_in_proportion_to_the_threads(holders, threads):
    chunks = [Chunk(key, 10, worker, True) for key, worker in enumerate(holders)]
    workers = {name: Capacity(count, math.inf) for name, count in zip("abc", threads, strict=True)}
    moves = dict(plan_moves(chunks, workers))
    chunks = [chunk._replace(worker=moves.get(chunk, chunk.worker)) for chunk in chunks]
    for name, count in Counter(chunk.worker for chunk in chunks).items():
        assert count <= workers[name].threads * math.ceil(len(chunks) / sum(threads))
    assert plan_moves(chunks, workers) == []


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    with shell_cluster(tmp_path_factory.mktemp("cluster"), workers=1) as shell:
        yield shell


@pytest.fixture
def on_the_first(shell):
    """Twelve chunks that one worker computed before a second one, with two threads, joined."""
    shell.keep_workers(0)  # or the one that stays might be the last test's second
    shell.keep_workers(1)
    numbers = shell.client.persist(da.arange(ROWS, chunks=10))
    shell.client.gather(futures_of(numbers))
    shell.add_workers(1, "--nthreads=2")
    shell.client.wait_for_workers(2)  # until it runs
    return numbers


def rows_by_worker(shell, source):
    """Return the number of rows that each worker made, sorted."""
    mapped = dtd.map_rows(source, lambda row: (row, os.getpid()))
    with dtd.DaskDataset(mapped, client=shell.client) as dataset:
        ((rows, pids),) = dataset[:]
        assert np.array_equal(rows, np.arange(ROWS)) and not dataset.stats().retries
    return sorted(int((pids == shell.process(worker).pid).sum()) for worker in shell.workers())


def chunks_by_worker(shell, source):
    copies = shell.client.who_has(futures_of(source))
    return sorted(Counter(worker for workers in copies.values() for worker in workers).values())


@pytest.mark.slow
def test_a_worker_that_joined_later_gets_its_share_once_for_all_readers(shell, on_the_first):
    with dtd.DaskDataset(on_the_first, client=shell.client) as plain:
        assert chunks_by_worker(shell, on_the_first) == [12]
        with ThreadPoolExecutor(3) as ranks:
            shares = ranks.map(lambda _: rows_by_worker(shell, on_the_first), range(3))
            assert list(shares) == [[40, 80]] * 3
        assert chunks_by_worker(shell, on_the_first) == [4, 8]
        assert np.array_equal(plain[:][0], np.arange(ROWS))


@pytest.mark.slow
def test_chunks_that_are_restricted_to_a_worker_stay_there(shell):
    shell.keep_workers(2)
    numbers = shell.client.persist(da.arange(ROWS, chunks=10) + 0, workers=shell.busiest())
    assert rows_by_worker(shell, numbers) == [0, ROWS]


@pytest.mark.slow
def test_reading_starts_while_chunks_wait_to_move_and_follows_them(
    shell, on_the_first, monkeypatch
):
    monkeypatch.setattr(held, "_SPREAD_SECONDS", 0.1)
    (first,), *_ = shell.client.who_has(futures_of(on_the_first)).values()
    (second,) = set(shell.workers()) - {first}
    with frozen(shell.process(second)):
        dataset = dtd.DaskDataset(dtd.map_rows(on_the_first, np.negative), client=shell.client)
        assert dataset[7] == (-7,)
    with dataset:
        wait_until(lambda: chunks_by_worker(shell, on_the_first) == [4, 8])
        assert np.array_equal(dataset[:][0], -np.arange(ROWS))
