"""Arrow opens local Parquet files itself, unless the user has said how to open them."""

from unittest import mock

import dask.dataframe as dd
import pandas as pd
import pytest
from fsspec.implementations.local import LocalFileSystem

import dask_torch_data as dtd
from dask_torch_data._graph.recipe import Recipe
from dask_torch_data._shipped.server.worker import FETCH


@pytest.fixture
def file(tmp_path):
    pd.DataFrame({"a": range(5)}).to_parquet(path := tmp_path / "rows.parquet")
    return path


def test_no_python_file_is_opened_for_a_chunk(file, monkeypatch):
    with dtd.DaskDataset(dd.read_parquet(file)["a"] + 1, persist=False) as dataset:
        monkeypatch.setattr(LocalFileSystem, "_open", None)
        assert dataset[[4, 0]][0].tolist() == [5, 1]


@pytest.mark.parametrize(("gigabytes", "is_released"), [(18, True), (22, False), (0, False)])
def test_a_worker_over_half_its_limit_frees_idle_memory(client, file, gigabytes, is_released):
    def begin(dask_worker):
        service = dask_worker.handlers[FETCH].__self__
        dask_worker.patches = [
            mock.patch("pyarrow.default_memory_pool"),
            mock.patch.object(service.buffers, "clear"),
            mock.patch.object(dask_worker.memory_manager, "memory_limit", gigabytes * 10**9),
            mock.patch.object(dask_worker.monitor, "get_process_memory", lambda: 10**10),
        ]
        dask_worker.mocks = [patch.start() for patch in dask_worker.patches]

    def end(dask_worker):
        for patch in reversed(dask_worker.patches):
            patch.stop()
        arrow_pool, clear, *_ = dask_worker.mocks
        return arrow_pool().release_unused.called, clear.called

    with dtd.DaskDataset(dd.read_parquet(file)["a"], client=client, persist=False) as dataset:
        client.run(begin)
        try:
            assert dataset[[4, 0]][0].tolist() == [4, 0]
        finally:
            released = client.run(end)
    assert max(released.values()) == (is_released, is_released)


def test_the_users_own_way_is_kept(file):
    def refuse(path, **options):
        raise OSError("opened by the user")

    frame = dd.read_parquet(file, open_file_options={"open_file_func": refuse})
    with (
        dtd.DaskDataset(frame["a"], persist=False) as dataset,
        pytest.raises(dtd.DataUnavailableError, match="opened by the user"),
    ):
        dataset[[0]]


def test_small_files_stay_a_chunk_each_and_dask_still_joins_them_for_others(tmp_path):
    for part in range(6):
        pd.DataFrame(dict.fromkeys("abcd", (part, part))).to_parquet(tmp_path / f"{part}.parquet")
    column = dd.read_parquet(tmp_path)["a"]
    assert len(Recipe.of([column], on_demand=True).keys) == 6
    assert column.optimize().npartitions < 6
