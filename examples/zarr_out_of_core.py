"""Train on a Zarr store that is never in memory as a whole, and is sorted by label.

The store holds noisy copies of E. Alpaydin and C. Kaynak's handwritten digits, from the UCI
repository, as shipped in scikit-learn.
"""

import tempfile
from pathlib import Path

import dask.array as da
import numpy as np
import torch
from distributed import Client, LocalCluster
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader

import dask_torch_data as dtd

COPIES, CHUNK_ROWS = 70, 500


def write_store(folder, images, labels):
    rows = np.tile(labels, COPIES).argsort(kind="stable") % len(labels)
    noise = np.random.default_rng(0).integers(0, 3, (len(rows), 64))
    pixels = (images[rows] + noise).astype("uint8")
    da.from_array(pixels, chunks=(CHUNK_ROWS, 64)).to_zarr(folder / "images.zarr")
    da.from_array(labels[rows], chunks=20_000).to_zarr(folder / "labels.zarr")


def train(folder):
    images = da.from_zarr(folder / "images.zarr").astype("float32") / 16  # runs on the workers
    dataset = dtd.DaskDataset(images, da.from_zarr(folder / "labels.zarr"), persist=False)
    sampler = dtd.DaskDistributedSampler(dataset, shuffle="block", pool_bytes=images.nbytes // 4)
    print(dataset, sampler, sep="\n")

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    with dataset:
        for batch, labels in DataLoader(dataset, batch_size=128, sampler=sampler):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch), labels).backward()
            optimizer.step()
    return model


def main():
    images, labels = load_digits(return_X_y=True)
    held_out = np.arange(len(labels)) % 5 == 0
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with tempfile.TemporaryDirectory() as folder:
        write_store(Path(folder), images[~held_out], labels[~held_out])
        with LocalCluster(n_workers=2, **options) as cluster, Client(cluster):
            model = train(Path(folder))
    guesses = model(torch.tensor((images[held_out] + 1) / 16).float()).argmax(dim=1).numpy()
    print(f"held-out accuracy {(guesses == labels[held_out]).mean():.1%}")


if __name__ == "__main__":
    main()
