"""``pack`` gives the rows of plain concatenation, however the documents are stored and read."""

import pickle
from collections import Counter
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import dask_torch_data as dtd
from dask_torch_data._read.view import row_lengths
from tests.support import wait_until
from tests.support.oracle import array_of, assert_same, collated, cut, frame_of, objects, pick
from tests.support.rows import held_keys

TOKENS = pd.ArrowDtype(pa.list_(pa.int32()))
LENGTHS = np.random.default_rng(0).integers(0, 40, 200)
DOCUMENTS = [one.tolist() for one in cut(np.arange(LENGTHS.sum()) + 1, LENGTHS)]


def concatenated(documents, length, end=None):
    documents = [[*one, *[end] * (end is not None)] for one in documents]
    tokens = [(token, not place) for one in documents for place, token in enumerate(one)]
    tokens, positions = tokens[: len(tokens) // length * length], []
    for number, (_, is_first) in enumerate(tokens):
        positions.append(0 if is_first or not number % length else positions[-1] + 1)
    columns = {"input_ids": [token for token, _ in tokens], "position_ids": positions}
    return {name: np.array(one, "int64").reshape(-1, length) for name, one in columns.items()}


def in_arrow(documents, piece=1000):
    pieces = [documents[start : start + piece] for start in range(0, len(documents), piece)]
    return pd.Series(pd.arrays.ArrowExtensionArray(pa.chunked_array(pieces, TOKENS.pyarrow_dtype)))


FORMS = {
    "arrow": in_arrow,
    "arrow in pieces": lambda documents: in_arrow(documents, piece=2),
    "sliced arrow": lambda documents: in_arrow([[9], *documents])[1:],
    "lists": lambda documents: pd.Series(objects(*documents)),
    "arrays": lambda documents: pd.Series(objects(*(np.array(one, "u2") for one in documents))),
}
WHOLE = concatenated(DOCUMENTS, 16, end=0)


def corpus():
    return frame_of(*map(in_arrow, cut(DOCUMENTS, [20] * 10)))


def rows_in(batches):
    return [row for batch in batches for row in batch["input_ids"].tolist()]


@given(data=st.data(), length=st.integers(1, 12), end=st.sampled_from([None, 0, -1, 2**40]))
def test_rows_are_those_of_plain_concatenation(data, length, end):
    document = st.lists(st.integers(1, 60_000), max_size=30)
    parts = data.draw(st.lists(st.lists(document, max_size=6), max_size=5))
    parts.insert(data.draw(st.integers(0, len(parts))), [list(range(1, 13))])
    forms = [data.draw(st.sampled_from(list(FORMS))) for _ in parts]
    source = frame_of(*(FORMS[form](part) for form, part in zip(forms, parts, strict=True)))
    dataset = dtd.DaskDataset(dtd.pack(source, length, end=end), persist=data.draw(st.booleans()))
    whole = concatenated([one for part in parts for one in part], length, end)
    assert_same(dataset[:], whole)
    rows = data.draw(st.lists(st.integers(0, len(dataset) - 1), max_size=9))
    dataset.prefetch(rows[::2])
    assert_same(dataset[rows], pick(whole, rows))
    assert_same(dataset[-1], pick(whole, -1))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("persist", [True, False])
def test_every_form_of_a_name_is_read(client, form, persist):
    parts = [FORMS[form](part).to_frame("ids") for part in cut(DOCUMENTS, [70, 0, 1, 129])]
    dtd.publish("web", frame_of(*(part.assign(score=1.5) for part in parts)), persist=persist)
    with dtd.DaskDataset(dtd.pack("web", 16, end=0)) as dataset:
        rows = np.random.default_rng(0).integers(0, len(dataset), 300)
        assert_same(dataset[rows], pick(WHOLE, rows))
        assert_same(pickle.loads(pickle.dumps(dataset))[:], WHOLE)
        assert "position_ids" in dataset._repr_html_()
        assert "cannot be shown" not in dataset._repr_html_()


@pytest.mark.parametrize("column", [None, "ids"])
@pytest.mark.parametrize("documents", [DOCUMENTS, np.arange(600).reshape(-1, 3).tolist()])
def test_cached_documents_give_the_same_rows(client, documents, column):
    table = pd.DataFrame({"score": 1.5, "ids": in_arrow(documents)})
    dtd.publish("web", frame_of(*cut(table, [70, 0, 1, 129])))
    whole = concatenated(documents, 16, end=0)
    with dtd.DaskDataset(dtd.pack("web", 16, end=0, column=column), cache=True) as dataset:

        def is_read_from_the_cache(rows):
            before = dataset.stats().requests
            assert_same(dataset[rows], pick(whole, rows))
            return dataset.stats().requests == before

        wait_until(lambda: is_read_from_the_cache([3, 0, 3]))
        wait_until(lambda: is_read_from_the_cache(np.arange(len(dataset))[::-1]))


def test_documents_of_one_length_and_arrays_of_lists():
    documents = np.arange(30).reshape(10, 3).tolist()
    for source in in_arrow(documents), objects(*documents), array_of(objects(*documents)):
        assert_same(dtd.DaskDataset(dtd.pack(source, 7, end=99))[:], concatenated(documents, 7, 99))


def test_only_a_rows_own_tokens_travel(client):
    with dtd.DaskDataset(dtd.pack(frame_of(in_arrow([[1] * 200_000, [2]])), 100)) as dataset:
        assert dataset[7]["input_ids"].tolist() == [1] * 100
        assert dataset.stats().bytes_fetched < 1000


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("loader", [DataLoader, dtd.DaskDataLoader])
def test_loaders_through_subsets_and_concatenations(anywhere, loader, workers):
    first = dtd.DaskDataset(dtd.pack(corpus(), 16, end=0), persist=False).subset(slice(5, 90, 2))
    second = dtd.DaskDataset(dtd.pack(in_arrow(DOCUMENTS), 16, end=0))
    rows = np.array([*range(5, 90, 2), *range(len(second))])
    sampler = dtd.DaskDistributedSampler(first + second, shuffle="block")
    order = rows[list(sampler)]
    sampler.set_epoch(0)
    batches = list(loader(first + second, 32, sampler=sampler, num_workers=workers))
    assert sorted(order) == sorted(rows)
    for batch, own in zip(batches, cut(order, [32] * len(batches)), strict=True):
        assert_same(batch, collated(pick(WHOLE, own)))


def test_the_block_order_follows_the_chunks_and_resumes():
    dataset = dtd.DaskDataset(dtd.pack(corpus(), 16, end=0), persist=False, with_index=True)

    def loader():
        return dtd.DaskDataLoader(dataset, 8, shuffle="block", pool_bytes=18_000)

    whole = list(loader())
    assert_same(whole[0]["input_ids"].numpy(), WHOLE["input_ids"][whole[0]["index"]])
    assert sorted(rows_in(whole)) == sorted(WHOLE["input_ids"].tolist())
    chunks = (LENGTHS + 1).cumsum()[19::20].searchsorted(whole[0]["index"].numpy() * 16, "right")
    assert len(set(chunks)) <= 5
    stopped, resumed = loader(), loader()
    before = [batch for _, batch in zip(range(5), stopped, strict=False)]
    resumed.load_state_dict(stopped.state_dict())
    assert rows_in([*before, *resumed]) == rows_in(whole)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_models_loss_is_that_of_the_documents_apart(kind):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=50, max_position_embeddings=16, initializer_range=0.5, **sizes
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    documents = [[token % 49 + 1 for token in one] for one in DOCUMENTS]
    dataset = dtd.DaskDataset(dtd.pack(in_arrow(documents), 16, end=0))
    batch = next(iter(dtd.DaskDataLoader(dataset, 8, shuffle=True)))

    labels = batch["input_ids"].masked_fill(batch["position_ids"] == 0, -100)
    packed = model(**batch, labels=labels, use_cache=False)

    ends = [row.eq(0).nonzero()[:, 0] + 1 for row in batch["input_ids"]]
    rows = map(torch.tensor_split, batch["input_ids"], ends)
    parts = [part for row in rows for part in row if len(part)]
    logits = [model(part[None]).logits[0] for part in parts]
    targets = torch.cat([part[1:] for part in parts])
    loss = torch.nn.functional.cross_entropy(torch.cat([one[:-1] for one in logits]), targets)
    assert packed.loss.item() == pytest.approx(loss.item(), rel=1e-5)
    apart = torch.cat(logits).view_as(packed.logits)
    assert (packed.logits - apart).abs().max() < 1e-3
    assert (model(batch["input_ids"]).logits - apart).abs().max() > 0.1  # so the positions matter


def logged(folder):
    """Return a lazy corpus that logs its loads, and whose documents are reversed if told so."""

    def load(number, part):
        with open(f"{folder}/loads", "a") as log:
            log.write(f"{number}\n")
        return part[::-1] if Path(folder, "reverse").exists() else part

    parts = list(map(in_arrow, cut(DOCUMENTS, [50] * 4)))
    return dd.from_map(load, range(4), parts, meta=parts[0][:0])


def test_a_publication_is_measured_once(client, tmp_path):
    def loads_to_open():
        (tmp_path / "loads").write_text("")
        with dtd.DaskDataset(dtd.pack("web", 16, end=0)) as dataset:
            assert len(dataset) == len(WHOLE["input_ids"])
        wait_until(lambda: held_keys(client) <= of_earlier_tests)
        return Counter((tmp_path / "loads").read_text().split())

    of_earlier_tests = held_keys(client)  # whose open datasets hold chunks until they are collected
    dtd.publish("web", logged(tmp_path), persist=False)
    assert len(loads_to_open()) == 4
    assert not loads_to_open()
    with dtd.DaskDataset("web") as documents:
        assert row_lengths(documents).tolist() == LENGTHS.tolist()
    assert not (tmp_path / "loads").read_text()
    dtd.publish("web", logged(tmp_path), persist=False, overwrite=True)
    assert len(loads_to_open()) == 4


@pytest.mark.parametrize("cache", [False, True])
def test_documents_that_have_changed_are_refused(tmp_path, cache):
    dataset = dtd.DaskDataset(dtd.pack(logged(tmp_path), 16), persist=False, cache=cache)
    (tmp_path / "reverse").touch()
    for _ in range(2):
        with pytest.raises(ValueError, match=r"had a list of \d+ values when it was measured"):
            dataset[:]


@pytest.mark.parametrize("form", ["arrow", "lists"])
def test_a_missing_document_is_refused_when_it_is_read(form):
    dataset = dtd.DaskDataset(dtd.pack(FORMS[form]([[1, 2, 3], None, [4, 5]]), 4, end=0))
    assert dataset[0]["input_ids"].tolist() == [1, 2, 3, 0]
    with pytest.raises(ValueError, match="has a missing list"):
        dataset[1]


def test_one_of_several_columns_must_be_chosen(client):
    table = pd.DataFrame({"mask": in_arrow([[1]] * 200), "ids": in_arrow(DOCUMENTS)})
    dtd.publish("web", table)
    for source in "web", table:
        with pytest.raises(ValueError, match=r"has \['mask', 'ids'\]. Choose one, as in column="):
            dtd.DaskDataset(dtd.pack(source, 16, end=0))
        assert_same(dtd.DaskDataset(dtd.pack(source, 16, end=0, column="ids"))[:], WHOLE)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (lambda: dtd.pack(np.arange(9), 3), r"holds int64.*windows\(tokens, 3, stride=3\)"),
        (lambda: dtd.pack(pd.Series([[0.5], [1.0, 2.0]]), 3), "holds lists of float64"),
        (lambda: dtd.pack(pd.Series(["some", "text"]), 3), "holds strings"),
        (lambda: dtd.pack(in_arrow([[1], [2, 3]]), 4), "Pass length=3 or less"),
        (lambda: dtd.pack(corpus(), 0), "length must be at least 1"),
        (lambda: dtd.pack(corpus(), 4, end="</s>"), "end must be an integer"),
        (lambda: dtd.pack(dtd.map_rows(corpus(), len), 4), "lists that are stored"),
        (lambda: dtd.map_rows(dtd.pack(corpus(), 4), len), "straight into a dataset"),
        (lambda: dtd.windows(dtd.pack(corpus(), 4), 2), "straight"),
    ],
)
def test_misuse(source, words):
    with pytest.raises((TypeError, ValueError), match=words):
        dtd.DaskDataset(source())


def test_the_lengths_of_a_datasets_rows(anywhere):
    table = pd.DataFrame({"n": LENGTHS, "pair": [[1, 2]] * 200, "ids": in_arrow(DOCUMENTS, 7)})
    chosen = dtd.DaskDataset.from_table(frame_of(*cut(table, [150, 0, 50])), ["ids", "pair"])
    keyed = dtd.DaskDataset({"n": LENGTHS, "ids": FORMS["arrays"](DOCUMENTS)})
    nested = chosen.subset(slice(9, None, -3)) + torch.utils.data.Subset(keyed, [5, -1])
    assert row_lengths(nested).tolist() == LENGTHS[[9, 6, 3, 0, 5, -1]].tolist()
    assert row_lengths(chosen.subset([4, 4]), "pair").tolist() == [2, 2]
    with pytest.raises(ValueError, match=r"'n' is not one. Choose from \['ids'\]"):
        row_lengths(keyed, "n")
