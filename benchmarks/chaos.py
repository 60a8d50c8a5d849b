"""Ranks read and verify every row while Dask workers are killed, frozen, and come and go.

    python -m benchmarks.chaos [--faults 100] [--seed 0]

Four ranks share each epoch: the stock loader and DaskDataLoader, each with and without loader
workers. Each rank reads three datasets in step, so that every fault meets them all: one that is
persisted, one that is loaded on demand from Zarr, and one that map_rows makes on the Dask workers.

Every value is a function of its row's number, so a rank checks each batch against the indices that
its sampler defines, and the ranks' rows together must be each row once. Under DaskDataLoader, the
random numbers of map_rows must also be those of a run with no cluster.

Each fault also meets what Dask cannot compute again: a running write, a finished result, data that
was published from memory, and a table in training. All of it is verified afterwards. Only the death
of all workers may lose any, but for the table, which a killed worker may set back to its last save.

The seed decides the faults and their victims; their timing is the machine's. A fault strikes once
every rank has read on after the one before.

The targets: no wrong, lost or repeated row, no other loss, no hang, and flat memory.
"""

import argparse
import asyncio
import collections
import contextlib
import faulthandler
import itertools
import logging
import multiprocessing
import os
import random
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import dask
import dask.array as da
import numpy as np
import psutil
from distributed import Adaptive, Client, Scheduler, Worker, futures_of
from torch.utils.data import DataLoader

import dask_torch_data as dtd
from dask_torch_data.embedding import ShardedTable

ROWS, WIDTH = 24_000, 1100  # a batch is large enough to be put in shared memory
FEWER = 5  # map_rows has this many times fewer rows, and they are as many times wider
BATCHES = 96  # in an epoch of each dataset, over all ranks
LOADER_WORKERS = [0, 1, 0, 2]  # of each rank
IS_STOCK_LOADER = [True, True, False, False]
SHARED_MEMORY = [True, False, False, True]
RANKS = len(LOADER_WORKERS)
KEPT_ROWS, TABLE_ROWS = 8_000, 1_000  # a write is several blocks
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
    faulthandler.register(signal.SIGUSR1)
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
        cache = bool(dask.config.get("torch-data.cache-limit"))
        self.dataset = dtd.DaskDataset(*self.workload.sources(), client=scheduler, cache=cache)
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


def scores_of(rows, turn):
    return features_of(rows[:, None]) + np.int32(turn)


class Belongings:
    """What Dask cannot compute again, and the count of how each fared."""

    def __init__(self, client, folder):
        self.client, self.folder = client, folder
        self.fates = collections.defaultdict(collections.Counter)
        self.wrong = self.steps = 0
        self.rows, self.ids = np.arange(KEPT_ROWS), np.arange(TABLE_ROWS)
        self.like = dtd.DaskDataset(da.arange(KEPT_ROWS, chunks=500), persist=False)
        self.table = ShardedTable.create("table", TABLE_ROWS, 8, init="zeros", lr=1)
        self.publish()
        self.write(0, threading.Event(), None)

    def publish(self):
        with dask.config.set({"torch-data.recipe-limit": 1}):
            dtd.publish("sent", scores_of(self.rows, -1), overwrite=True)

    def write(self, turn, begun, over):
        """Write half of the rows, and the rest slowly until the fault is ``over``."""
        batches = np.array_split(np.random.default_rng(turn).permutation(self.rows), 100)
        with dtd.Writer(f"scores {turn % 2}", like=self.like, overwrite=True) as writer:
            for number, rows in enumerate(batches):
                writer.write(rows, scores_of(rows, turn))
                if over and number >= len(batches) // 2:
                    begun.set()
                    over.wait(HANG if rows is batches[-1] else 0.05)

    def train(self, over):
        while not over.wait(0.02):
            self.table.push(self.ids, np.full(self.table.shape, -1))
            self.steps += 1
            self.verify_table()
        self.verify_table()

    def verify_table(self):
        self.wrong += (self.table.pull(self.ids) != self.steps).any(axis=1).sum()

    def verify(self, name, turn):
        with dtd.DaskDataset(name) as dataset:
            self.wrong += (dataset[:][0] != scores_of(self.rows, turn)).any(axis=1).sum()

    def meet(self, turn, strike):
        """Strike in the middle of a write and of training, and make again what that has lost."""
        self.table.save(self.folder)
        saved, begun, over = self.steps, threading.Event(), threading.Event()
        with ThreadPoolExecutor(2) as threads:
            writing = threads.submit(self.write, turn, begun, over)
            writing.add_done_callback(lambda _: begun.set())
            training = threads.submit(self.train, over)
            begun.wait()
            try:
                fault = strike()
            finally:
                over.set()

        def survived(subject, may_lose, *checks):
            try:
                for check in checks:
                    check()
            except dtd.DataUnavailableError as error:
                self.fates[subject]["may" if may_lose else "must not"] += 1
                if not may_lose:
                    print(f"\n{subject}: {error}", file=sys.stderr)
                return False
            self.fates[subject]["survived"] += 1
            return True

        all_died, this, last = fault == "kill all", f"scores {turn % 2}", f"scores {1 - turn % 2}"
        survived("finished result", all_died, lambda: self.verify(last, turn - 1))
        if not survived("running write", all_died, writing.result, lambda: self.verify(this, turn)):
            self.write(turn, begun, None)
        if not survived("published from memory", all_died, lambda: self.verify("sent", -1)):
            self.publish()
        if not survived("table", "kill" in fault, training.result):
            self.table, self.steps = ShardedTable.load(self.folder, "table", overwrite=True), saved
            self.verify_table()
        dtd.unpublish(last)
        self.names = this, "sent"
        return fault

    def have_second_copies(self):
        futures = futures_of(list(map(dtd.named_array, self.names)))
        return min(map(len, self.client.who_has(futures).values())) >= 2


