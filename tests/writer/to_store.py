"""The documented loop, as a job whose ranks a test can kill. It records what it predicts."""

import os
import signal
import sys
import time
from pathlib import Path

import dask

import dask_torch_data as dtd
from dask_torch_data._writer import formats
from tests.support import wait_until
from tests.writer.support import assert_whole, numbers, value_of


def predict(store, log, fault=None, rows=slice(None), **options):
    rank, log = int(os.environ["RANK"]), Path(log)

    def die(*_):
        signal.raise_signal(signal.SIGKILL)

    if fault == "late":
        wait_until(lambda: list(Path(store).glob("_unfinished/rows/*")))
    if fault == "killed while saving":
        formats.Zarr.save = die
    with dtd.Writer(like=numbers().subset(rows), store=store, **options) as writer:
        alone = {} if rows == slice(None) else {"num_replicas": 1}
        for step, (batch, index) in enumerate(dtd.DaskDataLoader(writer.remaining, 4, **alone)):
            if step == 2 and fault == "killed":
                wait_until(lambda: _stored_rows(store) == 30 + 8)
                die()
            if step == 2 and fault == "raises":
                raise ZeroDivisionError("in the model")
            with (log / f"{rank}-{os.getpid()}").open("a") as file:
                print(*index.tolist(), file=file)
            writer.write(index, value_of(batch))
        if fault == "slow":
            time.sleep(2 * dask.config.get("torch-data.timeout"))
    assert_whole(writer.result)


def _stored_rows(store):
    return sum(int(path.name.split("-")[2]) for path in Path(store).glob("_unfinished/rows/*"))


def as_rank(pipe, rank, ranks, timeout, arguments, options):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), AWS_EC2_METADATA_DISABLED="true")
    pipe.send("ready")
    pipe.recv()
    try:
        with dask.config.set({"torch-data.timeout": timeout}):
            pipe.send(predict(*arguments, **options))
    except Exception as error:
        pipe.send(error)


if __name__ == "__main__":
    predict(*sys.argv[1:])
