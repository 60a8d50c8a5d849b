"""What is fetched follows what is delivered, whoever reads and in whatever order."""

import logging
import multiprocessing
import sys

import dask.array as da
import numpy as np
import pytest
from torch.utils.data import ConcatDataset, DataLoader, default_collate, get_worker_info

import dask_torch_data as dtd
from dask_torch_data._read import reader
from dask_torch_data._sources.row_reader import RowReader
from tests.support.processes import run_processes, wait_for_fetches

ROWS, BATCH = 20_000, 50


@pytest.fixture
def numbers(client):
    with dtd.DaskDataset(da.arange(ROWS, chunks=ROWS // 4)) as dataset:
        yield dataset


def stats_of(dataset):
    return [member.stats() for member in getattr(dataset, "datasets", [dataset])]


def with_stats(rows):
    worker = get_worker_info()
    return default_collate(rows), worker and {worker.id: stats_of(worker.dataset)}


def epoch_of(dataset, sampler, after_each=lambda: None, **options):
    """Return the rows, bytes fetched for each one delivered, and requests for each batch."""
    loader = DataLoader(dataset, BATCH, sampler=sampler, collate_fn=with_stats, **options)
    rows, of_workers = [], {}
    for (batch,), stats in loader:
        rows += batch.tolist()
        of_workers.update(stats or {})
        after_each()
    stats = [one for each in (stats_of(dataset), *of_workers.values()) for one in each]
    fetched = sum(one.bytes_fetched for one in stats) / (8 * len(rows))
    return rows, fetched, sum(one.requests for one in stats) / len(loader)


def be_a_rank(rank, dataset, sampler, in_step, workers):
    sampler.num_replicas, sampler.rank = 2, rank
    options = {"num_workers": 2, "multiprocessing_context": workers} if workers else {}
    rows, fetched, requests = epoch_of(dataset, sampler, lambda: in_step.wait(120), **options)
    assert rows == sampler.generate_indices().tolist()
    assert 1 <= fetched < 1.1 and requests < 0.4, (fetched, requests)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "workers"),
    [
        ("fork", None),
        ("fork", "fork"),
        pytest.param("spawn", None, marks=pytest.mark.slow),
        pytest.param("fork", "spawn", marks=pytest.mark.slow),
        ("spawn", "fork"),
        pytest.param("spawn", "spawn", marks=pytest.mark.slow),
    ],
)
def test_ranks_from_one_parent_each_read_ahead_their_own_rows(numbers, ranks, workers):
    sampler = dtd.DaskDistributedSampler(numbers)
    in_the_parent = iter(DataLoader(numbers, BATCH, sampler=sampler))
    rows = next(in_the_parent)[0].tolist()
    shared = numbers, sampler, multiprocessing.get_context(ranks).Barrier(2), workers
    run_processes(ranks, be_a_rank, (0, *shared), (1, *shared))
    rows += [row for (batch,) in in_the_parent for row in batch.tolist()]
    assert rows == sampler.generate_indices().tolist()
    assert numbers.stats().requests < 0.2 * ROWS / BATCH


@pytest.mark.parametrize("join", [ConcatDataset, lambda parts: parts[0] + parts[1]])
def test_a_concatenation_is_read_ahead_in_loader_workers(numbers, join):
    whole = join([numbers.subset(slice(7000)), numbers.subset(slice(7000, None))])
    sampler = dtd.DaskDistributedSampler(whole)
    rows, fetched, requests = epoch_of(whole, sampler, num_workers=2)
    assert rows == sampler.generate_indices().tolist()
    assert 1 <= fetched < 1.1 and requests < 1  # without read-ahead, a batch takes at least two


