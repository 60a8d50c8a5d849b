"""A lost chunk comes back with the same rows, or the read fails and says why."""

import os

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from torch.utils.data import DataLoader

import dask_torch_data as dtd

CHANGED = "was computed again, and has different rows now.*deterministic"


def from_files(directory):
    paths = [directory / f"{number}.npy" for number in range(4)]
    for number, path in enumerate(paths):
        np.save(path, np.arange(500) + 500 * number)
    parts = [da.from_delayed(dask.delayed(np.load)(path), (500,), np.int64) for path in paths]
    return da.concatenate(parts), paths


def read_pairs(dataset, strike, **options):
    """Read an epoch in which every label must equal its feature."""
    sampler = dtd.DaskDistributedSampler(dataset)
    for step, (features, labels) in enumerate(DataLoader(dataset, 20, sampler=sampler, **options)):
        assert features.tolist() == labels.tolist()
        if step == 2:
            strike()


@pytest.fixture
def lose_all(shell):
    def lose_all():
        for worker in shell.workers():
            shell.kill(worker)
        shell.start_worker()

    return lose_all


@pytest.mark.parametrize("num_workers", [0, 1])
def test_impure_graph(shell, lose_all, num_workers):
    noise = da.zeros(2000, chunks=500).map_blocks(lambda z: np.random.default_rng().random(z.shape))
    features = dtd.publish("features", noise, client=shell.client)
    labels = shell.client.compute(features).result()
    dataset = dtd.DaskDataset("features", labels, client=shell.client)
    with dataset, pytest.raises(dtd.DataUnavailableError, match=f"of 'features' {CHANGED}"):
        read_pairs(dataset, lose_all, num_workers=num_workers)


def test_shuffle_whose_rows_arrive_in_another_order(shell, lose_all, tmp_path):
    def as_they_arrive(part, marker=tmp_path / "again"):  # what a shuffle does by chance
        return part.sort_values("id", ascending=marker.exists())

    def strike():
        (tmp_path / "again").touch()
        lose_all()

    frame = dd.from_pandas(pd.DataFrame({"id": range(2000)}), npartitions=4)
    shuffled = frame.shuffle("id", shuffle_method="p2p").map_partitions(as_they_arrive)
    ids = dtd.publish("ids", shuffled["id"], client=shell.client)
    labels = np.concatenate(shell.client.gather(list(ids.dask.values())[:4]))
    dataset = dtd.DaskDataset("ids", labels, client=shell.client)
    with dataset, pytest.raises(dtd.DataUnavailableError, match=f"of 'ids' {CHANGED}"):
        read_pairs(dataset, strike)


@pytest.mark.parametrize("change", ["one value", "two rows swapped", "shorter"])
def test_rewritten_file(shell, lose_all, tmp_path, change):
    data, paths = from_files(tmp_path)
    dtd.publish("features", data, client=shell.client)
    rows = np.load(paths[2])
    if change == "one value":
        rows[311] += 1
    elif change == "two rows swapped":
        rows[[311, 312]] = rows[[312, 311]]
    np.save(paths[2], rows[:-1] if change == "shorter" else rows)
    with dtd.DaskDataset("features", np.arange(2000), client=shell.client) as dataset:
        with pytest.raises(dtd.DataUnavailableError, match=f"2\\) of 'features' {CHANGED}"):
            read_pairs(dataset, lose_all)
        assert dataset[:1000][0].tolist() == list(range(1000))
    later = dtd.DaskDataset("features", client=shell.client)
    with later, pytest.raises(dtd.DataUnavailableError, match=CHANGED):
        later[1311]


def test_deleted_file(shell, lose_all, tmp_path):
    data, paths = from_files(tmp_path)
    dtd.publish("features", data, client=shell.client)
    paths[1].unlink()
    with dtd.DaskDataset("features", np.arange(2000), client=shell.client) as dataset:
        match = "of 'features' cannot be computed: FileNotFoundError.*restore"
        with pytest.raises(dtd.DataUnavailableError, match=match) as caught:
            read_pairs(dataset, lose_all)
    assert caught.value.__cause__.filename == str(paths[1])


def test_scattered_data(shell, lose_all):
    with dask.config.set({"torch-data.recipe-limit": 1}):
        dtd.publish("features", np.arange(2000), client=shell.client)
    dataset = dtd.DaskDataset("features", np.arange(2000), client=shell.client)
    match = "of 'features' is lost.*scattered to a worker that died.*Publish the data again"
    with dataset, pytest.raises(dtd.DataUnavailableError, match=match):
        read_pairs(dataset, lose_all)
    with pytest.raises(dtd.DataUnavailableError, match=r"'features'.*scattered.*Publish"):
        dtd.DaskDataset("features", client=shell.client)


def test_an_array_published_from_memory_outlives_its_workers(shell, lose_all):
    dtd.publish("features", np.arange(2000), client=shell.client)
    with dtd.DaskDataset("features", np.arange(2000), client=shell.client) as dataset:
        read_pairs(dataset, lose_all)
        assert dataset.stats().retries > 0


@pytest.mark.slow
def test_chunk_that_kills_its_workers(shell, tmp_path):
    def fatal_once_marked(block, marker=tmp_path / "fatal"):
        return os._exit(1) if marker.exists() else block

    def allow(dask_scheduler, failures):
        dask_scheduler.allowed_failures = failures

    data = da.arange(10, chunks=10).map_blocks(fatal_once_marked, dtype=np.int64)
    shell.client.run_on_scheduler(allow, failures=0)
    with dtd.DaskDataset(data, client=shell.client) as dataset:
        (tmp_path / "fatal").touch()
        locations = dataset._reader.rows.backends[0].locations  # other tests' chunks may linger
        shell.kill(locations.workers[locations.worker_of[0]])
        with pytest.raises(dtd.DataUnavailableError, match=r"source 0.*died.*allowed-failures"):
            dataset[0]
    shell.client.run_on_scheduler(allow, failures=3)
