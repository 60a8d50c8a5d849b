import gc
import os
import threading
import weakref

import pytest

from dask_torch_data._sources import cache
from tests.support import wait_until
from tests.support.faults import _shell, shell  # noqa: F401

_earlier = set()


@pytest.fixture(autouse=True)
def _apart_from_earlier_caches(monkeypatch):
    gc.collect()
    monkeypatch.setattr(cache, "_open", weakref.WeakKeyDictionary())
    _earlier.update(cache_files())
    yield
    _earlier.clear()


def cache_files(pid="self"):
    """Return the status of each of the cache's files that a process has open, by its inode."""
    files = {}
    for entry in os.scandir(f"/proc/{pid}/fd"):
        try:
            if "torch-data-cache-" in os.readlink(entry.path):
                status = os.stat(entry.path)
                files[status.st_ino] = status
        except FileNotFoundError:
            pass
    return {inode: status for inode, status in files.items() if inode not in _earlier}


def wait_for_filling():
    wait_until(lambda: all(one.name != "torch-data-cache" for one in threading.enumerate()))


def filled(dataset):
    dataset[:]
    wait_for_filling()
    return dataset


def fetched_by(dataset, read):
    """Return what ``read()`` gives, and the bytes that it fetched and took from the cache."""
    before = dataset.stats(workers=True)
    result, after = read(), dataset.stats(workers=True)
    return (
        result,
        after.bytes_fetched - before.bytes_fetched,
        after.bytes_from_cache - before.bytes_from_cache,
    )
