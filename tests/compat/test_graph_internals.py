"""Fails when Dask changes a non-public interface that `_compat.graph` relies on."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import dask_torch_data as dtd
from dask_torch_data._compat import graph as graph_compat
from dask_torch_data._graph.recipe import Recipe
from dask_torch_data._shipped.compat.tasks import (
    is_shuffle,
    name_of,
    reorders,
    shuffles_behind,
    tasks_for,
)

TABLE = pd.DataFrame({"a": [3, 1, 2, 1, 0], "b": range(5)})


def frame(partitions=2):
    return dd.from_pandas(TABLE, npartitions=partitions)


def test_optimise_gives_a_plain_graph_with_keys_and_annotations():
    with dask.annotate(retries=3):
        array = da.arange(4, chunks=2) + 1
    with dask.config.set({"optimization.fuse.active": False}):
        graph, annotations, (keys,) = graph_compat.optimise([array])
    assert all(isinstance(task, graph_compat.GraphNode) for task in graph.values())
    assert np.concatenate(dask.get(tasks_for(graph, keys), keys)).tolist() == [1, 2, 3, 4]
    assert [annotations["retries"][key] for key in keys] == [3, 3]


def test_meta_and_name():
    assert list(graph_compat.meta_of(frame())) == ["a", "b"]
    assert graph_compat.meta_of(da.ones(3, dtype="i2")).dtype == "i2"
    assert graph_compat.name_of(frame().a) == graph_compat.name_of(frame().a)
    assert graph_compat.name_of(frame().a) != graph_compat.name_of(frame().b)


def test_a_frame_over_futures_has_no_tasks_of_its_own(client):
    futures = {future.key: future for future in client.scatter([TABLE[:3], TABLE[3:]])}
    over = graph_compat.frame_over(futures, frame())
    recipe = Recipe.of([over])
    assert (recipe.graph, recipe.keys) == ({}, list(futures))
    assert over.divisions == frame().divisions
    assert over.compute().equals(TABLE)


def test_stored_lengths(tmp_path):
    frame().to_parquet(tmp_path)
    stored = dd.read_parquet(tmp_path)
    assert (
        graph_compat.stored_lengths(stored.a + 1) == graph_compat.stored_lengths(frame()) == [3, 2]
    )
    assert graph_compat.stored_lengths(stored[stored.a > 1]) is None


def test_shared_steps_run_once():
    shuffled = frame().shuffle("a", shuffle_method="disk")
    shared = graph_compat.share_steps([shuffled.a, shuffled.b], lambda g: any(map(is_shuffle, g)))
    recipe = Recipe.of(shared)
    first, second = (shuffles_behind(keys, recipe.dependencies) for keys in recipe.outputs)
    assert first == second
    assert len(first) == 1


def test_fused_steps_are_taken_apart_only_where_they_repeat():
    steps = frame().map_partitions(pd.DataFrame.abs)
    arrays = [(steps[name] + 1).to_dask_array() for name in "ab"]
    name = graph_compat.name_of(steps)
    assert name not in map(name_of, Recipe.of(arrays[:1]).graph)
    recipe = Recipe.of(arrays)
    assert list(map(name_of, recipe.graph)).count(name) == 2
    chunks = recipe.compute_here(range(4), threads=False)
    assert np.concatenate(chunks).tolist() == [*(TABLE.a + 1), *(TABLE.b + 1)]


def tasks_of(frame):
    return Recipe.of([frame.to_dask_array()]).graph  # as an array, which fuses the frame's tasks


@pytest.mark.parametrize("method", ["disk", "tasks", "simple", "p2p"])
def test_shuffles_are_known_by_name(method):
    assert any(map(is_shuffle, tasks_of(frame().shuffle("a", shuffle_method=method))))
    merged = frame().merge(frame(), on="a", shuffle_method=method, broadcast=False)
    assert any(map(is_shuffle, tasks_of(merged)))


def test_steps_that_reorder_a_partition_are_known_by_name():
    one = frame(1)
    for reordered in (
        one.sort_values("a"),
        one.set_index("a"),
        one.merge(frame(), on="a"),
        frame(3).merge(frame(), on="a", broadcast=True, shuffle_method="tasks"),
        one.drop_duplicates(),
    ):
        assert any(reorders(key) and not is_shuffle(key) for key in tasks_of(reordered))
    assert not any(map(reorders, tasks_of(one.abs())))


def test_a_rechunk_of_the_whole_array_is_known_by_name():
    array = da.ones((2, 2), chunks=(1, 2))
    assert Recipe.of([array.rechunk((2, 1), method="p2p")]).has_barrier
    assert not Recipe.of([array.rechunk((2, 1), method="tasks")]).has_barrier


def test_making_frames_leaves_the_configuration_alone(client, tmp_path, monkeypatch):
    changed, change = [], dask.config.set.__init__

    def noting(self, settings=None, *arguments, **options):
        changed.extend(settings or ())
        change(self, settings, *arguments, **options)

    (tmp_path / "file").write_bytes(b"\xff")
    lists = pd.Series([[1], [2, 3]], name="lists")
    monkeypatch.setattr(dask.config.set, "__init__", noting)
    assert dtd.read_files(tmp_path / "*").compute().iloc[0, -1] == b"\xff"
    assert dtd.publish("small", lists).compute().tolist() == lists.tolist()
    with dask.config.set({"torch-data.recipe-limit": 1}):
        assert dtd.publish("large", lists).compute().tolist() == lists.tolist()
    assert "dataframe.convert-string" not in changed
