"""A classifier on a Parquet table with numeric, categorical and text columns.

    python examples/tabular_parquet.py [--epochs 20]

It predicts respondents' votes in the American National Election Studies survey of 1996, a public
domain data set that ships in statsmodels, and writes its scores back as a column. With
DASK_SCHEDULER_ADDRESS set it uses that cluster, whose workers must be able to read --output.
"""

import argparse
import contextlib
import os
import tempfile

import dask.dataframe as dd
import numpy as np
import pandas as pd
import torch
from distributed import Client, LocalCluster
from statsmodels.datasets import anes96
from torch import nn
from torch.utils.data import DataLoader

import dask_torch_data as dtd

NUMBERS = ["age", "educ", "income", "TVnews", "selfLR", "ClinLR", "DoleLR"]
PARTIES = pd.Index(["Democrat", "independent", "Republican"])


def write_table(folder):
    survey = anes96.load_pandas().data
    survey["party"] = pd.cut(survey["PID"], [-1, 1, 4, 6], labels=PARTIES)
    survey["vote"] = np.where(survey["vote"] == 1, "Dole", "Clinton")
    dd.from_pandas(survey, npartitions=4).to_parquet(folder, write_index=False)


def encode(batch):
    """Turn a batch of columns into four arrays. Categories arrive as values."""
    numbers = np.stack(list(batch["numbers"].values()), axis=1).astype("float32")
    votes = (batch["vote"] == "Dole").astype("float32")
    return numbers, PARTIES.get_indexer(batch["party"]), votes, batch["index"]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.numbers = nn.Linear(len(NUMBERS), 16)
        self.party = nn.Embedding(len(PARTIES), 16)
        self.head = nn.Sequential(nn.ReLU(), nn.Linear(16, 1), nn.Flatten(0))

    def forward(self, numbers, party):
        return self.head(self.numbers(numbers) + self.party(party))


def train(dataset, epochs):
    held_out = np.arange(len(dataset)) % 5 == 0
    training, test = dataset.subset(~held_out), dataset.subset(held_out)
    sampler = dtd.DaskDistributedSampler(training)
    loader = DataLoader(training, batch_size=32, sampler=sampler)
    model = Model()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        for *features, votes, _ in loader:
            loss = nn.functional.binary_cross_entropy_with_logits(model(*features), votes)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    [(*features, votes, _)] = DataLoader(test, batch_size=len(test))
    print(f"always guessing Clinton: accuracy {1 - votes.mean():.3f}")
    print(f"model: accuracy {((model(*features) > 0) == votes).float().mean():.3f}")
    return model


@torch.no_grad()
def score(dataset, model, store):
    """Return each row's chance of a vote for Dole, as a Dask Series with the table's index."""
    with dtd.Writer(like=dataset, store=store) as writer:
        for *features, _, index in DataLoader(writer.remaining, batch_size=256):
            writer.write(index, model(*features).sigmoid())
    return writer.result


def analyse(folder, scores, epochs):
    table = dd.read_parquet(folder)
    table = table[table["age"] >= 21]  # the partitions' lengths are now unknown
    numbers = table[NUMBERS]
    sources = {"party": table["party"], "numbers": numbers / numbers.max(), "vote": table["vote"]}
    with dtd.DaskDataset(sources, batch_transform=encode, with_index=True) as dataset:
        table = table.assign(score=score(dataset, train(dataset, epochs), scores))
    for vote, mean in table.groupby("vote")["score"].mean().compute().sort_index().items():
        print(f"voted for {vote}: mean score {mean:.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--output", help="where to put the temporary Parquet files")
    options = parser.parse_args()
    torch.manual_seed(0)

    with contextlib.ExitStack() as stack:
        cluster = os.environ.get("DASK_SCHEDULER_ADDRESS") or stack.enter_context(
            LocalCluster(n_workers=2, host="127.0.0.1", dashboard_address="127.0.0.1:0")
        )
        stack.enter_context(Client(cluster))
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir=options.output))
        write_table(f"{folder}/voters")
        analyse(f"{folder}/voters", f"{folder}/scores", options.epochs)


if __name__ == "__main__":
    main()
