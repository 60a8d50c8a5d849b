"""A linear classifier on sparse rows, whose weights are sharded over the Dask workers.

    python examples/sparse_linear.py [--features 1000000] [--epochs 3] [--output FOLDER]

Two ranks train it, each touching only the weights of the features in its batch. The weights are
then saved in sparse-linear-weights/, loaded onto another number of shards, and compared.
"""

import argparse
from pathlib import Path

import numpy as np
import scipy.sparse
import torch
import torch.distributed as dist
from distributed import Client, LocalCluster
from torch import nn
from torch.utils.data import DataLoader

import dask_torch_data as dtd
from dask_torch_data.embedding import ShardedEmbedding, ShardedTable

ROWS, TEST_ROWS, WORDS_PER_ROW = 12_000, 2_000, 20


def publish_documents(features):
    """Make bags of hashed words, a few common and most rare, labelled by a hidden linear rule."""
    generator = np.random.default_rng(0)
    words = generator.permutation(features)[generator.zipf(1.3, ROWS * WORDS_PER_ROW) % features]
    rows = np.repeat(np.arange(ROWS), WORDS_PER_ROW)
    counts = scipy.sparse.csr_array(
        (np.ones(len(rows), "float32"), (rows, words)), (ROWS, features)
    )
    documents = counts.sign()
    scores = documents @ generator.standard_normal(features)
    dtd.publish({"documents": documents, "labels": (scores > np.median(scores)).astype("float32")})


class SparseLinear(nn.Module):
    """One logit for each row of a CSR batch."""

    def __init__(self, table):
        super().__init__()
        self.weights = ShardedEmbedding(table)

    def forward(self, batch):
        terms = self.weights(batch.col_indices())[:, 0] * batch.values()
        rows = torch.repeat_interleave(batch.crow_indices().diff())
        return terms.new_zeros(len(batch)).index_add(0, rows, terms)


def train(epochs):
    dataset = dtd.DaskDataset("documents", "labels").subset(slice(TEST_ROWS, None))
    sampler = dtd.DaskDistributedSampler(dataset)
    loader = DataLoader(dataset, batch_size=200, sampler=sampler)
    model = SparseLinear(ShardedTable.open("weights"))
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        losses = []
        for batch, labels in loader:
            loss = nn.functional.binary_cross_entropy_with_logits(model(batch), labels)
            loss.backward()  # the shards take the optimiser's step
            losses.append(loss.item())
        metrics = dtd.training.reduce_dict({"loss": np.mean(losses)})
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: loss {metrics['loss']:.3f}")


@torch.no_grad()
def evaluate(table):
    """Return the logits of the held-out rows, and their accuracy."""
    with dtd.DaskDataset("documents", "labels") as dataset:
        [(batch, labels)] = DataLoader(dataset.subset(slice(TEST_ROWS)), batch_size=TEST_ROWS)
    logits = SparseLinear(table)(batch)
    return logits, ((logits > 0) == labels).float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--features", type=int, default=1_000_000)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path(), help="the folder for the save")
    options = parser.parse_args()
    path = options.output / "sparse-linear-weights"

    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    cluster = LocalCluster(n_workers=2, processes=False, protocol="tcp", **loopback)
    with cluster, Client(cluster):
        publish_documents(options.features)
        trained = ShardedTable.create(
            "weights", options.features, 1, optimizer="adagrad", lr=0.3, init="zeros"
        )
        dtd.launch(train, args=(options.epochs,), world_size=2, backend="gloo")
        trained.save(path)
        loaded = ShardedTable.load(path, "loaded-weights", shards=3)
        (before, accuracy), (after, _) = evaluate(trained), evaluate(loaded)
        trained.drop()
        loaded.drop()
        for name in dtd.list_published():
            dtd.unpublish(name)
    print(f"test accuracy {accuracy:.3f}")
    print(f"same predictions on {trained.shards} and {loaded.shards} shards: {before.equal(after)}")


if __name__ == "__main__":
    main()
