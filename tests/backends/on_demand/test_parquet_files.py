"""Arrow opens local Parquet files itself, unless the user has said how to open them."""

import dask.dataframe as dd
import pandas as pd
import pytest
from fsspec.implementations.local import LocalFileSystem

import dask_torch_data as dtd
from dask_torch_data._compat.tuning import without_tuning


@pytest.fixture
def file(tmp_path):
    pd.DataFrame({"a": range(5)}).to_parquet(path := tmp_path / "rows.parquet")
    return path


def test_no_python_file_is_opened_for_a_chunk(file, monkeypatch):
    with dtd.DaskDataset(dd.read_parquet(file)["a"] + 1, persist=False) as dataset:
        monkeypatch.setattr(LocalFileSystem, "_open", None)
        assert dataset[[4, 0]][0].tolist() == [5, 1]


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
    with without_tuning():
        assert column.optimize().npartitions == 6
    assert column.optimize().npartitions < 6
