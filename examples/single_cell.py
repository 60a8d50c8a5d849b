"""Embed the cells of an .h5ad file: filter them, train on balanced types, and add the embedding.

The cells are made up: six types, of which some are rare, among droplets that hold almost nothing.
A few have no type.
The counts stay in the file and are read a chunk at a time. With DASK_SCHEDULER_ADDRESS set, this
uses that cluster, whose workers must see the folder. Otherwise it runs on local threads.

The file is read and written with h5py alone, and AnnData and Scanpy open it as it is.
"""

import argparse
import tempfile
from pathlib import Path

import dask
import dask.array as da
import h5py
import numpy as np
import scipy.sparse
import torch
from torch import nn

import dask_torch_data as dtd

TYPES = {"T": 6000, "B": 2400, "monocyte": 1200, "NK": 280, "dendritic": 80, "plasma": 40}
UNTYPED, GENES, CHUNK_CELLS, EMBEDDING = 100, 400, 250, 8
FEWEST_GENES, FEWEST_CELLS = 30, 20  # that a cell must express, and that must express a gene


def add(parent, name, encoding, data=None, **attributes):
    """Add an array or a group to an .h5ad file, with the attributes that tell AnnData its kind."""
    element = parent.create_group(name) if data is None else parent.create_dataset(name, data=data)
    version = "0.1.0" if encoding in ("csr_matrix", "dict") else "0.2.0"
    element.attrs.update({"encoding-type": encoding, "encoding-version": version, **attributes})
    return element


def write_cells(path):
    """Write the cells sorted by type, which is the hardest order to shuffle from disk."""
    rng = np.random.default_rng(0)
    types = np.repeat(np.arange(len(TYPES)), list(TYPES.values()))
    categories = sorted(TYPES)  # as AnnData lists them
    codes = np.r_[np.searchsorted(categories, list(TYPES))[types], np.full(UNTYPED, -1)]
    types = np.r_[types, rng.choice(types, UNTYPED)]
    rates = rng.lognormal(-2, 1, GENES) * rng.lognormal(0, 0.8, (len(TYPES), GENES))
    rates[:, rng.random(GENES) < 0.1] /= 1000
    depth = rng.uniform(0.6, 1.4, len(types)) * np.where(rng.random(len(types)) < 0.1, 0.05, 1)
    counts = scipy.sparse.csr_array(rng.poisson(depth[:, None] * rates[types]).astype("float32"))

    with h5py.File(path, "w") as file:
        file.attrs.update({"encoding-type": "anndata", "encoding-version": "0.1.0"})
        matrix = add(file, "X", "csr_matrix", shape=counts.shape)
        matrix.update(data=counts.data, indices=counts.indices, indptr=counts.indptr)
        for name, length, columns in ("obs", len(types), ["cell_type"]), ("var", GENES, []):
            frame = add(file, name, "dataframe", _index="_index", **{"column-order": columns})
            add(frame, "_index", "string-array", [f"{name}{n}" for n in range(length)])
        column = add(file["obs"], "cell_type", "categorical", ordered=False)
        add(column, "codes", "array", codes)
        add(column, "categories", "string-array", categories)
        add(file, "obsm", "dict")


@dask.delayed
def read_cells(path, start, stop):
    with h5py.File(path, "r") as file:
        matrix, offsets = file["X"], file["X/indptr"][start : stop + 1]
        values = slice(offsets[0], offsets[-1])
        parts = matrix["data"][values], matrix["indices"][values], offsets - offsets[0]
        return scipy.sparse.csr_matrix(parts, (stop - start, matrix.attrs["shape"][1]))


def open_counts(path):
    """Return X as a Dask array of sparse chunks, like ``anndata.experimental.read_elem_lazy``."""
    with h5py.File(path, "r") as file:
        cells, genes = map(int, file["X"].attrs["shape"])
        meta = scipy.sparse.csr_matrix((0, 0), dtype=file["X/data"].dtype)
    chunks = []
    for start in range(0, cells, CHUNK_CELLS):
        stop = min(start + CHUNK_CELLS, cells)
        chunk = read_cells(path, start, stop)
        chunks.append(da.from_delayed(chunk, (stop - start, genes), meta=meta))
    return da.concatenate(chunks)


