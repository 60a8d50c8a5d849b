"""Train a classifier with DistributedDataParallel on the arrays published as data and labels.

DASK_SCHEDULER_ADDRESS=tcp://scheduler:8786 torchrun --nproc-per-node 2 train_ddp.py
"""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import dask_torch_data as dtd

EPOCHS = 20


def train(model, dataset):
    # It splits the rows between the ranks, and reshuffles them for each epoch.
    loader = dtd.DaskDataLoader(dataset, batch_size=32, shuffle=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    began = time.perf_counter()
    for epoch in range(EPOCHS):
        total = 0.0
        for images, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            total += loss.item()
        say(f"epoch {epoch + 1:2}/{EPOCHS}  loss {total / len(loader):.3f}")
    return EPOCHS * loader.sampler.total_size / (time.perf_counter() - began)


@torch.no_grad()
def accuracy(model, dataset):
    right = torch.tensor(0)
    for images, labels in dtd.DaskDataLoader(dataset, batch_size=256):  # each row comes once
        right += (model(images).argmax(dim=1) == labels).sum()
    dist.all_reduce(right)
    return right.item() / len(dataset)


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    dataset = dtd.DaskDataset("data", "labels")
    held_out = torch.arange(len(dataset)) % 5 == 0
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    speed = train(DistributedDataParallel(model), dataset.subset(~held_out))
    say(f"held-out accuracy {accuracy(model, dataset.subset(held_out)):.1%}")
    say(f"{speed:,.0f} rows per second on {dist.get_world_size()} ranks, training included")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
