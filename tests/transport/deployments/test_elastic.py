"""Clusters that shrink or stop when they look idle, and more than one cluster at a time."""

import time

import dask.array as da
import distributed
import numpy as np
import pytest
from torch.utils.data import DataLoader

import dask_torch_data as dtd
from tests.support import local_cluster, wait_until
from tests.support.rows import ROWS, check, numbered, publish_numbered, read_epoch
from tests.support.shell import shell_cluster

pytestmark = pytest.mark.slow


def test_idle_timeout_waits_for_a_slow_reader_but_not_for_an_idle_one(tmp_path):
    def shorten(dask_scheduler):  # only now, so that it does not strike while the cluster starts
        dask_scheduler.idle_timeout = 2
        check = dask_scheduler.periodic_callbacks["idle-timeout"]
        check.stop()
        check.callback_time = 100
        check.start()

    with shell_cluster(tmp_path, 1, scheduler_flags=["--idle-timeout=1h"]) as shell:
        publish_numbered(shell.client)
        shell.client.run_on_scheduler(shorten)
        with dtd.DaskDataset("features", "labels", client=shell.client) as dataset:
            dataset.prefetch(slice(None))  # so no read below needs the cluster
            for row in range(50):
                check(dataset[[row]], [row])
                time.sleep(0.1)
            assert "being idle" not in shell.log()
            wait_until(lambda: "being idle" in shell.log())


def test_adaptive_cluster_shrinks_under_a_reader_but_keeps_its_data():
    def shrink():
        cluster.adapt(minimum=0, maximum=2, interval="100ms", wait_count=1)
        # A retired worker goes on serving rows until its process has ended.
        wait_until(lambda: len(cluster.scheduler.workers) == len(cluster.workers) == 1, 60)

    with local_cluster(2) as cluster, cluster.get_client():
        with dtd.DaskDataset(*numbered()) as dataset:
            assert all(worker.has_what for worker in cluster.scheduler.workers.values())
            assert read_epoch(dataset, shrink) > 0
            read_epoch(dataset)
            assert len(cluster.scheduler.workers) == 1
        wait_until(lambda: not cluster.scheduler.workers, 60)


def test_two_clusters_with_the_same_names_and_keys(client, tmp_path):
    def same_keys(values):
        return da.from_array(values, chunks=500, name="twin")

    with shell_cluster(tmp_path, 1) as shell:
        clusters = {1: client, -1: shell.address}
        for sign, where in clusters.items():
            dtd.publish("data", sign * np.arange(ROWS), client=where)
        here, there = (
            dtd.DaskDataset("data", same_keys(sign * np.arange(ROWS)), client=where)
            for sign, where in clusters.items()
        )
        assert distributed.get_client() is client
        both = here + there
        loader = DataLoader(both, 100, sampler=(sampler := dtd.DaskDistributedSampler(both)))
        expected = np.concatenate([np.arange(ROWS), -np.arange(ROWS)])[sampler.generate_indices()]
        for column in zip(*loader, strict=True):
            np.testing.assert_array_equal(np.concatenate(column), expected)
        there.close()
    assert here[7] == (7, 7)
