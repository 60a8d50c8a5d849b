"""Dask joins small Parquet files if few columns are read. Some steps' rows depend on that."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import dask_torch_data as dtd

FILES, ROWS = 8, 80


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("files"), np.arange(ROWS)
    whole = pd.DataFrame({"x": rows, "time": rows // 3} | dict.fromkeys("abcdef", rows))
    dd.from_pandas(whole, FILES).to_parquet(folder)
    table = dd.read_parquet(folder)[["x", "time"]]
    assert (table + 1).optimize().npartitions < FILES
    return table


STEPS = {
    "sample": lambda table: table.sample(frac=0.5, random_state=0),
    "random_split": lambda table: table.random_split([0.5, 0.5], random_state=0)[0],
    "sorted index": lambda table: table.set_index("time", sorted=True),
    "found to be sorted": lambda table: table.assign(key=table["x"]).set_index("key"),
    "merge_asof": lambda table: dd.merge_asof(table, table.rename(columns={"x": "y"}), on="time"),
}


def assert_has_the_rows_that_dask_computes(column):
    with dask.config.set(scheduler="sync"):  # Dask's sort can deadlock a scheduler in this process
        expected = column.compute().tolist()
    with dtd.DaskDataset(column, persist=False) as dataset:
        assert dataset[:][0].tolist() == expected


@pytest.mark.parametrize("step", STEPS)
def test_rows_on_demand_are_those_that_dask_computes(anywhere, table, step):
    assert_has_the_rows_that_dask_computes(STEPS[step](table)["x"])


def test_partitions_of_a_given_size_keep_all_rows(table):
    """With no cluster, since Dask's measuring of them deadlocks a scheduler in this process."""
    assert_has_the_rows_that_dask_computes(table.repartition(partition_size=500)["x"])


@pytest.mark.filterwarnings("ignore:This order takes rows from all chunks")
@pytest.mark.parametrize("persist", [True, False])
@pytest.mark.parametrize("step", ["reversed", "sample"])
def test_a_mask_and_weights_go_to_their_own_rows(anywhere, table, step, persist):
    table = table.map_partitions(lambda part: part[::-1])
    table = STEPS["sample"](table) if step == "sample" else table
    with dtd.DaskDataset(table["x"], persist=persist) as dataset:
        expected = [x for x in dataset[:][0].tolist() if x % 3 == 0]
        mask = table["x"] == table["time"] * 3
        assert dataset[mask][0].tolist() == expected
        assert dataset.subset(mask)[:][0].tolist() == expected
        assert dtd.concat([dataset]).subset(mask)[:][0].tolist() == expected
        drawn = list(dtd.DaskDistributedSampler(dataset, weights=mask.astype(float)))
        assert set(dataset[drawn][0].tolist()) <= set(expected)
