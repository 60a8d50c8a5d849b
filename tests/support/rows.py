"""Data whose every value tells its row, and epochs that check all of them."""

import contextlib
import time

import dask
import dask.array as da
import numpy as np
import pytest
from torch.utils.data import DataLoader, default_collate, get_worker_info

import dask_torch_data as dtd

ROWS, WIDTH, BATCH = 3000, 16, 50

# A few batches, so that most of an epoch is still to be fetched when a fault strikes.
LITTLE_READ_AHEAD = {"torch-data.read-ahead": "16KiB"}


def numbered():
    """Return features and labels, whose chunks do not line up and need no other chunk."""
    features = da.arange(ROWS, chunks=250)[:, None].map_blocks(
        lambda rows, width=WIDTH: rows * width + range(width), chunks=(250, WIDTH), dtype=np.int64
    )
    return features, da.arange(ROWS, chunks=400)


def publish_numbered(client):
    for name, data in zip(("features", "labels"), numbered(), strict=True):
        dtd.publish(name, data, client=client)


def check(batch, indices):
    features, labels = map(np.asarray, batch)
    assert labels.tolist() == list(indices)
    np.testing.assert_array_equal(features, labels[:, None] * WIDTH + np.arange(WIDTH))


def with_retries(rows):
    """Collate a batch, and add the retries that this loader worker has made so far."""
    return *default_collate(rows), get_worker_info().dataset.stats().retries


def read_epoch(dataset, strike=lambda: None, *, shuffle=True, **options):
    """Check an epoch's rows and their order, with ``strike()`` early in it. Return the retries."""
    sampler = dtd.DaskDistributedSampler(dataset, shuffle=shuffle)
    batches = sampler.generate_indices().reshape(-1, BATCH).tolist()
    assert len(batches) == ROWS // BATCH
    collate_fn = with_retries if options.get("num_workers") else None
    loader = DataLoader(dataset, BATCH, sampler=sampler, collate_fn=collate_fn, **options)
    retries = 0
    for step, (batch, indices) in enumerate(zip(loader, batches, strict=True)):
        check(batch[:2], indices)
        retries = max([retries, *batch[2:]])
        if step == 5:
            strike()
    return retries + dataset.stats().retries


@contextlib.contextmanager
def gives_up(match, timeout=3):
    """Expect an error after one time-out. A second wait for the same rows would be too late."""
    with dask.config.set({"torch-data.timeout": timeout}):
        began = time.monotonic()
        with pytest.raises(dtd.DataUnavailableError, match=match) as caught:
            yield caught
        assert time.monotonic() - began < 2 * timeout


def held_keys(client):
    return client.run_on_scheduler(lambda dask_scheduler: set(dask_scheduler.tasks))
