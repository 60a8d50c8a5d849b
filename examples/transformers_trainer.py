"""transformers.Trainer on two processes, with a tiny BERT that is built here and not downloaded.

    torchrun --nproc-per-node=2 examples/transformers_trainer.py checkpoints

Trainer and its collators take a dataset from `from_table` as it is. `DaskTrainer` adds read-ahead,
in training and in evaluation. Copy it and `ByLength` into your own script.

With DASK_SCHEDULER_ADDRESS set, the data lives on that cluster. Otherwise each rank computes it.
"""

import argparse
import functools

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch.utils.data import DataLoader
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    BertTokenizer,
    DataCollatorWithPadding,
    Trainer,
    TrainingArguments,
)
from transformers.trainer_pt_utils import LengthGroupedSampler

import dask_torch_data as dtd

BATCH = 16
WORDS = ["the", "film", "plot", "cast", "was", "is", "very", "rather", "long", "short"]
VERDICTS = ["bad", "good"]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *VERDICTS]
TOKENS = pd.ArrowDtype(pa.list_(pa.int32()))


class ByLength(LengthGroupedSampler):
    """Takes its order from the seed and the epoch, so that ranks and resumed runs agree on it."""

    def __init__(self, batch_size, lengths, seed):
        super().__init__(batch_size, lengths=lengths)
        self.seed = seed
        self.set_epoch(0)

    def set_epoch(self, epoch):
        self.generator = torch.Generator().manual_seed(self.seed + epoch)


class DaskTrainer(Trainer):
    """Reads ahead. Trainer deals batches to the ranks, so each sampler gives the whole order."""

    @functools.cached_property
    def lengths(self):
        """The training rows' lengths, read once. Assign a list to this, and none is read."""
        batches = DataLoader(self.train_dataset, batch_size=1024, collate_fn=list)
        return [len(row["input_ids"]) for rows in batches for row in rows]

    def _get_train_sampler(self, train_dataset):
        args, strategy = self.args, self.args.train_sampling_strategy
        seed = args.seed if args.data_seed is None else args.data_seed
        if strategy == "random":
            return dtd.DaskDistributedSampler(train_dataset, num_replicas=1, seed=seed)
        if strategy == "group_by_length":
            if len(self.lengths) != len(train_dataset):  # an epoch has one row for each length
                raise ValueError(
                    f"Grouping needs a length for each of the {len(train_dataset)} rows, but has "
                    f"{len(self.lengths)}. Assign this dataset's lengths to trainer.lengths."
                )
            size = args.train_batch_size * args.gradient_accumulation_steps
            return dtd.PrefetchSampler(ByLength(size, self.lengths, seed), train_dataset)
        if strategy == "sequential":
            return self._get_eval_sampler(train_dataset)
        raise ValueError(
            f"DaskTrainer cannot read ahead with train_sampling_strategy={strategy!r}. "
            "Pass 'random', 'group_by_length' or 'sequential'."
        )

    def _get_eval_sampler(self, eval_dataset):
        return dtd.DaskDistributedSampler(eval_dataset, num_replicas=1, shuffle=False)


def make_reviews(seed, rows, tokenizer):
    """Return a partition of made-up reviews, tokenised. The last word of each gives its label."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(2, size=rows)
    texts = [" ".join([*rng.choice(WORDS, rng.integers(1, 20)), VERDICTS[one]]) for one in labels]
    ids = [encoding.ids for encoding in tokenizer.encode_batch(texts)]
    return pd.DataFrame({"input_ids": pd.array(ids, TOKENS), "label": labels})


def make_trainer(train, test, output, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = BertConfig(vocab_size=64, num_hidden_layers=1, **sizes)
    arguments = TrainingArguments(
        output,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=BATCH,
        learning_rate=1e-2,
        use_cpu=not torch.cuda.is_available(),
        ddp_find_unused_parameters=False,
        report_to="none",
        **options,
    )
    return DaskTrainer(
        BertForSequenceClassification(config),
        arguments,
        data_collator=DataCollatorWithPadding(make_tokenizer()),
        train_dataset=train,
        eval_dataset=test,
    )


def make_tokenizer():
    return BertTokenizer({word: number for number, word in enumerate(VOCABULARY)})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", help="a folder for checkpoints")
    output = parser.parse_args().output

    # With the backend alone, the Dask workers import neither transformers nor torch.
    table = dd.from_map(make_reviews, range(8), args=[400, make_tokenizer().backend_tokenizer])
    # The columns are the model's arguments. Trainer drops any other.
    reviews = dtd.DaskDataset.from_table(table)
    train, test = reviews.subset(slice(1600)), reviews.subset(slice(1600, None))

    options = {"num_train_epochs": 2, "train_sampling_strategy": "group_by_length"}
    trainer = make_trainer(train, test, output, **options)
    trainer.train()
    predicted = trainer.predict(test)
    accuracy = (predicted.predictions.argmax(axis=1) == predicted.label_ids).mean()
    trainer.accelerator.print(f"accuracy {accuracy:.3f}")
    for name, dataset in (("training", train), ("evaluation", test)):
        stats = dataset.stats()
        trainer.accelerator.print(
            f"{name}: rank 0 read {stats.rows // BATCH} batches in {stats.requests} requests"
        )
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
