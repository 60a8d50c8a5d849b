"""A small language model on two corpora in set proportions, with evaluation and an exact resume.

    torchrun --nproc-per-node=2 examples/text_finetune.py run --stop-at 90
    torchrun --nproc-per-node=2 examples/text_finetune.py run

The second job goes on from the checkpoint in the folder `run`, and ends with the very weights of a
job that never stopped. Documents are packed into blocks of one length, or padded with --no-packing.

The text is Python's own help and source code, written to Parquet. The tokenizer and the model are
built here. To tune a pretrained pair, load them with from_pretrained instead.

With DASK_SCHEDULER_ADDRESS set, that cluster tokenises the text, once for all ranks. Its workers
need the tokenizers package, and must be able to read the folder. Otherwise each rank does the work.
"""

import argparse
import inspect
import itertools
import os
import pydoc_data.topics
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import torch
import torch.distributed as dist
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from torch.nn.parallel import DistributedDataParallel
from transformers import GPT2Config, GPT2LMHeadModel

import dask_torch_data as dtd

PROPORTIONS = {"prose": 0.75, "code": 0.25}
PAD, END = 0, 1
VOCABULARY, CONTEXT = 512, 64
GLOBAL_BATCH, SAVE_EVERY = 16, 20
TOKENS = pd.ArrowDtype(pa.list_(pa.int32()))


def write_corpora(folder):
    """Write each corpus as Parquet files of paragraphs, and train a tokenizer on both."""
    texts = {
        "prose": "\n\n".join(pydoc_data.topics.topics.values()),
        "code": "\n\n".join(map(inspect.getsource, [argparse, inspect, os])),
    }
    for name, text in texts.items():
        paragraphs = pd.DataFrame({"text": text.split("\n\n")}).drop_duplicates()
        table = dd.from_pandas(paragraphs, npartitions=4)
        table.to_parquet(folder / name, write_index=False, compute_kwargs={"scheduler": "threads"})
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        texts.values(), VOCABULARY, special_tokens=["<pad>", "<end>"], show_progress=False
    )
    tokenizer.save(str(folder / "tokenizer.json"))


def tokenise(partition, tokenizer, packing):
    """Turn one partition's text into rows of at most CONTEXT tokens. This runs on a Dask worker."""
    encodings = Tokenizer.from_str(tokenizer).encode_batch(partition["text"].tolist())
    documents = [[*one.ids, END] for one in encodings]
    if packing:  # the tokens that do not fill the partition's last block are left out
        tokens = np.fromiter(itertools.chain.from_iterable(documents), np.int32)
        rows = list(tokens[: len(tokens) // CONTEXT * CONTEXT].reshape(-1, CONTEXT))
    else:
        rows = [document[:CONTEXT] for document in documents]
    return pd.DataFrame({"input_ids": pd.array(rows, TOKENS)})


def open_corpus(folder, name, packing):
    """Return a corpus's rows for training, and its last twentieth for evaluation."""
    tokenizer = (folder / "tokenizer.json").read_text(encoding="utf-8")
    text = dd.read_parquet(folder / name)
    table = text.map_partitions(tokenise, tokenizer, packing, meta={"input_ids": TOKENS})
    with dtd.DaskDataset.from_table(table, padding=PAD) as corpus:
        cut = len(corpus) - len(corpus) // 20
        return corpus.subset(slice(cut)), corpus.subset(slice(cut, None))


def make_model():
    torch.manual_seed(0)
    sizes = {"n_positions": CONTEXT, "n_embd": 32, "n_layer": 2, "n_head": 2}
    special = {"pad_token_id": PAD, "bos_token_id": END, "eos_token_id": END}
    return GPT2LMHeadModel(GPT2Config(vocab_size=VOCABULARY, **sizes, **special))


def losses(model, batch):
    """Return the loss of each token that is not padding."""
    ids = batch["input_ids"].long()
    logits, targets = model(ids, attention_mask=ids != PAD).logits[:, :-1], ids[:, 1:]
    is_text = targets != PAD
    return torch.nn.functional.cross_entropy(logits[is_text], targets[is_text], reduction="none")


def train(model, corpora, path, options):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    dataset = dtd.concat(corpora)
    sampler = dtd.DaskDistributedSampler(
        dataset, proportions=list(PROPORTIONS.values()), epoch_size=options.steps * GLOBAL_BATCH
    )
    loader = dtd.DaskDataLoader(dataset, GLOBAL_BATCH // ranks, sampler=sampler)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}

    done = 0
    if path.exists():
        checkpoint = torch.load(path)
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])
        done = checkpoint["step"]
        report(f"resuming after step {done}")

    parallel = DistributedDataParallel(model.train())
    for step, batch in enumerate(loader, done + 1):
        torch.manual_seed(step * ranks + rank)  # so that a resumed job repeats the dropout too
        loss = losses(parallel, batch).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and (step % SAVE_EVERY == 0 or step == options.steps):
            checkpoint = {name: part.state_dict() for name, part in parts.items()}
            torch.save({**checkpoint, "step": step}, path.with_suffix(".partial"))
            path.with_suffix(".partial").replace(path)  # a kill never leaves half a checkpoint
            report(f"step {step}: loss {loss.item():.3f}, saved")
        if step == options.stop_at:
            break


@torch.no_grad()
def perplexity(model, dataset):
    """Count every token once. Ranks may differ by a batch, so they add up only at the end."""
    sampler = dtd.DaskDistributedSampler(dataset, shuffle=False, pad=False)
    totals = torch.zeros(2, dtype=torch.float64)
    for batch in dtd.DaskDataLoader(dataset, 32, sampler=sampler):
        each = losses(model.eval(), batch)
        totals += torch.tensor([each.sum(), len(each)])
    dist.all_reduce(totals)
    return (totals[0] / totals[1]).exp().item()


def report(line):
    if dist.get_rank() == 0:
        print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the text, the tokenizer and the checkpoint")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--stop-at", type=int, metavar="STEP", help="leave off after this step")
    parser.add_argument("--packing", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start this script with torchrun")

    dist.init_process_group("gloo")
    folder = options.folder.resolve()
    if dist.get_rank() == 0 and not (folder / "tokenizer.json").exists():
        write_corpora(folder)
    dist.barrier()
    corpora = {name: open_corpus(folder, name, options.packing) for name in PROPORTIONS}

    model = make_model()
    train(model, [rows for rows, _ in corpora.values()], folder / "checkpoint.pt", options)
    for name, (rows, held_out) in corpora.items():
        score = perplexity(model, held_out)
        report(f"{name}: perplexity {score:.1f}, rank 0 trained on {rows.stats().rows} rows")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
