"""Rows that a worker cannot send are an error at once, and the connection goes on working."""

import threading

import dask.array as da
import numpy as np
import pytest
from distributed import Client

import dask_torch_data as dtd


@pytest.mark.parametrize("direct", [True, False])
def test_a_value_that_cannot_be_pickled(cluster, direct):
    def with_a_lock(block):
        return np.array([threading.Lock() if row == 2 else row for row in block.tolist()], object)

    rows = da.arange(4, chunks=4)
    sources = rows, rows.map_blocks(with_a_lock, meta=np.empty(0, object))
    with Client(cluster, direct_to_workers=direct), dtd.DaskDataset(*sources) as dataset:
        with pytest.raises(dtd.DataUnavailableError, match=r"source 1: .*cannot be pickled.*lock"):
            dataset[2]
        assert dataset[3] == (3, 3)
