"""``padding=`` gives one array as wide as the batch's longest list, however the batch is read."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset

import dask_torch_data as dtd
from tests.support.oracle import assert_same, collated, cut, frame_of, objects, via_rows

ROWS = 24
TOKENS = objects(*(np.arange(row * 5 % 7, dtype="int32") + 10 * row + 1 for row in range(ROWS)))
TABLE = pd.DataFrame({"tokens": TOKENS, "labels": TOKENS * -1, "row": np.arange(ROWS)})
BATCHES = [[3, 20, 1, 3], [0, 7], [4], [23, 0, 10, 17], [6, 13, 2, 4]]


def pad(lists, fill):
    width = max(map(len, lists), default=0)
    rows = [[*one, *[fill] * (width - len(one))] for one in lists]
    return np.array(rows, "int32").reshape(len(lists), width)


def expected(rows):
    return {
        "tokens": pad(TOKENS[rows], 0),
        "labels": pad(TOKENS[rows] * -1, -100),
        "row": np.array(rows, "int64"),
        "mask": pad(TOKENS[rows], 0) > 0,
    }


def opened(table=TABLE, cls=dtd.DaskDataset, **options):
    return cls.from_table(table, padding={"tokens": 0, "labels": -100}, mask="mask", **options)


class Subclass(dtd.DaskDataset):
    def __getitem__(self, index):
        return dict(super().__getitem__(index))


class Wrapper(Subset):
    def __getitems__(self, indices):
        return [dict(self[index]) for index in indices]


def halves(dataset):
    return [dataset.subset(slice(9)), dataset.subset(slice(9, None))]


DATASETS = {
    "plain": opened,
    "pickled": lambda: pickle.loads(pickle.dumps(opened())),
    "transform": lambda: opened(transform=dict),
    "batch_transform": lambda: opened(batch_transform=dict),
    "subclass": lambda: opened(cls=Subclass),
    "concat": lambda: dtd.concat(halves(opened())),
    "concat with transforms": lambda: dtd.concat(halves(opened(batch_transform=dict))),
    "concat of subclasses": lambda: dtd.concat(halves(opened(cls=Subclass))),
    "torch's concat": lambda: ConcatDataset(halves(opened())),
    "torch's subset": lambda: Subset(opened(), range(ROWS)),
}


@pytest.mark.parametrize("loader", [DataLoader, dtd.DaskDataLoader])
@pytest.mark.parametrize("collate_fn", [None, via_rows])
@pytest.mark.parametrize("name", DATASETS)
def test_every_loader_pads_each_batch_to_its_own_longest(name, collate_fn, loader):
    batches = loader(DATASETS[name](), batch_sampler=BATCHES, collate_fn=collate_fn)
    assert_same(list(batches), [collated(expected(rows)) for rows in BATCHES])


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("loader", [DataLoader, dtd.DaskDataLoader])
def test_batches_that_were_read_ahead_are_padded_each_on_its_own(client, loader, num_workers):
    table = pd.concat([TABLE] * 10, ignore_index=True)
    table["tokens"] = table["tokens"].astype(pd.ArrowDtype(pa.list_(pa.int32())))
    with opened(frame_of(*cut(table, [100, 0, 40, 100]))) as dataset:
        sampler = dtd.DaskDistributedSampler(dataset)
        order = np.reshape(sampler.generate_indices(), (-1, 2)) % ROWS
        batches = list(loader(dataset, 2, sampler=sampler, num_workers=num_workers))
    assert_same(batches, [collated(expected(rows)) for rows in order])


@pytest.mark.parametrize("name", ["plain", "transform", "batch_transform", "concat"])
def test_indexing_pads_a_batch_and_leaves_one_row_as_it_is(name):
    dataset = DATASETS[name]()
    for rows in [*BATCHES, []]:
        assert_same(dataset[rows], expected(rows))
    assert_same(dataset[3]["tokens"], TOKENS[3])


def test_a_collate_fn_gets_rows_of_one_length():
    dataset = Wrapper(dtd.concat(halves(opened())), range(ROWS))
    (rows,) = dtd.DaskDataLoader(dataset, batch_sampler=BATCHES[:1], collate_fn=list)
    assert_same(np.stack([row["labels"] for row in rows]), expected(BATCHES[0])["labels"])


def test_columns_go_by_label_key_or_position_and_the_others_stay_ragged():
    rows = BATCHES[0]
    ragged, filled = TOKENS[rows], pad(TOKENS[rows], 7)
    assert_same(dtd.DaskDataset(TOKENS, TOKENS, padding=7)[rows], (filled, filled))
    assert_same(dtd.DaskDataset(TOKENS, TOKENS, padding={1: 7})[rows], (ragged, filled))
    named = dtd.DaskDataset({"a": TABLE["tokens"], "b": TOKENS}, padding={"a": 7})
    assert_same(named[rows], {"a": filled, "b": ragged})
    framed = dtd.DaskDataset(TABLE[["tokens"]], padding={"tokens": 7}, with_index=True)
    batch = ({"tokens": filled}, np.array(rows))
    assert_same(framed[rows], batch)
    assert_same(via_rows([framed[row] for row in rows]), collated(batch))


def test_a_member_whose_lists_have_one_length_is_padded_too():
    even = objects(*np.ones((3, 2), "int32"))
    both = dtd.concat(dtd.DaskDataset(one, padding=0) for one in (even, TOKENS))
    for rows in [0, 1], [0, 4], [6, 2]:
        assert_same(both[rows], (pad(np.concatenate([even, TOKENS])[rows], 0),))


def test_rows_with_more_axes_are_padded_along_their_first():
    frames = objects(*(np.full((length, 2), length, "float32") for length in (1, 3, 0)))
    ((batch,),) = DataLoader(dtd.DaskDataset(frames, padding=float("nan")), 3)
    assert batch.shape == (3, 3, 2)
    assert torch.isnan(batch).sum(dim=(1, 2)).tolist() == [4, 0, 6]
    assert batch.nansum(dim=(1, 2)).tolist() == [2, 18, 0]
    with pytest.raises(ValueError, match=r"only the first axis.*\(1, 2\), \(2, 3\)"):
        dtd.DaskDataset(objects(np.ones((1, 2)), np.ones((2, 3))), padding=0)[:]


@pytest.mark.parametrize(
    ("table", "padding", "error", "message"),
    [
        (TABLE, "longest", TypeError, "must be a fill value.*'longest'"),
        (TABLE, True, TypeError, "must be a fill value.*True"),
        (TABLE, {"tokens": None}, TypeError, "must be a fill value"),
        (
            TABLE,
            {"token": 0},
            ValueError,
            r"'token' is not one. Choose from \['tokens', 'labels'\]",
        ),
        (TABLE, {"row": 0}, ValueError, "'row' is not one"),
        (TABLE, 0.5, ValueError, "'tokens' holds lists of int32, which cannot show 0.5"),
        (TABLE, 2**31, ValueError, "cannot show 2147483648"),
        (TABLE, float("nan"), ValueError, "cannot show nan"),
        (TABLE.astype(str), 0, ValueError, "has none. Its columns hold strings.*convert-string"),
    ],
)
def test_bad_padding_is_refused_when_the_dataset_is_opened(table, padding, error, message):
    with pytest.raises(error, match=message):
        dtd.DaskDataset.from_table(table, padding=padding)


def test_a_mask_follows_the_lengths_and_not_the_values():
    ids = objects(np.array([0, 5, 0]), np.array([0]))
    filled, mask = np.array([[0, 5, 0], [0, 0, 0]]), np.array([[1, 1, 1], [1, 0, 0]], bool)
    options = {"padding": 0, "mask": "mask", "with_index": True}
    dataset = dtd.DaskDataset(ids, **options)
    assert_same(dataset[:], (filled, mask, np.arange(2)))
    assert_same(via_rows([dataset[0], dataset[1]]), collated(dataset[:]))
    narrow = objects(np.array([0], "int8"))
    both = dtd.concat(dtd.DaskDataset({"ids": one}, **options) for one in (ids[:1], narrow))
    assert_same(both[:], {"ids": filled, "mask": mask, "index": np.arange(2)})


def test_columns_of_different_lengths_have_a_mask_each():
    table = TABLE.assign(labels=TOKENS[::-1], pair=[[1, 2]] * ROWS)
    with pytest.raises(ValueError, match=r"Name its column, as in mask=\{'tokens': 'mask'\}"):
        dtd.DaskDataset.from_table(table, padding=0, mask="mask")[:]
    batch = dtd.DaskDataset.from_table(table, padding=0, mask={"labels": "b", "tokens": "a"})[:]
    assert_same((batch["a"], batch["b"]), (batch["tokens"] > 0, batch["labels"] > 0))
    batch = dtd.DaskDataset.from_table(table, ["pair", "tokens"], padding=0, mask="mask")[:]
    assert_same(batch["mask"], batch["tokens"] > 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"padding": 0, "mask": True}, "mask must be a name"),
        ({"mask": "mask"}, "no column is padded"),
        ({"padding": 0, "mask": "row"}, "have that key already"),
        ({"padding": 0, "mask": "index", "with_index": True}, "have that key already"),
        ({"padding": {"tokens": 0}, "mask": {"labels": "m"}}, r"Choose from \['tokens'\]"),
    ],
)
def test_a_bad_mask_is_refused_when_the_dataset_is_opened(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dtd.DaskDataset.from_table(TABLE, **options)
