"""Scenarios for test_transformers.py, run by torchrun."""

import runpy
from functools import partial

import numpy as np
import pandas as pd
import torch
import transformers
from accelerate import Accelerator

import dask_torch_data as dtd
from tests.compat.frameworks import ranks
from tests.compat.frameworks.ranks import ROWS

accelerator = Accelerator(cpu=True)
recipe = runpy.run_path(str(ranks.EXAMPLES / "transformers_trainer.py"))

# A row's first two tokens spell out its number, which also decides its length.
TOKENS = [[row // 64, row % 64, *[5] * (row % 10)] for row in range(ROWS)]
GROUPED = {"train_sampling_strategy": "group_by_length"}
if accelerator.is_main_process:
    dtd.publish("table", pd.DataFrame({"input_ids": TOKENS, "label": np.arange(ROWS) % 2}))
accelerator.wait_for_everyone()


def watched_trainer(folder, **options):
    """Return a trainer as the example makes it, and a list of the rows that its model gets."""
    datasets = [dtd.DaskDataset.from_table("table", cache=False) for _ in range(2)]
    options |= {"num_train_epochs": 2, "save_steps": 20, "seed": 7}
    trainer, seen = recipe["make_trainer"](*datasets, folder, **options), []

    def note(model, args, inputs):
        seen.extend((inputs["input_ids"][:, :2] @ torch.tensor([64, 1])).tolist())

    trainer.model.register_forward_pre_hook(note, with_kwargs=True)
    return trainer, seen


def trained(folder, resume=None, sampler=None, lengths=None, **options):
    trainer, seen = watched_trainer(folder, **options)
    if lengths:
        trainer.lengths = lengths
    if sampler:
        trainer._get_train_sampler = partial(sampler, trainer)
    trainer.train(resume and str(folder.parent / resume))
    return {"seen": seen, **vars(trainer.train_dataset.stats())}


def predicted(folder):
    trainer, seen = watched_trainer(folder, **GROUPED)
    labels = trainer.predict(trainer.eval_dataset).label_ids.tolist()
    return {"seen": seen, "labels": labels, **vars(trainer.eval_dataset.stats())}


def written(folder):
    """Write a subset's predictions, whose rows fill neither the last batch nor the last round."""
    trainer, _ = watched_trainer(folder)
    some = trainer.eval_dataset.subset(np.arange(ROWS - 1, 0, -7))
    with dtd.Writer(like=some) as writer:
        trainer.write_predictions(some, writer, lambda logits: logits[:, 1])
    kept = trainer.predict(some).predictions[:, 1]
    return {"written": writer.result.compute().tolist(), "kept": kept.tolist()}


def written_without_the_last(folder):
    trainer, _ = watched_trainer(folder, dataloader_drop_last=True)
    trainer.write_predictions(trainer.eval_dataset, dtd.Writer(like=trainer.eval_dataset))


def collated(folder):
    """Give each collator the dataset's rows, and then the same values as Python's lists."""
    tokenizer, results = recipe["make_tokenizer"](), {}
    table = pd.DataFrame({"input_ids": TOKENS, "labels": TOKENS, "label": range(ROWS)})
    for collator, columns in [
        (transformers.DefaultDataCollator(), ["label"]),
        (transformers.DataCollatorWithPadding(tokenizer), ["input_ids", "label"]),
        (transformers.DataCollatorForLanguageModeling(tokenizer), ["input_ids"]),
        (transformers.DataCollatorForSeq2Seq(tokenizer), ["input_ids", "labels"]),
        (transformers.DataCollatorForTokenClassification(tokenizer), ["input_ids", "labels"]),
        (transformers.DataCollatorWithFlattening(), ["input_ids", "labels"]),
    ]:
        dataset, pair = dtd.DaskDataset.from_table(table, columns), []
        for rows in (dataset.__getitems__(range(12)), table[columns][:12].to_dict("records")):
            torch.manual_seed(0)
            pair.append({key: [str(it.dtype), it.tolist()] for key, it in collator(rows).items()})
        results[type(collator).__name__] = pair
    return results


ranks.run(
    {
        "shuffled": trained,
        "shuffled resumed": partial(trained, resume="shuffled/checkpoint-20"),
        "grouped": partial(trained, **GROUPED),
        "grouped resumed": partial(
            trained, resume="grouped/checkpoint-20", lengths=list(map(len, TOKENS)), **GROUPED
        ),
        "too few lengths": partial(trained, lengths=[3] * 100, **GROUPED),
        "sequential": partial(trained, train_sampling_strategy="sequential", max_steps=3),
        "data seed": partial(trained, data_seed=0, max_steps=3),
        "rebalanced": partial(trained, train_sampling_strategy="batch_rebalance"),
        "as it is": partial(trained, sampler=transformers.Trainer._get_train_sampler),
        "split twice": partial(trained, sampler=lambda _, rows: dtd.DaskDistributedSampler(rows)),
        "predicted": predicted,
        "written": written,
        "written without the last": written_without_the_last,
        "collated": collated,
        "trainer example": partial(ranks.example_in_the_group, "transformers_trainer.py"),
    }
)
if accelerator.is_main_process:
    dtd.unpublish("table")
accelerator.end_training()
