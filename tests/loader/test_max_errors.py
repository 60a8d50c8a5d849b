"""Rows that fail in a transform or in map_rows."""

import gc
import json
import pickle
import shutil
import weakref
from itertools import islice

import dask.array as da
import numpy as np
import pytest
import zarr
from torch.utils.data import DataLoader, Subset

import dask_torch_data as dtd
from tests.sampling.helpers import rows_of

BAD = [3, 4, 17, 40]
GOOD = [row for row in range(50) if row not in BAD]
WAYS = [{}, {"threads": 2}, {"num_workers": 2}]


def checked(values):
    if np.isin(values, BAD).any():
        raise json.JSONDecodeError("corrupt", "", 0)  # whose pickle keeps no attribute
    return values


def make(kind):
    values = np.arange(50)
    if kind == "map_rows":
        return dtd.DaskDataset(dtd.map_rows(values, checked))
    return dtd.DaskDataset(values, **{kind: checked})


@pytest.fixture(params=["transform", "batch_transform", "map_rows"])
def dataset(request):
    return make(request.param)


def failed(loader):
    return sorted(error.row for error in loader.errors)


@pytest.mark.parametrize("options", WAYS)
def test_in_order_they_are_left_out_logged_and_listed(dataset, options, caplog):
    loader = dtd.DaskDataLoader(dataset, 8, max_errors=4, after_collate=tuple, **options)
    for _ in range(2):
        assert rows_of(loader) == GOOD
        assert [error.row for error in loader.errors] == BAD
    assert caplog.text.count("Going on without row 17 of the dataset") == 2
    assert "corrupt" in str(error := pickle.loads(pickle.dumps(loader.errors[2])))
    assert error.row == 17


@pytest.mark.parametrize("options", WAYS)
def test_shuffled_they_are_replaced_alike_on_any_ranks_and_after_a_resume(dataset, options):
    def loader(size, ranks=1, rank=0, **more):
        return dtd.DaskDataLoader(
            dataset, size, True, max_errors=4, num_replicas=ranks, rank=rank, **more
        )

    whole = rows_of(one := loader(5, **options))
    order = one.sampler.generate_indices().tolist()
    assert set(whole) == set(GOOD)
    assert failed(one) == BAD == sorted(a for a, b in zip(order, whole, strict=True) if a != b)
    assert rows_of(loader(7, 2, 1)) == whole[1::2]
    first, resumed = loader(5), loader(1)
    list(islice(first, 3))
    resumed.load_state_dict(first.state_dict())
    assert rows_of(resumed) == whole[15:]


@pytest.mark.parametrize("options", WAYS)
@pytest.mark.parametrize("most", [0, 2])
def test_one_too_many_is_raised_with_its_row(most, options):
    loader = dtd.DaskDataLoader(make("transform"), 4, max_errors=most, **options)
    with pytest.raises(json.JSONDecodeError, match=f"for row {BAD[most]} of the dataset") as raised:
        list(loader)
    assert (raised.value.row, failed(loader)) == (BAD[most], BAD[:most])
    assert ("max_errors=2" in str(raised.value.__notes__)) == bool(most)


def test_a_listed_error_keeps_no_iterator_alive(dataset):
    loader = dtd.DaskDataLoader(dataset, 8, max_errors=4)
    gc.disable()
    try:
        next(batches := iter(loader))
        alive, batches = weakref.ref(batches), None
        assert (alive(), failed(loader)) == (None, [3, 4])
    finally:
        gc.enable()


class Wrapped(Subset):
    def __getitem__(self, index):
        return super().__getitem__(index)

    def __getitems__(self, indices):
        return [self[index] for index in indices]


def test_row_is_an_index_of_the_outermost_dataset(dataset):
    joined = dtd.concat([dataset.subset(GOOD[:5]), dataset.subset(slice(None, None, -1))])
    for outer in (joined, Wrapped(joined, range(55))):
        loader = dtd.DaskDataLoader(outer, 9, max_errors=9)
        assert rows_of(loader) == GOOD[:5] + GOOD[::-1]
        assert failed(loader) == sorted(54 - row for row in BAD)
    with pytest.raises((ValueError, dtd.DaskTorchDataError), match="for row 14 of") as raised:
        joined[14]
    assert raised.value.row == 14


@pytest.mark.parametrize("size", [None, 1])
def test_an_empty_batch_is_skipped_unless_other_ranks_would_wait(size):
    def loader(**options):
        return dtd.DaskDataLoader(make("transform"), size, max_errors=4, **options)

    assert rows_of(loader()) == GOOD
    assert rows_of(loader(num_replicas=2, rank=1, pad=False)) == [row for row in GOOD if row % 2]
    with pytest.raises(ValueError, match="makes the others wait"):
        list(loader(num_replicas=2, rank=1))


