import json
from functools import partial

import dask.array as da
import numpy as np
import torch

import dask_torch_data as dtd

MODES = ["sequential", "shuffled", "stateless", "block", "weighted"]


def samplers(mode, rows, **options):
    """Return a maker of samplers, called with ``(num_replicas, rank)``. Row i holds (i,)."""
    dataset = [(row,) for row in range(rows)]
    if mode == "block":
        dataset = dtd.DaskDataset(da.arange(rows, chunks=2, dtype="int64"), persist=False)
    defaults = {
        "sequential": {"shuffle": False},
        "shuffled": {},
        "stateless": {"shuffle": "stateless"},
        "block": {"shuffle": "block", "pool_bytes": 64},
        "weighted": {"weights": 1 + np.arange(rows) % 3},
    }[mode]
    return partial(dtd.DaskDistributedSampler, dataset, **{**defaults, **options})


def order_of(make, epoch=0):
    sampler = make(1, 0)
    sampler.set_epoch(epoch)
    return sampler.generate_indices().tolist()


def through_json(state):
    return json.loads(json.dumps(state))


def rows_of(batches):
    return [row for (batch,) in batches for row in torch.as_tensor(batch).reshape(-1).tolist()]
