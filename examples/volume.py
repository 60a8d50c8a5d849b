"""Segment a volume in an HDF5 file: train on crops around the foreground, then predict in tiles.

The volume is made up: a few faint balls in noise. With DASK_SCHEDULER_ADDRESS set, this uses that
cluster, whose workers must see the folder. Otherwise it runs on local threads.
"""

import argparse
import tempfile
from pathlib import Path

import dask.array as da
import h5py
import numpy as np
import torch
from torch import nn

import dask_torch_data as dtd


def write_volume(group, shape, seed):
    rng = np.random.default_rng(seed)
    places = np.stack(np.indices(shape), axis=-1)
    mask = np.zeros(shape, bool)
    for centre in rng.uniform(0, shape, (12, 3)):
        mask |= np.linalg.norm(places - centre, axis=-1) < rng.uniform(4, 7)
    image = mask + rng.normal(0, 0.7, shape)
    group.create_dataset("image", data=image, dtype="float32", chunks=(16, 32, 32))
    group.create_dataset("mask", data=mask, dtype="uint8", chunks=(16, 32, 32), compression="gzip")


def flip(crop, rng):
    axes = tuple(np.flatnonzero(rng.random(3) < 0.5))
    return tuple(np.flip(values, axes).astype("float32")[None] for values in crop)


def train(image, mask, steps):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv3d(1, 4, 3, padding="same"), nn.GELU(), nn.Conv3d(4, 1, 3, padding="same")
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-2)
    crops, labels = (dtd.windows(one, (12, 12, 12), stride=4) for one in (image, mask))
    is_foreground = (crops.mean(mask) >= 0.1).compute()  # these make up half of the draws
    weights = np.where(is_foreground, 1 / is_foreground.sum(), 1 / (~is_foreground).sum())
    with dtd.DaskDataset(crops, labels, persist=False, transform=flip) as dataset:
        loader = dtd.DaskDataLoader(dataset, 8, "block", weights=weights, epoch_size=8 * steps)
        for batch, truth in loader:
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(model(batch), truth).backward()
            optimizer.step()
    return model


@torch.no_grad()
def predict(model, image, store):
    """Return each voxel's probability of being foreground, as a lazy array."""
    tiles = dtd.windows(image, (32, 32, 32), stride=24, edge="pad", fill=0)
    dataset = dtd.DaskDataset(tiles, persist=False, with_index=True)
    with dataset, dtd.Writer(like=dataset, store=store) as writer:
        # The writer takes any order, and this one keeps neighbouring chunks together.
        for batch, index in dtd.DaskDataLoader(writer.remaining, batch_size=4, shuffle="block"):
            writer.write(index, model(batch[:, None])[:, 0].sigmoid())
    return tiles.stitch(writer.result, blend="hann")


def dice(guess, truth):
    return 2 * (guess & truth).sum() / (guess.sum() + truth.sum())


def main(folder, steps):
    with h5py.File(folder / "scans.h5", "w") as file:
        write_volume(file.create_group("train"), (64, 96, 96), seed=0)
        write_volume(file.create_group("test"), (50, 70, 90), seed=1)

    with h5py.File(folder / "scans.h5", "r") as file:
        model = train(file["train/image"], file["train/mask"], steps)
        with tempfile.TemporaryDirectory(dir=folder) as tiles:
            segmentation = predict(model, file["test/image"], tiles) > 0.5
            segmentation.to_zarr(folder / "segmentation.zarr", overwrite=True)

        saved, truth = da.from_zarr(folder / "segmentation.zarr"), file["test/mask"][:] > 0
        print(f"a threshold: Dice {dice(file['test/image'][:] > 1.5, truth):.3f}")
        print(f"the model: Dice {dice(saved.compute(), truth):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--output", type=Path, help="keeps scans.h5 and segmentation.zarr here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        output = (arguments.output or Path(temporary)).resolve()
        output.mkdir(parents=True, exist_ok=True)
        main(output, arguments.steps)
