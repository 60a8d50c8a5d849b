"""The scheduler's CPU time for ``publish``, beside that for Dask's own ``persist``.

python -m benchmarks.publishing --chunks 10000 100000
"""

import argparse
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import dask.array as da
from distributed import Client, wait

import dask_torch_data as dtd
from benchmarks.cluster import Cluster, running
from benchmarks.workloads import WORKLOADS

TARGET = 1.3


def persist(data: da.Array, client: Client) -> da.Array:
    wait(persisted := client.persist(data))
    return persisted


def publish(data: da.Array, client: Client) -> da.Array:
    return dtd.publish("x", data, client=client)


def scheduler_seconds(contender, chunks: int) -> float:
    """Measure on a new cluster, since a scheduler slows down as its logs fill."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        running(Cluster(), WORKLOADS["tabular"].scaled(0.001), Path(scratch)) as address,
        Client(address) as client,
    ):
        before = client.run_on_scheduler(lambda: time.process_time())
        result = contender(da.arange(10 * chunks, chunks=10), client)
        seconds = client.run_on_scheduler(lambda: time.process_time()) - before
        assert result.blocks[-1].compute().tolist() == list(range(10 * chunks - 10, 10 * chunks))
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chunks", type=int, nargs="+", default=[10_000])
    print(f"| chunks | `persist`, s | `publish`, s | ratio | at most {TARGET} |\n{'|---' * 5}|")
    for chunks in parser.parse_args().chunks:
        # At the same time, so that a change in the machine's speed meets both.
        with ProcessPoolExecutor(2) as pool:
            theirs, ours = pool.map(scheduler_seconds, (persist, publish), (chunks, chunks))
        ratio = ours / theirs
        verdict = "met" if ratio <= TARGET else "missed"
        print(f"| {chunks:,} | {theirs:.1f} | {ours:.1f} | {ratio:.2f} | {verdict} |", flush=True)


if __name__ == "__main__":
    main()