def read_types(path):
    """Return each cell's place in TYPES, or -1 if it has no type. Each file has its own codes."""
    with h5py.File(path, "r") as file:
        names, codes = file["obs/cell_type/categories"].asstr()[:], file["obs/cell_type/codes"][:]
    if unknown := sorted(set(names) - set(TYPES)):
        raise ValueError(f"{path} has the cell types {unknown}. Add them to TYPES.")
    return np.array([*map(list(TYPES).index, names), -1])[codes]


def filters(counts):
    """Return which cells and which genes to keep, from one pass over the file."""
    chunks = counts.to_delayed().ravel()
    of_cells, of_genes = dask.compute(*([one.getnnz(axis) for one in chunks] for axis in (1, 0)))
    return np.concatenate(of_cells) >= FEWEST_GENES, sum(of_genes) >= FEWEST_CELLS


def normalise(counts):
    """Scale each cell of a chunk to 100 counts and take logarithms, which keeps it sparse."""
    totals = np.maximum(counts.sum(axis=1), 1)
    return counts.multiply(100 / totals).tocsr().log1p()


def train(cells, types, genes, steps):
    torch.manual_seed(0)
    encoder = nn.Linear(genes, EMBEDDING)
    model = nn.Sequential(encoder, nn.GELU(), nn.Linear(EMBEDDING, len(TYPES)))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    weights = 1 / np.bincount(types)[types]
    sampler = dtd.DaskDistributedSampler(
        cells, shuffle="block", weights=weights, epoch_size=128 * steps
    )
    drawn = torch.zeros(len(TYPES))
    for batch, truth, _ in dtd.DaskDataLoader(cells, batch_size=128, sampler=sampler):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch.to_dense()), truth).backward()
        optimizer.step()
        drawn += truth.bincount(minlength=len(TYPES))
    for name, count, times in zip(TYPES, np.bincount(types), drawn, strict=True):
        print(f"{name}: {count / len(types):.1%} of the cells, {times / drawn.sum():.1%} of draws")
    return encoder


@torch.no_grad()
def embed(encoder, cells, store):
    """Return a row for each cell of the file, in its order, with NaN for those filtered out."""
    with dtd.Writer(like=cells, store=store) as writer:
        for batch, _, index in dtd.DaskDataLoader(writer.remaining, batch_size=512):
            writer.write(index, encoder(batch.to_dense()))
    return writer.result


def nearest_centre_recall(embedding, types, known, unknown):
    """Return the mean over the types of how many unknown cells are nearest to their own type."""
    centres = np.stack([embedding[known & (types == one)].mean(0) for one in range(len(TYPES))])
    guess = np.linalg.norm(embedding[:, None] - centres, axis=-1).argmin(axis=1)
    return np.mean([(guess[unknown & (types == one)] == one).mean() for one in range(len(TYPES))])


def main(path, steps):
    write_cells(path)
    counts, types = open_counts(path), read_types(path)
    is_cell, is_gene = filters(counts)
    print(f"kept {is_cell.sum():,} of {len(is_cell):,} cells and {is_gene.sum()} of {GENES} genes")
    empty = scipy.sparse.csr_matrix((0, 0), dtype="float32")
    expression = counts[:, is_gene].map_blocks(normalise, meta=empty)

    held_out = np.arange(len(types)) % 4 == 0
    is_typed = is_cell & (types >= 0)
    training, testing = is_typed & ~held_out, is_typed & held_out
    with dtd.DaskDataset(expression, types, persist=False, with_index=True) as dataset:
        encoder = train(dataset.subset(training), types[training], expression.shape[1], steps)
        with tempfile.TemporaryDirectory(dir=path.parent) as store:
            embedding = embed(encoder, dataset.subset(is_cell), store).compute()
    with h5py.File(path, "r+") as file:
        add(file["obsm"], "X_embedding", "array", embedding)
    print(
        f"held-out cells: recall {nearest_centre_recall(embedding, types, training, testing):.3f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--output", type=Path, help="keeps cells.h5ad here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        output = (arguments.output or Path(temporary)).resolve()
        output.mkdir(parents=True, exist_ok=True)
        main(output / "cells.h5ad", arguments.steps)
