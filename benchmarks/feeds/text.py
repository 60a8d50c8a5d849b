"""Hugging Face ``datasets`` with the padding collator that ``Trainer`` uses."""

from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import DataCollatorWithPadding, PreTrainedTokenizerFast

from benchmarks.feeds.loading import through_loader
from benchmarks.stores import stored
from benchmarks.timing import Feed, Setting
from benchmarks.workloads import Tokens


def padded(setting: Setting, num_workers: int = 0) -> Feed:
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(WordLevel({"[PAD]": 0}, "[PAD]")),
        pad_token="[PAD]",
        model_input_names=["input_ids"],  # so that it makes no attention mask, as we make none
    )
    collator = DataCollatorWithPadding(tokenizer)

    def collate(rows: list[Any]) -> tuple[Any, Any]:
        batch = collator(rows)
        return batch["input_ids"], batch["labels"]

    dataset = datasets.load_from_disk(stored(setting, "tokens", _write))
    return through_loader(setting, dataset, collate_fn=collate, num_workers=num_workers)


def _write(work: Tokens, path: Path) -> None:
    ids = np.arange(work.rows)
    table = pa.table({"input_ids": work.features(ids), "labels": ids})
    datasets.Dataset(table, fingerprint="benchmark").save_to_disk(path)
