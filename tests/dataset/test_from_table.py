"""``from_table`` gives dicts of the chosen columns, and moves no others."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import dask_torch_data as dtd
from tests.support.rows import held_keys

ROWS = 60
TABLE = pd.DataFrame(
    {
        "text": [f"{row}" * 1000 for row in range(ROWS)],
        "tokens": [np.arange(row % 5 + 1) + row for row in range(ROWS)],
        "label": np.arange(ROWS),
        "score": np.arange(ROWS, dtype="float32") / 2,
    }
)


@pytest.fixture
def lazy(tmp_path):
    for start in range(0, ROWS, 20):
        TABLE[start : start + 20].to_parquet(tmp_path / f"{start}.parquet", index=False)
    return dd.read_parquet(tmp_path)


def listed(batch):
    return [(key, [np.asarray(one).tolist() for one in batch[key]]) for key in batch]


@pytest.mark.parametrize("form", ["pandas", "lazy", "on demand", "persisted", "name", "recipe"])
def test_any_choice_of_columns_gives_the_tables_values(client, lazy, form):
    if form in ("name", "recipe"):
        dtd.publish("table", lazy, persist=form == "name")
    table = {"pandas": TABLE, "name": "table", "recipe": "table"}.get(form, lazy)
    table = table.persist() if form == "persisted" else table
    options = {"persist": False} if form == "on demand" else {}
    for columns in (None, ["score", "tokens"], ["text"]):
        with dtd.DaskDataset.from_table(table, columns, **options) as dataset:
            rows = [59, 0, 21, 0]
            assert listed(dataset[rows]) == listed(TABLE[columns or list(TABLE)].iloc[rows])


def test_columns_of_a_name_come_in_the_order_asked(client, lazy):
    dtd.publish("table", lazy)

    @given(
        columns=st.lists(st.sampled_from(list(TABLE)), min_size=1, unique=True),
        rows=st.lists(st.integers(0, ROWS - 1), min_size=1),
    )
    def check(columns, rows):
        with dtd.DaskDataset.from_table("table", columns, with_index=True) as dataset:
            expected = [*listed(TABLE[columns].iloc[rows]), ("index", rows)]
            assert listed(dataset[rows]) == expected
            assert list(dataset[rows[0]]) == [*columns, "index"]

    check()


def test_a_name_is_read_where_it_is_and_only_its_chosen_columns_are_sent(client, lazy):
    dtd.publish("table", lazy)
    held = held_keys(client)
    with dtd.DaskDataset.from_table("table", ["label"]) as dataset:
        assert dataset[:]["label"].tolist() == list(range(ROWS))
        assert held_keys(client) <= held
        assert dataset.stats().bytes_fetched < 8 * ROWS + 1000
        assert "480 B" in repr(dataset)
        assert "tokens" not in dataset._repr_html_()
        assert pickle.loads(pickle.dumps(dataset))[7] == {"label": 7}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("loader", [DataLoader, dtd.DaskDataLoader])
def test_batches_are_dicts(client, lazy, loader, workers):
    dtd.publish("table", lazy)
    dataset = dtd.DaskDataset.from_table("table", ["score", "label"], with_index=True)
    batches = list(loader(dataset, 2, num_workers=workers))
    assert {type(batch) for batch in batches} == {dict}
    assert [listed(batch) for batch in batches] == [
        listed(dataset[start : start + 2]) for start in range(0, ROWS, 2)
    ]


def test_a_subclass_and_its_options_are_kept():
    class Labels(dtd.DaskDataset):
        def __getitem__(self, index):
            return super().__getitem__(index)["label"]

    dataset = Labels.from_table(TABLE, batch_transform=lambda batch: {"label": -batch["label"]})
    assert next(iter(DataLoader(dataset.subset([4, 9]), 2))).tolist() == [-4, -9]


def test_a_column_named_index_can_be_left_out(client):
    dtd.publish("table", TABLE[["label"]].reset_index())
    with pytest.raises(ValueError, match="have that key already"):
        dtd.DaskDataset.from_table("table", with_index=True)
    dataset = dtd.DaskDataset.from_table("table", ["label"], with_index=True)
    assert dataset[3] == {"label": 3, "index": 3}


@pytest.mark.parametrize(
    ("table", "columns", "error", "message"),
    [
        (
            TABLE,
            ["lable"],
            ValueError,
            "no column 'lable'. Choose one that it has, such as 'label'",
        ),
        (TABLE, "label", TypeError, "Pass a list"),
        (TABLE, {"label", "text"}, TypeError, "Pass a list"),
        (TABLE, [], ValueError, "one or more columns"),
        (TABLE, ["label", "label"], ValueError, "each once"),
        (TABLE["label"], None, TypeError, "needs a DataFrame, but the table is a Series"),
        (np.ones((2, 2)), None, TypeError, "needs a DataFrame"),
    ],
)
def test_misuse_is_explained(table, columns, error, message):
    with pytest.raises(error, match=message):
        dtd.DaskDataset.from_table(table, columns)
