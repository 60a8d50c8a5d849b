"""Train a classifier on a folder of JPEGs, which the Dask workers decode and augment.

    torchrun --nproc-per-node=2 examples/image_folder.py photos run.pt --stop-at 15
    torchrun --nproc-per-node=2 examples/image_folder.py photos run.pt

The folder has a subfolder for each class, and is filled with drawings if it does not exist. The
second job goes on from the last checkpoint, after step 12. Its steps 13 to 15 print the same
checksums as the first job's, since they get the same pixels. They do on 1, 3 or 4 ranks too.

With DASK_SCHEDULER_ADDRESS set, that cluster holds the files' bytes and decodes them. Its workers
need Pillow, and must see the folder at the same path. Otherwise each rank does so itself.
"""

import argparse
import io
import os
import zlib
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image, ImageDraw, ImageOps
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import dask_torch_data as dtd

SIZE = 32
GLOBAL_BATCH = 24
SAVE_EVERY = 12


def augment(content, rng):
    """Return a random square of a JPEG. This runs on a Dask worker, each time that it is read."""
    image = Image.open(io.BytesIO(content)).convert("RGB")
    side = int(min(image.size) * rng.uniform(0.7, 1))
    left, top = (int(rng.integers(length - side + 1)) for length in image.size)
    image = image.resize((SIZE, SIZE), box=(left, top, left + side, top + side))
    return np.asarray(ImageOps.mirror(image) if rng.random() < 0.5 else image)


def to_floats(batch):
    """Pixels travel as bytes, which are a quarter of the size, and become floats here."""
    images, labels = batch
    return images.permute(0, 3, 1, 2) / 127.5 - 1, labels


def open_folder(folder):
    files = dtd.read_files(folder / "*" / "*.jpg")
    names = [Path(path).parent.name for path in files["path"].compute()]  # this reads no file
    classes, labels = np.unique(names, return_inverse=True)
    return dtd.DaskDataset(dtd.map_rows(files["content"], augment), labels), classes.tolist()


def make_model(classes):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 16, 5, stride=2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, len(classes)),
    )


def train(model, dataset, options):
    batch_size = GLOBAL_BATCH // dist.get_world_size()
    loader = dtd.DaskDataLoader(dataset, batch_size, shuffle=True, after_collate=to_floats)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}

    step = 0
    if options.checkpoint.exists():
        checkpoint = torch.load(options.checkpoint)
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])
        step = checkpoint["step"]

    parallel = DistributedDataParallel(model)
    for epoch in range(loader.sampler.epoch, options.epochs):
        for images, labels in loader:
            loss = nn.functional.cross_entropy(parallel(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            say(f"epoch {epoch}, step {step}: pixels {checksum(images):08x}, loss {loss:.3f}")

            if dist.get_rank() == 0 and step % SAVE_EVERY == 0:
                states = {name: part.state_dict() for name, part in parts.items()}
                partial = options.checkpoint.with_suffix(".partial")
                torch.save({**states, "step": step}, partial)
                partial.replace(options.checkpoint)  # so that a kill never leaves half a file
            if step == options.stop_at:
                return


def checksum(images):
    """Return a checksum of all ranks' images, however they are split between the ranks."""
    total = torch.tensor(sum(zlib.crc32(image.numpy().tobytes()) for image in images))
    dist.all_reduce(total)
    return total.item() % 2**32


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def draw_samples(folder):
    """Write JPEGs of different sizes and colours, with stripes in one of three directions."""
    rng = np.random.default_rng(0)
    for name, directions in {"across": [0], "down": [1], "checked": [0, 1]}.items():
        (folder / name).mkdir(parents=True)
        for number in range(80):
            width, height = rng.integers(80, 160, 2).tolist()
            paper, ink = tuple(rng.integers(160, 256, 3)), tuple(rng.integers(0, 96, 3))
            image = Image.new("RGB", (width, height), paper)
            for at in range(0, 160, rng.integers(16, 32)):
                lines = [(0, at, width, at), (at, 0, at, height)]
                for direction in directions:
                    ImageDraw.Draw(image).line(lines[direction], ink, width=5)
            image.save(folder / name / f"{number}.jpg")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="has files named CLASS/NAME.jpg")
    parser.add_argument("checkpoint", type=Path, help="resumed from if it exists")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--stop-at", type=int, metavar="STEP", help="end after this step")
    options = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start this script with torchrun")

    dist.init_process_group("gloo")
    if dist.get_rank() == 0 and not options.folder.exists():
        draw_samples(options.folder)
    dist.barrier()
    dataset, classes = open_folder(options.folder)
    with dataset:
        say(f"{len(dataset)} images of {', '.join(classes)}")
        train(make_model(classes), dataset, options)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
