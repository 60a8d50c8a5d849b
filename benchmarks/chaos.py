"""Ranks read and verify every row while Dask workers are killed, frozen, added and retired.

    python -m benchmarks.chaos [--faults 100] [--seed 0]

Four ranks share each epoch: the stock loader and DaskDataLoader, each with and without loader
workers. Each rank reads three datasets in step, so that every fault meets them all: one that is
persisted, one that is loaded on demand from Zarr, and one that map_rows makes on the Dask workers.

Every value is a function of its row's number, so a rank checks each batch against the indices that
its sampler defines, and the ranks' rows together must be each row once. Under DaskDataLoader, the
random numbers of map_rows must also be those of a run with no cluster.

The seed decides the faults and their victims; their timing is the machine's. A fault strikes once
every rank has read on after the one before.

The targets: no wrong, lost or repeated row, no hang, and flat memory.
"""

import argparse
import asyncio
import collections
import contextlib
import itertools
import logging
import multiprocessing
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import NamedTuple

import dask
import dask.array as da
import numpy as np
import psutil
from distributed import Client, Scheduler, Worker
from torch.utils.data import DataLoader

import dask_torch_data as dtd

ROWS, WIDTH = 24_000, 1100  # a batch is large enough to be put in shared memory
FEWER = 5  # map_rows has this many times fewer rows, and they are as many times wider
BATCHES = 96  # in an epoch of each dataset, over all ranks
LOADER_WORKERS = [0, 1, 0, 2]  # of each rank
IS_STOCK_LOADER = [True, True, False, False]
SHARED_MEMORY = [True, False, False, True]
RANKS = len(LOADER_WORKERS)
FEWEST, MOST = 2, 4  # Dask workers
READ_ON = 20  # batches of each dataset after a fault, which is more than were fetched before it
HANG = 120  # seconds in which a rank must read on
GROWTH = 1.1  # the most that counts as flat
SETTINGS = {
    "torch-data.read-ahead": "4MiB",  # or a whole epoch would be fetched before a fault strikes
    "distributed.scheduler.allowed-failures": 1000,  # these deaths are no task's fault
}
PROCESSES = multiprocessing.get_context("forkserver")


def serve(addresses, scheduler=None):
    """Be the scheduler, or one of its workers."""

    async def run():
        options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "dashboard": False}
        node = (
            Worker(scheduler, nthreads=1, **options) if scheduler else Scheduler(port=0, **options)
        )
        async with node:
            addresses.send(node.address)
            await node.finished()

    logging.disable()
    with dask.config.set(SETTINGS):
        asyncio.run(run())


def features_of(rows, width=WIDTH):
    return rows.astype(np.int32) * np.int32(width) + np.arange(width, dtype=np.int32)


def stored_features_of(rows):
    return ~features_of(rows)


def mapped_features_of(rows):
    return features_of(rows, WIDTH * FEWER)


def draw(row, rng):
    return rng.integers(2**62, size=1)


def expand(row, rng):
    """Be the function of map_rows. Like a decoder, it returns much more than it is given."""
    return mapped_features_of(row), draw(row, rng)


class Workload(NamedTuple):
    rows: int
    features_of: Callable
    sources: Callable  # returns the features and the rows' numbers
    order: dict  # the sampler's options


WORKLOADS = {
    "persisted": Workload(ROWS, features_of, lambda: ("features", "labels"), {}),
    "on demand": Workload(
        ROWS,
        stored_features_of,
        lambda: ("stored", "labels"),
        {"shuffle": "block", "pool_bytes": "18MB"},  # 8 of the 48 chunks
    ),
    "map_rows": Workload(
        ROWS // FEWER, mapped_features_of, lambda: (dtd.map_rows("numbers", expand), "numbers"), {}
    ),
}


