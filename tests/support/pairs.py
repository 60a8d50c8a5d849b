import dask.array as da
import numpy as np
import pytest

import dask_torch_data as dtd

X = np.arange(4000 * 6, dtype="float32").reshape(4000, 6)
Y = np.arange(4000)


@pytest.fixture
def dataset(client):
    """X and Y on the cluster, in chunks that do not line up. Every epoch fetches them."""
    with dtd.DaskDataset(da.from_array(X, (450, 6)), da.from_array(Y, 700), cache=False) as dataset:
        yield dataset


def rows_of(batches):
    """Check that every batch pairs X with Y, and return the rows' numbers."""
    rows = []
    for x, y in batches:
        np.testing.assert_array_equal(np.asarray(x), X[np.asarray(y)])
        rows += np.atleast_1d(y).tolist()
    return rows
