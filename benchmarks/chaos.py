"""Ranks read and verify every row while Dask workers are killed, frozen, added and retired.

    python -m benchmarks.chaos [--faults 100] [--seed 0]

Four ranks share each epoch: the stock loader and DaskDataLoader, each with and without loader
workers. Every value is a function of its row's number, so a rank checks each batch against the
indices that its sampler defines, and the ranks' rows together must be each row once. The seed
decides the faults and their victims; their timing is the machine's. A fault strikes once every
rank has read on after the one before.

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
import time

import dask
import dask.array as da
import numpy as np
import psutil
from distributed import Client, Scheduler, Worker

import dask_torch_data as dtd

ROWS, WIDTH, BATCH = 24_000, 1100, 250  # a batch is large enough to be put in shared memory
LOADER_WORKERS = [0, 1, 0, 2]  # of each rank
IS_STOCK_LOADER = [True, True, False, False]
SHARED_MEMORY = [True, False, False, True]
FEWEST, MOST = 2, 4  # Dask workers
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


def read(rank, scheduler, batches_read, last_epoch, epoch_of, results):
    """Be a rank. Report each epoch's labels, its wrong rows and the retries so far."""
    from torch.utils.data import DataLoader

    dask.config.set({**SETTINGS, "torch-data.shared-memory": SHARED_MEMORY[rank]})
    dataset = dtd.DaskDataset("features", "labels", client=scheduler)
    sampler = dtd.DaskDistributedSampler(dataset, len(LOADER_WORKERS), rank)
    options = {"multiprocessing_context": "fork", "persistent_workers": True}
    options = {"num_workers": LOADER_WORKERS[rank], **options} if LOADER_WORKERS[rank] else {}
    kind = DataLoader if IS_STOCK_LOADER[rank] else dtd.DaskDataLoader
    loader = kind(dataset, BATCH, sampler=sampler, **options)
    while epoch_of[rank] <= last_epoch.value:
        sampler.set_epoch(epoch_of[rank])
        seen, wrong = [], 0
        expected = sampler.generate_indices().reshape(-1, BATCH)
        for (features, labels), indices in zip(loader, expected, strict=True):
            right = (features.numpy() == features_of(indices[:, None])).all(axis=1)
            wrong += int((~right | (labels.numpy() != indices)).sum())
            seen.append(labels.numpy().copy())
            batches_read[rank] += 1
        retries = dataset.stats(workers=True).retries
        results.put((epoch_of[rank], rank, np.concatenate(seen), wrong, retries))
        epoch_of[rank] += 1
        while min(epoch_of) < epoch_of[rank] <= last_epoch.value:  # as an all-reduce would
            time.sleep(0.01)


def features_of(rows, width=WIDTH):
    return (rows * width + np.arange(width)).astype(np.int32)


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
    """Checks that the ranks' rows of each epoch are every row, once."""

    def __init__(self):
        self.totals = collections.Counter()
        self.retries = {}
        self._open = collections.defaultdict(list)

    def enter(self, epoch, rank, labels, wrong, retries):
        self.totals.update(rows=len(labels), wrong=wrong)
        self.retries[rank] = retries
        self._open[epoch].append(labels)
        if len(self._open[epoch]) == len(LOADER_WORKERS):
            counts = np.bincount(np.concatenate(self._open.pop(epoch)), minlength=ROWS)
            self.totals.update(epochs=1, lost=(counts == 0).sum(), repeated=(counts > 1).sum())


def usage(ranks, scheduler):
    readers = [member for rank in ranks for member in family(rank)]
    return {
        "ranks' memory, MB": sum(one.memory_info().rss for one in readers) / 1e6,
        "ranks' open files": sum(one.num_fds() for one in readers),
        "scheduler's memory, MB": psutil.Process(scheduler.pid).memory_info().rss / 1e6,
    }


def run(faults, seed, stack):
    cluster = Cluster(stack, random.Random(seed))
    rows = da.arange(ROWS, chunks=1000)[:, None]
    dtd.publish("features", rows.map_blocks(features_of, chunks=(1000, WIDTH), dtype=np.int32))
    dtd.publish("labels", da.arange(ROWS, chunks=1400))

    batches_read, epoch_of = (PROCESSES.RawArray("q", len(LOADER_WORKERS)) for _ in range(2))
    last_epoch, results, ledger = PROCESSES.RawValue("q", 2**62), PROCESSES.Queue(), Ledger()
    shared = cluster.address, batches_read, last_epoch, epoch_of, results
    ranks = [cluster.start(read, rank, *shared) for rank in range(len(LOADER_WORKERS))]

    def wait_for(condition):
        began = time.monotonic()
        while not condition():
            while not results.empty():
                ledger.enter(*results.get())
            if any(rank.exitcode for rank in ranks):
                sys.exit("A rank failed.")
            if time.monotonic() - began > HANG:
                sys.exit(f"A rank has hung for {HANG} s.")
            time.sleep(0.01)
        return time.monotonic() - began

    def read_on():  # by more than can have been fetched before
        goal = np.array(batches_read) + 30
        return wait_for(lambda: (np.array(batches_read) >= goal).all())

    read_on()
    struck, waits, samples = collections.Counter(), [], []
    for _ in range(faults):
        struck[cluster.strike()] += 1
        waits.append(read_on())
        samples.append(usage(ranks, cluster.scheduler))
    last_epoch.value = max(epoch_of) + 1
    wait_for(lambda: ledger.totals["epochs"] > last_epoch.value)
    wait_for(lambda: all(rank.exitcode == 0 for rank in ranks))
    return struck, waits, samples, ledger


def report(struck, waits, samples, ledger):
    """Print the summary, and tell whether the targets were met."""
    totals = ledger.totals
    kinds = ", ".join(f"{count} {kind}" for kind, count in struck.most_common())
    lines = {
        "faults": f"{struck.total()}: {kinds}",
        "rows verified": f"{totals['rows']:,} in {totals['epochs']} epochs",
        "wrong, lost, repeated": f"{totals['wrong']}, {totals['lost']}, {totals['repeated']}",
        "fetches retried": f"{sum(ledger.retries.values()):,}",
        "until every rank had read 30 more batches": (
            f"median {statistics.median(waits):.1f} s, longest {max(waits):.1f} s"
        ),
    }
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
    return flat and not totals["wrong"] + totals["lost"] + totals["repeated"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.faults < 1:
        parser.error(f"--faults must be 1 or more, but it is {arguments.faults}")
    os.environ["OMP_NUM_THREADS"] = "1"
    PROCESSES.set_forkserver_preload(["distributed", "dask.array", "torch"])
    with contextlib.ExitStack() as stack:
        met = report(*run(arguments.faults, arguments.seed, stack))
    sys.exit(0 if met else "A target was missed.")


if __name__ == "__main__":
    main()