def publish(folder):
    rows = da.arange(ROWS, chunks=1000)[:, None]
    shape = {"chunks": (1000, WIDTH), "dtype": np.int32}
    rows.map_blocks(stored_features_of, **shape).rechunk((500, WIDTH)).to_zarr(folder)
    dtd.publish("stored", da.from_zarr(folder), persist=False)
    dtd.publish("features", rows.map_blocks(features_of, **shape))
    dtd.publish("labels", da.arange(ROWS, chunks=1400))
    dtd.publish("numbers", da.arange(ROWS // FEWER, chunks=200))


class Reader:
    """One rank's loader of one workload, and the check of what it gives."""

    def __init__(self, name, rank, scheduler):
        self.name, self.rank, self.workload = name, rank, WORKLOADS[name]
        self.dataset = dtd.DaskDataset(*self.workload.sources(), client=scheduler)
        options = {"multiprocessing_context": "fork", "persistent_workers": True}
        options = {"num_workers": LOADER_WORKERS[rank], **options} if LOADER_WORKERS[rank] else {}
        kind = DataLoader if IS_STOCK_LOADER[rank] else dtd.DaskDataLoader
        self.loader = self.make_loader(kind, self.dataset, **options)
        self.reference = None
        if name == "map_rows" and kind is dtd.DaskDataLoader:
            local = dtd.DaskDataset(dtd.map_rows(np.arange(len(self.dataset)), draw))
            self.reference = self.make_loader(kind, local)

    def make_loader(self, kind, dataset, **options):
        sampler = dtd.DaskDistributedSampler(dataset, RANKS, self.rank, **self.workload.order)
        return kind(dataset, len(dataset) // BATCHES, sampler=sampler, **options)

    def read(self, epoch, results):
        """Yield after each batch. Then report the labels, the wrong rows and the retries so far."""
        self.loader.sampler.set_epoch(epoch)
        expected = self.loader.sampler.generate_indices().reshape(BATCHES // RANKS, -1)
        seen, right, drawn = [], [], []
        for (features, labels), indices in zip(self.loader, expected, strict=True):
            if self.name == "map_rows":
                features, draws = features
                drawn.append(draws.numpy().copy())
            same = features.numpy() == self.workload.features_of(indices[:, None])
            right.append(same.all(axis=1) & (labels.numpy() == indices))
            seen.append(labels.numpy().copy())
            yield
        right = np.concatenate(right)
        if self.reference:
            self.reference.set_epoch(epoch)
            promised = np.concatenate([draws for (draws,) in self.reference])
            right &= (np.concatenate(drawn) == promised).all(axis=1)
        retries = self.dataset.stats(workers=True).retries
        results.put((self.name, epoch, self.rank, np.concatenate(seen), (~right).sum(), retries))


def read(rank, scheduler, batches_read, last_epoch, epoch_of, results):
    """Be a rank."""
    dask.config.set({**SETTINGS, "torch-data.shared-memory": SHARED_MEMORY[rank]})
    readers = [Reader(name, rank, scheduler) for name in WORKLOADS]
    while epoch_of[rank] <= last_epoch.value:
        for _ in zip(*(one.read(epoch_of[rank], results) for one in readers), strict=True):
            batches_read[rank] += 1
        epoch_of[rank] += 1
        while min(epoch_of) < epoch_of[rank] <= last_epoch.value:  # as an all-reduce would
            time.sleep(0.01)


class Cluster:
    """A scheduler and workers, each in its own process, and the faults that befall them."""

    def __init__(self, stack, chance):
        self.stack, self.chance, self.workers = stack, chance, {}
        self.address, self.scheduler = self.start_node()
        self.client = stack.enter_context(Client(self.address))
        for _ in range(3):
            self.add()

    def start(self, target, *args):
        process = PROCESSES.Process(target=target, args=args)
        process.start()
        self.stack.callback(stop, process)
        return process

    def start_node(self, *scheduler):
        ours, theirs = PROCESSES.Pipe()
        process = self.start(serve, theirs, *scheduler)
        theirs.close()
        return ours.recv(), process

    def victim(self):
        return self.chance.choice(list(self.workers))

    def strike(self):
        faults = [self.freeze, self.freeze_then_kill, self.kill, self.retire, self.add]
        faults = faults[:-1] if len(self.workers) >= MOST else faults
        fault = self.chance.choices([*faults, self.kill_all], [3] * len(faults) + [1])[0]
        fault()
        while len(self.workers) < FEWEST:
            self.add()
        return fault.__name__.replace("_", " ")

    def add(self):
        address, process = self.start_node(self.address)
        self.workers[address] = process

    def kill(self):
        stop(self.workers.pop(self.victim()))

    def kill_all(self):
        while self.workers:
            stop(self.workers.popitem()[1])

    def retire(self):
        victim = self.victim()
        self.client.retire_workers([victim])
        (process := self.workers.pop(victim)).join(HANG)
        stop(process)

    def freeze(self):
        victim = self.victim()
        os.kill(self.workers[victim].pid, signal.SIGSTOP)
        time.sleep(self.chance.uniform(0.2, 3))
        os.kill(self.workers[victim].pid, signal.SIGCONT)

    def freeze_then_kill(self):
        process = self.workers.pop(self.victim())
        os.kill(process.pid, signal.SIGSTOP)
        time.sleep(self.chance.uniform(0.2, 1.5))
        stop(process)


def stop(process):
    if process.is_alive():
        for member in family(process):
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.join()


def family(process):
    parent = psutil.Process(process.pid)
    return [parent, *parent.children(recursive=True)]


class Ledger:
    """Checks that the ranks' rows of each epoch of a workload are every row, once."""

    def __init__(self, rows):
        self.rows, self.totals, self.retries = rows, collections.Counter(), {}
        self._open = collections.defaultdict(list)

    def enter(self, epoch, rank, labels, wrong, retries):
        self.totals.update(rows=len(labels), wrong=wrong)
        self.retries[rank] = retries
        self._open[epoch].append(labels)
        if len(self._open[epoch]) == RANKS:
            counts = np.bincount(np.concatenate(self._open.pop(epoch)), minlength=self.rows)
            self.totals.update(epochs=1, lost=(counts == 0).sum(), repeated=(counts > 1).sum())


def usage(ranks, scheduler):
    readers = [member for rank in ranks for member in family(rank)]
    return {
        "ranks' memory, MB": sum(one.memory_info().rss for one in readers) / 1e6,
        "ranks' open files": sum(one.num_fds() for one in readers),
        "scheduler's memory, MB": psutil.Process(scheduler.pid).memory_info().rss / 1e6,
    }


def run(faults, seed, stack):
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    cluster = Cluster(stack, random.Random(seed))
    publish(folder)

    batches_read, epoch_of = (PROCESSES.RawArray("q", RANKS) for _ in range(2))
    last_epoch, results = PROCESSES.RawValue("q", 2**62), PROCESSES.Queue()
    ledgers = {name: Ledger(workload.rows) for name, workload in WORKLOADS.items()}
    shared = cluster.address, batches_read, last_epoch, epoch_of, results
    ranks = [cluster.start(read, rank, *shared) for rank in range(RANKS)]

    def wait_for(condition):
        began = time.monotonic()
        while not condition():
            while not results.empty():
                name, *entry = results.get()
                ledgers[name].enter(*entry)
            if any(rank.exitcode for rank in ranks):
                sys.exit("A rank failed.")
            if time.monotonic() - began > HANG:
                sys.exit(f"A rank has hung for {HANG} s.")
            time.sleep(0.01)
        return time.monotonic() - began

    def read_on():
        goal = np.array(batches_read) + READ_ON
        return wait_for(lambda: (np.array(batches_read) >= goal).all())

    read_on()
    struck, waits, samples = collections.Counter(), [], []
    for number in range(1, faults + 1):
        struck[fault := cluster.strike()] += 1
        print(f"fault {number}: {fault}", end="", file=sys.stderr, flush=True)
        waits.append(read_on())
        print(f", read on after {waits[-1]:.1f} s", file=sys.stderr)
        samples.append(usage(ranks, cluster.scheduler))
    last_epoch.value = max(epoch_of) + 1
    wait_for(lambda: all(one.totals["epochs"] > last_epoch.value for one in ledgers.values()))
    wait_for(lambda: all(rank.exitcode == 0 for rank in ranks))
    return struck, waits, samples, ledgers


def report(struck, waits, samples, ledgers):
    """Print the summary, and tell whether the targets were met."""
    kinds = ", ".join(f"{count} {kind}" for kind, count in struck.most_common())
    lines = {"faults": f"{struck.total()}: {kinds}"}
    for name, ledger in ledgers.items():
        lines[f"{name}: rows verified; fetches retried"] = (
            f"{ledger.totals['rows']:,} in {ledger.totals['epochs']} epochs; "
            f"{sum(ledger.retries.values()):,}"
        )
    mistakes = [
        sum(ledger.totals[kind] for ledger in ledgers.values())
        for kind in ("wrong", "lost", "repeated")
    ]
    lines["wrong, lost, repeated"] = ", ".join(map(str, mistakes))
    lines[f"until every rank had read {READ_ON} more batches of each"] = (
        f"median {statistics.median(waits):.1f} s, longest {max(waits):.1f} s"
    )
    flat, quarter = True, max(len(samples) // 4, 1)
    for name in samples[0]:
        early, late = (
            statistics.median(sample[name] for sample in part[:quarter])
            for part in (samples[quarter:] or samples, samples[-quarter:])
        )
        lines[f"{name}: second and last quarter"] = f"{early:,.0f}, {late:,.0f}"
        flat &= "memory" not in name or late <= GROWTH * early
    print("| measure | result |\n|---|---|")
    print("\n".join(itertools.starmap("| {} | {} |".format, lines.items())))
    return flat and not any(mistakes)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.faults < 1:
        parser.error(f"--faults must be 1 or more, but it is {arguments.faults}")
    os.environ["OMP_NUM_THREADS"] = "1"
    PROCESSES.set_forkserver_preload(["distributed", "dask.array", "torch", "zarr"])
    with contextlib.ExitStack() as stack:
        met = report(*run(arguments.faults, arguments.seed, stack))
    sys.exit(0 if met else "A target was missed.")


if __name__ == "__main__":
    main()
