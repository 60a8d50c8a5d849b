"""Packed rows, and batches within a budget of tokens: this package, ``datasets`` and Grain.

Each peer gets its quickest form. ``datasets`` reads an Arrow file in its Arrow format, with no
tokenizer's collator. Grain reads arrays in RAM, with no threads, as it advises for those.
"""

import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

import dask_torch_data as dtd
from benchmarks.stores import stored
from benchmarks.timing import Feed, Setting
from benchmarks.workloads import Documents, Packed

SORTED_AT_ONCE = 4096  # rows, from which a peer cuts its batches


def packed(setting: Setting) -> Feed:
    source = dtd.pack("data", Packed.CONTEXT, end=0)
    dataset = dtd.DaskDataset(source, client=setting.address, with_index=True)
    loader = dtd.DaskDataLoader(dataset, setting.work.batch, shuffle=True)
    return Feed(lambda _: (((b["input_ids"], b["position_ids"]), b["index"]) for b in loader))


def budgeted(setting: Setting) -> Feed:
    dataset = dtd.DaskDataset("data", "labels", client=setting.address, padding=0)
    loader = dtd.DaskDataLoader(dataset, shuffle=True, max_tokens=Documents.BUDGET)
    return _with_padding(Feed(lambda _: loader), setting.work)


def huggingface_packed(setting: Setting) -> Feed:
    """It has no packer, so the rows are packed beforehand, which is not timed."""
    dataset = _arrow_file(setting, "packed", _write_packed)
    batches = BatchSampler(RandomSampler(dataset), setting.work.batch, drop_last=False)

    def to_tensors(batch: pa.Table) -> Any:
        columns = (batch[name].combine_chunks().flatten() for name in ("input_ids", "position_ids"))
        rows = [torch.from_numpy(one.to_numpy()).view(len(batch), -1) for one in columns]
        return rows, torch.from_numpy(batch["labels"].to_numpy())

    loader = DataLoader(dataset, None, sampler=batches, collate_fn=to_tensors)
    return Feed(lambda _: loader)


def huggingface_budgeted(setting: Setting) -> Feed:
    dataset, lengths = _arrow_file(setting, "documents", _write_documents), setting.work.lengths

    def to_tensors(batch: pa.Table) -> Any:
        lists = batch["input_ids"].combine_chunks()
        tokens = _padded(lists.flatten().to_numpy(), lists.value_lengths().to_numpy())
        return tokens, torch.from_numpy(batch["labels"].to_numpy())

    def epoch(number: int) -> Any:
        order = np.random.default_rng(number).permutation(len(dataset))
        windows = np.split(order, range(SORTED_AT_ONCE, len(order), SORTED_AT_ONCE))
        batches = (rows[own].tolist() for rows in windows for own in _cut(lengths[rows]))
        return DataLoader(dataset, None, sampler=batches, collate_fn=to_tensors)

    return _with_padding(Feed(epoch), setting.work)


def grain_packed(setting: Setting) -> Feed:
    """The documents are not shuffled, so that its rows can be checked against the same ones."""
    import grain

    work = setting.work
    documents = [{"ids": np.append(one, 0)} for one in work.in_memory()]
    parent = grain.MapDataset.source(documents).to_iter_dataset(grain.ReadOptions(0, 0))
    rows = grain.experimental.ConcatThenSplitIterDataset(
        parent, length_struct={"ids": work.CONTEXT}
    )

    def epoch(_: int) -> Iterator[Any]:
        labels = torch.arange(work.rows).split(work.batch)  # it pads a last row, which we leave out
        for own, batch in zip(labels, rows.batch(work.batch), strict=False):
            columns = (batch[name][: len(own)] for name in ("ids", "ids_positions"))
            yield [torch.from_numpy(one).long() for one in columns], own

    return Feed(epoch)


def grain_budgeted(setting: Setting) -> Feed:
    import grain

    documents = grain.MapDataset.source(list(enumerate(setting.work.in_memory())))

    def epoch(number: int) -> Iterator[Any]:
        windows = documents.shuffle(number).batch(SORTED_AT_ONCE, batch_fn=list)
        for window in windows.to_iter_dataset(grain.ReadOptions(0, 0)):
            lengths = np.array([len(tokens) for _, tokens in window])
            for own in _cut(lengths):
                labels, lists = zip(*map(window.__getitem__, own.tolist()), strict=True)
                yield (
                    _padded(np.concatenate(lists), lengths[own]),
                    torch.from_numpy(np.array(labels)),
                )

    return _with_padding(Feed(epoch), setting.work)


def _cut(lengths: np.ndarray) -> list[np.ndarray]:
    """Return batches of similar lengths within the budget, in random order. No peer has this."""
    order, cuts = lengths.argsort()[::-1], [0]
    while cuts[-1] < len(order):
        cuts.append(cuts[-1] + Documents.BUDGET // lengths[order[cuts[-1]]])
    batches = [order[start:stop] for start, stop in itertools.pairwise(cuts)]
    return [batches[number] for number in np.random.default_rng(0).permutation(len(batches))]


def _padded(tokens: np.ndarray, lengths: np.ndarray) -> torch.Tensor:
    rows = np.zeros((len(lengths), lengths.max()), tokens.dtype)
    rows[np.arange(rows.shape[1]) < lengths[:, None]] = tokens
    return torch.from_numpy(rows)


def _with_padding(feed: Feed, work: Documents) -> Feed:
    def padding(seconds: float) -> dict[str, float]:
        cells = sum(tokens.numel() for tokens, _ in feed.epoch(0))
        return {"padding": 100 * (1 - int(work.lengths.sum()) / cells)}

    feed.afterwards = padding
    return feed


def _arrow_file(setting: Setting, kind: str, write: Any) -> Any:
    import datasets

    def save(work: Documents, path: Path) -> None:
        datasets.Dataset(pa.table(write(work)), fingerprint="benchmark").save_to_disk(path)

    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    return datasets.load_from_disk(stored(setting, kind, save)).with_format("arrow")


def _write_packed(work: Packed) -> dict[str, Any]:
    ids = np.arange(work.rows)
    tokens, positions = (
        pa.FixedSizeListArray.from_arrays(one.ravel(), work.CONTEXT) for one in work.packed(ids)
    )
    return {"input_ids": tokens, "position_ids": positions, "labels": ids}


def _write_documents(work: Documents) -> dict[str, Any]:
    ids = np.arange(work.rows)
    return {"input_ids": work.features(ids), "labels": ids}
