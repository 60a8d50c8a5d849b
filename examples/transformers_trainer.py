"""transformers.Trainer with a tiny BERT that is built here and not downloaded.

    python examples/transformers_trainer.py checkpoints
    torchrun --nproc-per-node=2 examples/transformers_trainer.py checkpoints

Trainer and its collators take a dataset from `from_table` as it is. This package's subclass adds
read-ahead, and writes predictions back.

With DASK_SCHEDULER_ADDRESS set, the data lives on that cluster.
"""

import argparse
import os

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    BertTokenizer,
    DataCollatorWithPadding,
    TrainingArguments,
)

import dask_torch_data as dtd
from dask_torch_data.integrations.transformers import Trainer

BATCH = 32 // int(os.environ.get("WORLD_SIZE", 1))  # on each rank
WORDS = ["the", "film", "plot", "cast", "was", "is", "very", "rather", "long", "short"]
VERDICTS = ["bad", "good"]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *VERDICTS]
TOKENS = pd.ArrowDtype(pa.list_(pa.int32()))


def make_reviews(seed, rows, tokenizer):
    """Return a partition of made-up reviews, tokenised. The last word of each gives its label."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(2, size=rows)
    texts = [" ".join([*rng.choice(WORDS, rng.integers(1, 20)), VERDICTS[one]]) for one in labels]
    ids = [encoding.ids for encoding in tokenizer.encode_batch(texts)]
    return pd.DataFrame({"input_ids": pd.array(ids, TOKENS), "label": labels})


def score(prediction):
    """Trainer has gathered each row once. Its own eval_loss is not exact for unequal batches."""
    logits, labels = torch.tensor(prediction.predictions), torch.tensor(prediction.label_ids)
    loss = torch.nn.functional.cross_entropy(logits, labels)
    return {"exact_loss": loss.item(), "right": (logits.argmax(1) == labels).sum().item()}


def make_trainer(train, test, output, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = BertConfig(vocab_size=64, num_hidden_layers=1, **sizes, **dropout)
    arguments = TrainingArguments(
        output,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=BATCH,
        learning_rate=1e-2,
        lr_scheduler_type="linear",
        average_tokens_across_devices=False,  # or this model's loss is multiplied by the ranks
        disable_tqdm=True,
        use_cpu=not torch.cuda.is_available(),
        ddp_find_unused_parameters=False,
        report_to="none",
        **options,
    )
    return Trainer(
        BertForSequenceClassification(config),
        arguments,
        data_collator=DataCollatorWithPadding(make_tokenizer()),
        train_dataset=train,
        eval_dataset=test,
        compute_metrics=score,
    )


def make_tokenizer():
    return BertTokenizer({word: number for number, word in enumerate(VOCABULARY)})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", help="a folder for checkpoints and predictions")
    output = parser.parse_args().output

    # With the backend alone, the Dask workers import neither transformers nor torch.
    table = dd.from_map(make_reviews, range(8), args=[400, make_tokenizer().backend_tokenizer])
    # The columns are the model's arguments. Trainer drops any other.
    reviews = dtd.DaskDataset.from_table(table)
    train, test = reviews.subset(slice(1600)), reviews.subset(slice(1601, None))

    trainer = make_trainer(train, test, output, num_train_epochs=2)
    trainer.train()
    scores, say = trainer.evaluate(), trainer.accelerator.print
    say(f"loss {scores['eval_exact_loss']:.6g}, {scores['eval_right']} of {len(test)} right")

    # The result is a Dask Series with a row for each of the table's.
    store = os.path.join(output, "labels.parquet")
    with dtd.Writer(like=test, store=store, overwrite=True, fill=-1) as writer:
        trainer.write_predictions(writer.remaining, writer, lambda logits: logits.argmax(1))
    say(f"{(writer.result == table['label']).sum().compute()} written labels are right")
    for name, dataset in (("training", train), ("evaluation", test)):
        stats = dataset.stats()
        say(f"{name}: rank 0 read {stats.rows // BATCH} batches in {stats.requests} requests")
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