def test_loader_workers_that_deliver_out_of_order():
    def unevenly(batch):
        """Some batches are held back until others, which were asked for later, are delivered."""
        if batch[0][0] % 8 == 0 and is_held.acquire(block=False):
            with progress:
                goal = min(delivered.value + 3, ROWS // BATCH - 8)
                progress.wait_for(lambda: delivered.value >= goal, 5)
            is_held.release()
        return batch

    def count():
        with progress:
            delivered.value += 1
            progress.notify_all()

    fork = multiprocessing.get_context("fork")
    progress, delivered, is_held = fork.Condition(), fork.RawValue("i"), fork.Lock()
    # With no cluster, only the rows' own bytes are counted, and not those of the messages.
    numbers = dtd.DaskDataset(np.arange(ROWS), batch_transform=unevenly)
    sampler = dtd.DaskDistributedSampler(numbers)
    options = {"num_workers": 3, "in_order": False, "multiprocessing_context": fork}
    rows, fetched, _ = epoch_of(numbers, sampler, count, **options)
    assert rows != sampler.generate_indices().tolist() and sorted(rows) == list(range(ROWS))
    assert fetched <= 1.5


def in_groups(batches, size, change):
    return [one for at in range(0, len(batches), size) for one in change(batches[at : at + size])]


# From the sampler's batches, those that are really read.
DEPARTURES = {
    "swapped in pairs": lambda batches: in_groups(batches, 2, reversed),
    "reversed by tens": lambda batches: in_groups(batches, 10, reversed),
    "runs out of turn": lambda batches: in_groups(batches, 40, lambda b: b[20:] + b[:20]),
    "sorted from early on": lambda batches: batches[:10] + list(map(sorted, batches[10:])),
    "sorted from halfway": lambda batches: batches[:200] + list(map(sorted, batches[200:])),
    "sorted now and then": lambda batches: in_groups(batches, 7, lambda b: [sorted(b[0]), *b[1:]]),
    "each one twice": lambda batches: in_groups(batches, 1, lambda b: b * 2),
}


@pytest.mark.parametrize("departure", DEPARTURES)
def test_reads_that_stop_matching(departure):
    dataset = dtd.DaskDataset(np.arange(ROWS))
    sampler = dtd.DaskDistributedSampler(dataset)
    running = iter(sampler)
    batches = np.fromiter(running, int, ROWS - BATCH).reshape(-1, BATCH).tolist()
    for indices in DEPARTURES[departure](batches):
        assert dataset[indices][0].tolist() == indices
    wait_for_fetches()
    assert dataset.stats().bytes_fetched <= 1.5 * 8 * dataset.stats().rows


def test_the_work_of_prefetch_does_not_grow_with_the_calls(monkeypatch):
    def work_of(calls):
        """Count this thread's lines of Python, and the rows whose index is sorted again."""
        work[:] = 0
        tracer = sys.gettrace()
        sys.settrace(count_line)
        try:
            prefetch_and_read(calls)
        finally:
            sys.settrace(tracer)
        return work.copy()

    def count_line(frame, event, argument):
        if "dask_torch_data" in frame.f_code.co_filename:
            work[0] += 1
            return count_line

    def merge(newer, older, oldest, real=reader._merged):
        work[1] += len(newer[0]) + len(older[0])
        return real(newer, older, oldest)

    def prefetch_and_read(calls):
        for indices in order[calls].tolist():
            dataset.prefetch(indices)
            assert dataset[indices][0].tolist() == indices

    monkeypatch.setattr(reader, "_merged", merge)
    dataset, work = dtd.DaskDataset(np.arange(40_000)), np.zeros(2, int)
    order = np.random.default_rng(0).permutation(40_000).reshape(10_000, 4)
    first = work_of(slice(500))
    for indices in order[500:-500]:
        dataset.prefetch(indices)
    wait_for_fetches()
    last = work_of(slice(-500, None))
    assert last[0] < 1.25 * first[0] and 0 < last[1] < 3 * first[1]
    assert dataset.stats().requests == 10_000


@pytest.mark.parametrize("way", ["sampler", "prefetch"])
def test_a_failed_read_ahead_is_logged_and_the_rows_come_even_so(monkeypatch, caplog, way):
    def fail_once(self, *arguments, read=RowReader.read):
        if failures:
            raise failures.pop()
        return read(self, *arguments)

    dataset, failures = dtd.DaskDataset(np.arange(ROWS)), [OSError("bad checksum")]
    monkeypatch.setattr(RowReader, "read", fail_once)
    if way == "prefetch":
        dataset.prefetch(range(BATCH))
    sampler = dtd.PrefetchSampler(range(ROWS), dataset) if way == "sampler" else range(BATCH)
    assert epoch_of(dataset, sampler)[0] == list(sampler)
    (record,) = [one for one in caplog.records if one.name.startswith("dask_torch_data")]
    assert record.levelno == logging.WARNING and "bad checksum" in record.getMessage()