class Cluster:
    """A scheduler and workers, each in its own process, and the faults that befall them."""

    def __init__(self, stack, chance):
        self.stack, self.chance, self.workers = stack, chance, {}
        self.address, self.scheduler = self.start_node()
        self.client = stack.enter_context(Client(self.address))
        self.scheduler_comm = self.client.scheduler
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

    def print_stacks(self):
        """Show where each worker is, since one of them may have hung."""
        for address, process in self.workers.items():
            print(f"\nThe worker at {address}:", file=sys.stderr, flush=True)
            if process.is_alive():
                os.kill(process.pid, signal.SIGUSR1)
                time.sleep(0.5)

    def victim(self):
        return self.chance.choice(list(self.workers))

    def strike(self):
        faults = [
            self.freeze,
            self.freeze_then_kill,
            self.kill,
            self.retire,
            self.scale_to_one,
            self.end_lifetimes,
            self.adapt,
            self.add,
        ]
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
        self.scale_down(self.client.retire_workers([self.victim()]))

    def scale_to_one(self):
        """Close workers whatever the scheduler answers, as ``cluster.scale`` does."""
        others = list(self.workers.keys() - {self.victim()})
        self.client.retire_workers(others)
        self.scale_down(others)

    def end_lifetimes(self):
        """Have all workers reach their lifetime before their successor is there."""
        old = list(self.workers)
        self.client.run(
            lambda dask_worker: dask_worker.loop.add_callback(dask_worker.close_gracefully)
        )
        self.add()
        for worker in old:
            self.workers[worker].join(HANG)
        self.scale_down(old)

    def adapt(self):
        """Let Dask's own policy bring the cluster to a new size."""
        size = self.chance.randint(1, MOST)
        adaptive = Adaptive(self, interval=0, minimum=size, maximum=size, wait_count=1)
        self.client.sync(adaptive.adapt)

    # What `Adaptive` needs of a cluster.
    plan = requested = observed = property(lambda self: set(self.workers))

    async def scale(self, count):
        while len(self.workers) < count:
            await asyncio.to_thread(self.add)

    def scale_down(self, workers):
        for worker in workers:
            stop(self.workers.pop(worker))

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
    with contextlib.suppress(psutil.NoSuchProcess):  # a worker that was retired ends by itself
        for member in family(process) if process.is_alive() else ():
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
    stack.push(lambda error, *_: error and cluster.print_stacks())
    publish(f"{folder}/stored")
    belongings = Belongings(cluster.client, f"{folder}/table")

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
                sys.exit(f"A rank or a second copy has hung for {HANG} s.")
            time.sleep(0.01)
        return time.monotonic() - began

    def read_on():
        goal = np.array(batches_read) + READ_ON
        return wait_for(lambda: (np.array(batches_read) >= goal).all())

    read_on()
    struck, waits, samples = collections.Counter(), [], []
    for number in range(1, faults + 1):
        struck[fault := belongings.meet(number, cluster.strike)] += 1
        print(f"fault {number}: {fault}", end="", file=sys.stderr, flush=True)
        waits.append(read_on())
        print(f", read on after {waits[-1]:.1f} s", file=sys.stderr)
        wait_for(belongings.have_second_copies)
        samples.append(usage(ranks, cluster.scheduler))
    last_epoch.value = max(epoch_of) + 1
    wait_for(lambda: all(one.totals["epochs"] > last_epoch.value for one in ledgers.values()))
    wait_for(lambda: all(rank.exitcode == 0 for rank in ranks))
    return struck, waits, samples, ledgers, belongings


def report(struck, waits, samples, ledgers, belongings):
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
    mistakes[0] += belongings.wrong
    lines["rows that were wrong, lost, repeated"] = ", ".join(map(str, mistakes))
    for subject, fates in belongings.fates.items():
        cause = "set back by a kill" if subject == "table" else "lost with all workers"
        counts = fates["survived"], fates["may"], fates["must not"]
        lines[f"{subject}: faults survived, {cause}, lost otherwise"] = ", ".join(map(str, counts))
        mistakes.append(fates["must not"])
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
    parser.add_argument(
        "--cache-limit", default="0", help="such as 100MB; faults meet only the rows beyond it"
    )
    arguments = parser.parse_args()
    if arguments.faults < 1:
        parser.error(f"--faults must be 1 or more, but it is {arguments.faults}")
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ["DASK_TORCH_DATA__CACHE_LIMIT"] = arguments.cache_limit  # for the ranks
    PROCESSES.set_forkserver_preload(["distributed", "dask.array", "torch", "zarr"])
    with contextlib.ExitStack() as stack:
        met = report(*run(arguments.faults, arguments.seed, stack))
    sys.exit(0 if met else "A target was missed.")


if __name__ == "__main__":
    main()
