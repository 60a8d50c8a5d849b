"""A small language model on packed corpora, saved on one layout and resumed on another.

    torchrun --nproc-per-node=4 examples/text_finetune.py run --steps 100
    torchrun --nproc-per-node=4 examples/text_finetune.py run --steps 200 --tp 1 \\
        --mix prose=4 code=2 docstrings=1 tests=3

The first job trains on three corpora, on a 2 x 2 mesh: two ranks share each copy of the model. The
second goes on from the checkpoint in the folder `run`, on a 4 x 1 mesh, with other shares and a
fourth corpus. Each corpus goes on at its own next row, so none repeats before it is used up.

The text is Python's own help and source code, written to Parquet, and its bytes are the tokens.
To tune a pretrained model, load it and its tokenizer with from_pretrained instead.

With DASK_SCHEDULER_ADDRESS set, that cluster tokenises the text, once for all ranks. Its workers
must be able to read the folder. Otherwise each rank does the work.
"""

import argparse
import doctest
import inspect
import os
import pydoc_data.topics
import unittest
from pathlib import Path

import dask.dataframe as dd
import pandas as pd
import pyarrow as pa
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

import dask_torch_data as dtd

END, CONTEXT, GLOBAL_BATCH, SAVE_EVERY = 256, 64, 16, 50
TOKENS = pd.ArrowDtype(pa.list_(pa.int32()))


# All of the data code is in these three functions.


def tokenise(texts):
    """Turn one partition's text into lists of tokens. This runs on a Dask worker."""
    return pd.Series([list(text.encode()) for text in texts], dtype=TOKENS)


def open_corpus(path):
    """Return a corpus's packed rows for training, and its last 32 for evaluation."""
    tokens = dd.read_parquet(path)["text"].map_partitions(tokenise, meta=(None, TOKENS))
    with dtd.DaskDataset(dtd.pack(tokens, CONTEXT, end=END)) as corpus:
        return corpus.subset(slice(-32)), corpus.subset(slice(-32, None))


def make_loader(corpora, shares, steps, mesh):
    return dtd.DaskDataLoader(
        dtd.concat({name: rows for name, (rows, _) in corpora.items()}),
        GLOBAL_BATCH // mesh["dp"].size(),
        shuffle=True,
        proportions=shares,
        epoch_size=steps * GLOBAL_BATCH,  # the whole run is one epoch
        mesh=mesh["dp"],
    )


def write_corpora(folder):
    """Write each corpus as Parquet files of paragraphs."""
    texts = {
        "prose": pydoc_data.topics.topics.values(),
        "code": map(inspect.getsource, [argparse, inspect]),
        "docstrings": filter(None, map(inspect.getdoc, filter(callable, vars(os).values()))),
        "tests": map(inspect.getsource, [doctest, unittest.case]),
    }
    for name, parts in texts.items():
        paragraphs = pd.DataFrame({"text": "\n\n".join(parts).split("\n\n")}).drop_duplicates()
        table = dd.from_pandas(paragraphs, npartitions=4)
        table.to_parquet(folder / name, write_index=False, compute_kwargs={"scheduler": "threads"})


def make_model(mesh):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=END + 1, num_attention_heads=2, **sizes))
    for layer in model.model.layers if mesh["tp"].size() > 1 else ():
        plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel()}
        parallelize_module(layer.mlp, mesh["tp"], {**plan, "down_proj": RowwiseParallel()})
    return fully_shard(model, mesh=mesh["dp"])


def loss_of(model, batch):
    """Return this rank's part of a step's mean loss. No token sees or predicts another document."""
    labels = batch["input_ids"].masked_fill(batch["position_ids"] == 0, -100)
    count = mean_of_ranks((labels != -100).sum())
    return model(**batch, labels=labels, num_items_in_batch=count, use_cache=False).loss


def mean_of_ranks(value):
    dist.all_reduce(total := value.detach().clone())
    return total.item() / dist.get_world_size()


def train(model, loader, folder, steps):
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    def state():
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "loader": loader}

    # A checkpoint gets its .metadata last, so one that a kill has cut short is passed over.
    done = max((int(path.parent.name) for path in folder.glob("*/.metadata")), default=0)
    if done:
        dcp.load(saved := state(), checkpoint_id=folder / str(done))
        parts = {"model_state_dict": saved["model"], "optim_state_dict": saved["optimizer"]}
        set_state_dict(model, optimizer, **parts)
        report(f"resuming after step {done}")

    for step, batch in enumerate(loader, done + 1):
        (loss := loss_of(model, batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % SAVE_EVERY == 0 or step == steps:
            dcp.save(state(), checkpoint_id=folder / str(step))
            report(f"step {step}: loss {mean_of_ranks(loss):.4f}, saved")


@torch.no_grad()
def evaluate(model, rows, mesh):
    (batch,) = dtd.DaskDataLoader(rows, len(rows) // mesh["dp"].size(), mesh=mesh["dp"])
    return mean_of_ranks(loss_of(model, batch))


def report(line):
    if dist.get_rank() == 0:
        print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("folder", type=Path, help="for the text and the checkpoints")
    add("--steps", type=int, default=100, help="in all, with those of earlier jobs")
    add("--tp", type=int, default=2, help="how many ranks share a copy of the model")
    add("--mix", nargs="+", default=["prose=6", "code=3", "docstrings=1"], metavar="CORPUS=SHARE")
    options = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start this script with torchrun")
    shares = {name: float(share) for name, share in (one.split("=") for one in options.mix)}

    dist.init_process_group("gloo")
    layout = dist.get_world_size() // options.tp, options.tp
    mesh = init_device_mesh("cpu", layout, mesh_dim_names=("dp", "tp"))
    text = options.folder.resolve() / "text"
    if dist.get_rank() == 0 and not text.exists():
        write_corpora(partial := text.with_suffix(".partial"))
        partial.rename(text)
    dist.barrier()

    corpora = {name: open_corpus(text / name) for name in shares}
    loader, model = make_loader(corpora, shares, options.steps, mesh), make_model(mesh)
    train(model, loader, options.folder / "checkpoints", options.steps)
    for name, (rows, held_out) in corpora.items():
        loss = evaluate(model, held_out, mesh)
        report(f"{name}: held-out loss {loss:.4f}, rank 0 trained on {rows.stats().rows} rows")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
