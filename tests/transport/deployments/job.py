"""Checks two epochs on the cluster that the environment names, and prints its requests."""

import sys

import dask_torch_data as dtd
from tests.support.rows import publish_numbered, read_epoch

if "publish" in sys.argv:
    publish_numbered(None)
dataset = dtd.DaskDataset("features", "labels")
read_epoch(dataset)
read_epoch(dataset, num_workers=2)
print(dataset.stats().requests)
