"""The same expression over the same publication is one computation, whoever builds it."""

import gc

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, futures_of, wait

import dask_torch_data as dtd
from dask_torch_data._graph.recipe import Recipe
from tests.catalog.test_names import MAKE
from tests.support import run_python, wait_until

ROWS = 6000

DERIVE = """
import dask_torch_data as dtd
from dask_torch_data._graph.recipe import Recipe
frame = dtd.named_dataframe("frame")
derived = [
    frame.sort_values("x", ascending=False),
    frame[frame.x > 3].assign(y=frame.x * 2 + frame[7]),
    frame.merge(frame[["x"]], on="x"),
    dtd.named_series("series") * 3,
    *((dtd.named_array(name) + 1) * 2 for name in ("array", "scattered", "plain", "recipe")),
]
keys = [str(Recipe.of([one]).keys[0]) for one in derived]
"""


def clicks(seed=0):
    users = np.random.default_rng(seed).integers(0, 500, ROWS)
    return dd.from_pandas(pd.DataFrame({"id": np.arange(ROWS), "user": users}), npartitions=4)


@pytest.fixture
def other(cluster):
    with Client(cluster, set_as_default=False) as other:
        yield other


def test_ranks_that_sort_one_name_see_every_row_in_one_copy(client, other):
    published = dtd.publish("t", clicks())
    datasets, held = [], []
    for frame, rank in ((published, client), (dtd.named_dataframe("t", client=other), other)):
        datasets.append(dtd.DaskDataset(frame.sort_values("user"), client=rank))
        held.append({key for key in client.who_has() if "sort_values" in str(key)})
    assert held[0] == held[1] != set()
    seen = [
        dataset[dtd.DaskDistributedSampler(dataset, 2, rank).generate_indices()][0]["id"]
        for rank, dataset in enumerate(datasets)
    ]
    assert sorted(np.concatenate(seen)) == list(range(ROWS))


@pytest.mark.slow
def test_another_process_derives_the_same_keys(client):
    exec(MAKE, made := {})
    published = dtd.publish("frame", made["frame"])
    dtd.publish("series", made["frame"].x)
    dtd.publish("array", made["array"])
    dtd.publish("recipe", da.arange(6, chunks=2), persist=False)
    client.publish_dataset(plain=made["array"])
    with dask.config.set({"torch-data.recipe-limit": 1}):
        dtd.publish("scattered", made["array"])
    exec(DERIVE, here := {})
    assert Recipe.of([published.x * 1]).keys == Recipe.of([here["frame"].x * 1]).keys
    env = {"DASK_SCHEDULER_ADDRESS": client.scheduler.address, "PYTHONHASHSEED": "1"}
    there = run_python("-c", DERIVE + "print(*keys, sep='\\n')", env=env)
    assert there.stdout.splitlines() == here["keys"]


def test_what_is_derived_after_an_overwrite_has_the_new_rows(client):
    datasets = []
    for seed in (0, 1):
        dtd.publish("t", clicks(seed), overwrite=True)
        datasets.append(dtd.DaskDataset(dtd.named_dataframe("t").user * 2))
    for seed, dataset in enumerate(datasets):
        assert dataset[:][0].tolist() == (clicks(seed).user * 2).compute().tolist()


def read_tables(paths):
    return pd.concat(map(pd.read_parquet, paths))


META = pd.DataFrame({"x": [0]}).iloc[:0]
FRAME_READERS = {
    "read_parquet": dd.read_parquet,
    "from_map": lambda path: dd.from_map(pd.read_parquet, [path], meta=META),
    "from_delayed": lambda path: dd.from_delayed(
        [dask.delayed(pd.read_parquet, pure=True)(path)], meta=META
    ),
    "map_partitions": lambda path: dd.from_pandas(pd.Series([path]), 1).map_partitions(
        read_tables, meta=META
    ),
}


