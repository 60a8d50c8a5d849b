"""Baselines that hold the data in this process, or map it from a file."""

import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, TensorDataset

from benchmarks.feeds.loading import through_loader
from benchmarks.stores import stored, write_npy
from benchmarks.timing import Feed, Setting


class Rows(Dataset):
    """A map-style dataset over a function from a row's number to its features."""

    def __init__(self, features: Any, labels: np.ndarray) -> None:
        self.features, self.labels = features, labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return self.features(index), self.labels[index]


def tensor_dataset(setting: Setting, num_workers: int = 0) -> Feed:
    work = setting.work
    dataset = TensorDataset(torch.from_numpy(work.in_memory()), torch.arange(work.rows))
    return through_loader(setting, dataset, num_workers=num_workers)


def by_hand(setting: Setting) -> Feed:
    work = setting.work
    x, y = torch.from_numpy(work.in_memory()), torch.arange(work.rows)
    return Feed(lambda _: ((x[i], y[i]) for i in torch.randperm(work.rows).split(work.batch)))


class _Counts(Rows):
    def __getitems__(self, indices: list[int]) -> int:
        return len(indices)


def one_integer(setting: Setting) -> Feed:
    """The most that loader workers can give: for each batch, they return only its length."""
    dataset = _Counts(None, np.arange(setting.work.rows))
    feed = through_loader(setting, dataset, collate_fn=int, num_workers=2)

    def epoch(number: int) -> Iterator[Any]:
        return ((None, range(count)) for count in feed.epoch(number))

    return dataclasses.replace(feed, epoch=epoch, has_values=False)


def memmap(setting: Setting) -> Feed:
    folder = stored(setting, "npy", write_npy)
    # As a plain array, since the memmap class is slow to index.
    data = np.asarray(np.load(f"{folder}/data.npy", mmap_mode="c"))
    return through_loader(setting, Rows(data.__getitem__, np.load(f"{folder}/labels.npy")))


def take(setting: Setting) -> Feed:
    work = setting.work
    data, labels = work.in_memory(), np.arange(work.rows)

    def epoch(number: int) -> Iterator[Any]:
        order = np.random.default_rng(number).permutation(work.rows)
        for start in range(0, work.rows, work.batch):
            ids = order[start : start + work.batch]
            yield data.take(ids, axis=0), labels.take(ids)

    return Feed(epoch)


def dict_rows(setting: Setting) -> Feed:
    columns = setting.work.in_memory()

    def row(index: int) -> dict[str, Any]:
        return {name: column[index] for name, column in columns.items()}

    return through_loader(setting, Rows(row, np.arange(setting.work.rows)))


def csr_rows(setting: Setting) -> Feed:
    from scipy.sparse import vstack

    warnings.filterwarnings("ignore", "Sparse")
    matrix = setting.work.in_memory()

    def stack(rows: list[Any]) -> tuple[torch.Tensor, torch.Tensor]:
        features, labels = zip(*rows, strict=True)
        csr = vstack(features, format="csr")
        parts = map(torch.from_numpy, (csr.indptr, csr.indices, csr.data))
        return torch.sparse_csr_tensor(*parts, size=csr.shape), torch.tensor(labels)

    dataset = Rows(lambda index: matrix[index : index + 1], np.arange(setting.work.rows))
    return through_loader(setting, dataset, collate_fn=stack)


def patches(setting: Setting) -> Feed:
    work: Any = setting.work
    field = work.in_memory()
    steps, height, width = work.PATCH
    corners = (np.indices(work.grid).reshape(3, -1).T * work.STRIDE).tolist()

    def patch(index: int) -> np.ndarray:
        t, y, x = corners[index]
        return field[t : t + steps, y : y + height, x : x + width]

    return through_loader(setting, Rows(patch, np.arange(work.rows)))
