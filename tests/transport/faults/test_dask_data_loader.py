"""Dask workers fail in mid-epoch, and the loader's batches stay the same."""

import multiprocessing
import time

import dask
import pytest

import dask_torch_data as dtd
from tests.loader.support import loader_threads
from tests.support import wait_until
from tests.support.rows import BATCH, check, gives_up
from tests.support.shell import freeze, frozen

pytestmark = pytest.mark.parametrize("options", [{}, {"num_workers": 2}], ids=str)


def begin(dataset, options):
    """Return a loader that is a few batches into an epoch, its iterator, and the rows to come."""
    loader = dtd.DaskDataLoader(dataset, BATCH, shuffle=True, **options)
    batches, expected = iter(loader), iter(loader.sampler.generate_indices().reshape(-1, BATCH))
    for _ in range(5):
        check(next(batches), next(expected))
    return loader, batches, expected


def finish(batches, expected):
    for batch, indices in zip(batches, expected, strict=True):
        check(batch, indices)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["killed", "retired", "frozen, with copies"])
def test_the_epoch_goes_on(shell, dataset, options, fault):
    client, worker = shell.client, shell.busiest()
    _, batches, expected = begin(dataset, options)
    if fault == "killed":
        shell.kill(worker)
    elif fault == "retired":
        assert client.retire_workers([worker])
        shell.process(worker).wait(60)
    else:
        keys = [key for key, holders in client.who_has().items() if holders]
        client.sync(client.scheduler.replicate, keys=keys, n=2)
        freeze(shell.process(worker))
    try:
        finish(batches, expected)
    finally:
        if fault.startswith("frozen"):
            shell.kill(worker)
    assert dataset.stats(workers=True).retries > 0


@pytest.mark.slow
def test_a_frozen_worker_costs_one_time_out_and_no_row(shell, dataset, options):
    worker, others = shell.busiest(), set(multiprocessing.active_children())
    # With no gap, since a fetch may start in the background at any time, and keeps its time-out.
    with dask.config.set({"torch-data.timeout": 3}):
        loader, batches, expected = begin(dataset, options)
        with frozen(shell.process(worker)):
            with gives_up(f"{worker} for 3 s.*frozen"):
                for batch in batches:
                    check(batch, next(expected))
            began = time.monotonic()
            del batches
            if options:  # torch gives a loader worker five seconds to finish, then ends it
                wait_until(lambda: set(multiprocessing.active_children()) <= others)
            else:
                assert time.monotonic() - began < 3, "leaving the loop waited for the frozen worker"
            wait_until(lambda: not loader_threads())
    loader.load_state_dict(loader.state_dict())
    finish(loader, expected)
