"""Pauses early in an epoch, for a line of input: ``trainer.py ADDRESS NUM_WORKERS LOADER``."""

import contextlib
import signal
import sys

import dask
from torch.utils.data import DataLoader

import dask_torch_data as dtd

signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
dask.config.set({"torch-data.read-ahead": "16KiB"})
dataset = dtd.DaskDataset("features", "labels", client=sys.argv[1])
sampler = dtd.DaskDistributedSampler(dataset)
kind = {"DataLoader": DataLoader, "DaskDataLoader": dtd.DaskDataLoader}[sys.argv[3]]
loader = kind(dataset, 50, sampler=sampler, num_workers=int(sys.argv[2]))
with contextlib.suppress(KeyboardInterrupt):
    for step, _ in enumerate(loader):
        if step == 5:
            print("reading", flush=True)
            if input() == "break":
                break
            print("going on", flush=True)
    else:
        sys.exit("The epoch was not cut short.")