def test_a_replacement_keeps_to_the_weights_and_to_the_budget():
    options = {"shuffle": True, "max_errors": 999}
    weights = np.arange(50) < 20
    loader = dtd.DaskDataLoader(make("transform"), 10, weights=weights, epoch_size=300, **options)
    assert len(rows := rows_of(loader)) == 300
    assert set(rows) == set(GOOD[:17])
    lengths = np.arange(50) * 7 % 31
    loader = dtd.DaskDataLoader(make("transform"), max_tokens=60, lengths=lengths, **options)
    for _ in range(5):
        batches = [batch.numpy() for (batch,) in loader]
        assert (len(batches), sum(map(len, batches)), failed(loader)) == (len(loader), 50, BAD)
        assert all(len(batch) * lengths[batch].max() <= 60 for batch in batches)


def test_only_a_rows_own_failure_counts(tmp_path):
    zarr.create_array(tmp_path / "x", shape=(50,), chunks=(10,), dtype="i8")[:] = np.arange(50)
    gone = dtd.DaskDataset(da.from_zarr(tmp_path / "x"), persist=False)
    shutil.rmtree(tmp_path / "x")
    values = np.arange(50)
    for dataset, options in [
        (gone, {}),
        (dtd.DaskDataset(values, transform=lambda row: gone[int(row[0]) + 20]), {}),
        (dtd.DaskDataset(values, transform=lambda row: np.empty(2**58)), {}),
        (dtd.DaskDataset(values, batch_transform=lambda batch: batch[0][:, None].reshape(1)), {}),
        (dtd.DaskDataset(dtd.map_rows(values, lambda row: row if row else (row, row))), {}),
        (dtd.DaskDataset(values), {"collate_fn": checked}),
    ]:
        loader = dtd.DaskDataLoader(dataset, 10, max_errors=99, **options)
        with pytest.raises((OSError, MemoryError, ValueError, dtd.DaskTorchDataError)) as raised:
            list(loader)
        assert (loader.errors, getattr(raised.value, "row", None)) == ([], None)


@pytest.mark.parametrize("options", WAYS[1:])
def test_an_error_on_the_cluster_names_its_file(client, tmp_path, options):
    for number in range(12):
        (tmp_path / f"{number:02}.txt").write_text("junk" if number == 7 else str(number))
    files = dtd.read_files(tmp_path / "*.txt")
    dtd.publish("files", files)
    some = files[~files["path"].str.endswith("02.txt")]
    for dataset, row in [
        (dtd.DaskDataset(dtd.map_rows(files["content"], int)), 7),
        (dtd.DaskDataset(dtd.map_rows(some["content"], int), persist=False), 6),
        (dtd.DaskDataset(dtd.map_rows("files", lambda row: int(row["content"]))), 7),
        (dtd.DaskDataset.from_table("files", transform=lambda row: (int(row["content"]),)), 7),
    ]:
        loader = dtd.DaskDataLoader(dataset, 5, max_errors=1, **options)
        assert len(rows_of(loader)) == len(dataset) - 1
        assert failed(loader) == [row]
        assert f"whose path is '{tmp_path}/07.txt'" in str(loader.errors[0])
        with pytest.raises((ValueError, dtd.DaskTorchDataError), match=r"07\.txt"):
            list(DataLoader(dataset, 5))


def test_a_row_that_is_alone_in_the_last_batch_is_replaced_too():
    dataset, lengths = make("transform").subset(slice(0, 4)), [5, 4, 3, 1]
    for rank in range(2):
        options = {"max_errors": 1, "num_replicas": 2, "rank": rank}
        loader = dtd.DaskDataLoader(dataset, None, True, max_tokens=15, lengths=lengths, **options)
        assert set(rows_of(loader)) <= {0, 1, 2}
        assert len(rows_of(loader)) in (1, 3)


def test_a_row_that_is_repeated_for_the_ranks_is_replaced_too():
    dataset = make("transform").subset(slice(0, 5))
    for rank in range(9):  # four of which repeat a row
        options = {"max_tokens": 1, "lengths": [1] * 5, "num_replicas": 9, "rank": rank}
        loader = dtd.DaskDataLoader(dataset, shuffle=True, max_errors=1, **options)
        assert rows_of(loader) in ([0], [1], [2])
