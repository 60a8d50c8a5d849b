"""Federated averaging on scikit-learn's handwritten digits, with IID and non-IID splits.

    python examples/federated.py [--ranks 4] [--rounds 20] [--output FOLDER]

Each rank trains on its own part of the data for a few steps, and then all average their models.
The test accuracy after each round is plotted in federated.png.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from distributed import Client, LocalCluster
from torch import nn
from torch.utils.data import DataLoader

import dask_torch_data as dtd

SPLITS = {
    "IID": {"scheme": "iid"},
    "non-IID, Dirichlet": {"scheme": "dirichlet", "alpha": 0.1},
    "non-IID, shards": {"scheme": "shards", "shards_per_part": 2},
}
LOCAL_STEPS = 20
TEST_ROWS = 360


def publish_digits():
    from sklearn.datasets import load_digits  # E. Alpaydin and C. Kaynak, UCI, 1998

    images, labels = load_digits(return_X_y=True)
    rows = np.random.default_rng(0).permutation(len(labels))
    for name, part in {"test": rows[:TEST_ROWS], "train": rows[TEST_ROWS:]}.items():
        pixels = (images[part] / 16).astype("float32")
        dtd.publish({f"{name}-images": pixels, f"{name}-labels": labels[part]})


def train(split, rounds):
    """Return the shared model's test accuracy after each round."""
    rows = dtd.training.partition("train-labels", dist.get_world_size(), **split)[dist.get_rank()]
    mine = dtd.DaskDataset("train-images", "train-labels").subset(rows)
    test = dtd.DaskDataset("test-images", "test-labels")
    test_sampler = dtd.DaskDistributedSampler(test, shuffle=False, pad=False)
    test_images, test_labels = map(torch.from_numpy, test[test_sampler.generate_indices()])

    torch.manual_seed(0)  # every rank starts from the same model
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    batches = endless_batches(mine)
    history = []
    for _ in range(rounds):
        for images, labels in itertools.islice(batches, LOCAL_STEPS):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        dtd.training.average_parameters(model, weight=len(mine))
        accuracy = (model(test_images).argmax(dim=1) == test_labels).float().mean()
        metrics = dtd.training.reduce_dict({"accuracy": accuracy}, weight=len(test_labels))
        history.append(metrics["accuracy"].item())
    return history


def endless_batches(dataset):
    # The rows are this rank's alone, so the sampler must not split them again.
    sampler = dtd.DaskDistributedSampler(dataset, num_replicas=1, rank=0)
    loader = DataLoader(dataset, batch_size=32, sampler=sampler)
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        yield from loader


def compare(rounds):
    return {name: train(split, rounds) for name, split in SPLITS.items()}


def plot(histories, path):
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    axes = figure.subplots()
    for name, history in histories.items():
        axes.plot(range(1, len(history) + 1), history, marker=".", label=name)
    axes.set(xlabel=f"round of {LOCAL_STEPS} local steps", ylabel="test accuracy", ylim=(0, 1))
    axes.locator_params(axis="x", integer=True)
    axes.legend()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--output", type=Path, default=Path(), help="the folder for the plot")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)

    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    cluster = LocalCluster(n_workers=1, processes=False, protocol="tcp", **loopback)
    with cluster, Client(cluster):
        publish_digits()
        histories = dtd.launch(
            compare, args=(options.rounds,), world_size=options.ranks, backend="gloo"
        )[0]
        for name in dtd.list_published():
            dtd.unpublish(name)
    for name, history in histories.items():
        print(f"{name}: accuracy {history[-1]:.3f}")
    plot(histories, options.output / "federated.png")
    print(f"Wrote {options.output / 'federated.png'}")


if __name__ == "__main__":
    main()
