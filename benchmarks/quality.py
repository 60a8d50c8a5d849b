"""Shuffle quality: one model, trained in three orders on data that is sorted by label."""

from typing import Any

import dask.array as da
import numpy as np
import torch
from sklearn.datasets import make_classification
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.timing import Figures, Setting
from dask_torch_data import DaskDataset, DaskDistributedSampler

HELD_OUT, CLASSES, EPOCHS, POINTS = 10_000, 10, 3, 30


def train(setting: Setting, shuffle: bool | str) -> Figures:
    """Return each seed's final held-out accuracy, and the mean curve."""
    torch.set_num_threads(1)
    work, rows = setting.work, setting.work.rows
    x, y = make_classification(
        rows + HELD_OUT,
        *work.shape,
        n_informative=16,
        n_classes=CLASSES,
        class_sep=1.5,
        random_state=0,
    )
    x = x.astype("float32")
    by_label = np.argsort(y[:rows], kind="stable")
    chunk = max(round(work.chunk * setting.scale), 1)  # so that the pool holds as many
    sources = [da.from_array(a[by_label], (chunk, *a.shape[1:])) for a in (x, y)]
    dataset = DaskDataset(*sources, persist=shuffle != "block")
    pool = sum(source.nbytes for source in sources) // 10 if shuffle == "block" else None
    held_out = torch.from_numpy(x[rows:]), torch.from_numpy(y[rows:])
    curves = []
    for seed in range(setting.repeats):
        sampler = DaskDistributedSampler(dataset, shuffle=shuffle, seed=seed, pool_bytes=pool)
        curves.append(_curve(DataLoader(dataset, work.batch, sampler=sampler), seed, *held_out))
    return {
        "accuracy": [curve[-1] for curve in curves],
        "epochs": np.linspace(0, EPOCHS, POINTS + 1)[1:].tolist(),
        "curve": np.mean(curves, axis=0).tolist(),
    }


def _curve(loader: Any, seed: int, x: torch.Tensor, y: torch.Tensor) -> list[float]:
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(x.shape[1], 128), nn.ReLU(), nn.Linear(128, CLASSES))
    steps = EPOCHS * len(loader)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    curve: list[float] = []
    for epoch in range(EPOCHS):
        loader.sampler.set_epoch(epoch)
        for step, (features, labels) in enumerate(loader, epoch * len(loader) + 1):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(features), labels).backward()
            optimizer.step()
            schedule.step()
            while step * POINTS >= (len(curve) + 1) * steps:
                with torch.no_grad():
                    curve.append(100 * (model(x).argmax(1) == y).float().mean().item())
    return curve