def test_what_is_derived_from_an_overwritten_array_reads_the_files_again(client, tmp_path):
    datasets = []
    for value in (1, 2):
        np.save(tmp_path / "x.npy", np.full(4, value))
        data = da.from_delayed(dask.delayed(np.load, pure=True)(tmp_path / "x.npy"), (4,), int)
        dtd.publish("x", data, overwrite=True, persist=False)
        datasets.append(dtd.DaskDataset(dtd.named_array("x") * 10))
    assert [dataset[0] for dataset in datasets] == [(10,), (20,)]


@pytest.mark.parametrize("kind", ["dataframe", "series"])
@pytest.mark.parametrize("reader", FRAME_READERS)
def test_what_is_derived_from_an_overwritten_frame_reads_the_files_again(
    client, tmp_path, reader, kind
):
    datasets, path = [], str(tmp_path / "x.parquet")
    for value in (1, 2):
        pd.DataFrame({"x": [value] * 4}).to_parquet(path)
        frame = FRAME_READERS[reader](path)
        dtd.publish("x", frame if kind == "dataframe" else frame.x, overwrite=True, persist=False)
        named = dtd.named_dataframe("x").x if kind == "dataframe" else dtd.named_series("x")
        datasets.append(dtd.DaskDataset(named * 10))
    assert [dataset[0] for dataset in datasets] == [(10,), (20,)]


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(4),
        pd.date_range("2020", periods=4, name="day"),
        pd.MultiIndex.from_product([[1, 2], [3, 4]], names=["a", None]),
    ],
)
def test_a_frame_published_as_a_recipe_keeps_its_labels(client, index):
    table = pd.DataFrame(np.arange(8).reshape(4, 2), index)
    frame = dd.from_map(lambda _: table, [0], meta=table.iloc[:0])
    dtd.publish("t", frame, persist=False)
    dtd.publish("s", frame[1], persist=False)
    pd.testing.assert_frame_equal(dtd.named_dataframe("t").compute(), table)
    pd.testing.assert_series_equal(dtd.named_series("s").compute(), table[1])


def test_a_recipe_over_parquet_reads_only_the_columns_in_use(client, tmp_path):
    pd.DataFrame({"x": range(9), "y": range(9), "z": range(9)}).to_parquet(tmp_path / "t.parquet")
    dtd.publish("t", dd.read_parquet(tmp_path / "t.parquet"), persist=False)
    named = dtd.named_dataframe("t")
    chosen = named[named.y > 6].x
    reads = [step for step in chosen.simplify().expr.walk() if not step.dependencies()]
    assert [read.columns for read in reads] == [["x", "y"]]
    assert chosen.compute().tolist() == [7, 8]


def test_get_dataset_gives_the_same_frame_and_leaves_its_futures_alone(client, other):
    dtd.publish("t", clicks())
    ours, theirs = dtd.named_dataframe("t"), other.get_dataset("t")
    assert Recipe.of([ours * 2]).keys == Recipe.of([theirs * 2]).keys
    assert {future.client for future in futures_of(ours)} == {client}


@pytest.mark.parametrize("closed", [0, 1])
def test_a_frame_outlives_another_client_that_opened_it(client, cluster, closed):
    dtd.publish("t", clicks())
    ranks = [Client(cluster, set_as_default=False) for _ in range(2)]
    frames = [dtd.named_dataframe("t", client=rank) for rank in ranks]
    dtd.unpublish("t")
    gone = ranks.pop(closed)
    gone.close()
    wait_until(lambda: gone.id not in cluster.scheduler.clients)
    with ranks[0] as rank:
        frame = frames[1 - closed]
        assert rank.compute(frame.id.sum()).result(60) == sum(range(ROWS))
        assert all(future.client.status == "running" for future in futures_of(frame))
        assert len(wait(frame, 60).done) == 4
        keys = {future.key for future in futures_of(frame)}
        del frame, frames
        wait_until(lambda: gc.collect() >= 0 and not keys & cluster.scheduler.tasks.keys())
