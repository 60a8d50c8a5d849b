import threading

import numpy as np
import torch

ROWS = 600
X, Y = np.arange(ROWS * 3, dtype="float32").reshape(ROWS, 3), np.arange(ROWS)


def plain(value):
    """Return a structure that compares by types and values."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.layout, value.to_dense().tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return isinstance(value, list), list(map(plain, value))
    return value.tolist() if isinstance(value, np.ndarray) else value


def labels_of(batches):
    """Check that every batch pairs X with Y, and return the rows' numbers."""
    rows = []
    for x, y in batches:
        np.testing.assert_array_equal(x, X[y.numpy()])
        rows += y.tolist()
    return rows


def loader_threads():
    return [one for one in threading.enumerate() if one.name == "torch-data-loader"]
