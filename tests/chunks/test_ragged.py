"""Columns of lists, strings and bytes give the same rows in whichever form they are held."""

import itertools
import pickle
import sys

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import dask_torch_data as dtd
from dask_torch_data._read.handover import pack
from dask_torch_data._shipped.chunks import ragged
from dask_torch_data._shipped.chunks.buffers import BufferPool
from dask_torch_data._shipped.chunks.columns import Column
from dask_torch_data._shipped.chunks.meta import describe_chunk
from dask_torch_data._sources.chunked import RowRequest
from tests.support.oracle import assert_same, collated, frame_of, objects

LISTS = st.lists(st.lists(st.integers(-(2**63), 2**63 - 1), max_size=9), min_size=2, max_size=12)
TEXTS = st.lists(st.none() | st.text(max_size=5), min_size=1, max_size=12)


def arrow(rows, kind, border=0):
    """Return a column in two pieces, each of which is a slice of a longer array."""
    whole = pa.array([rows[-1], *rows], kind)[1:]
    pieces = pa.chunked_array([whole[:border], whole[border:]])
    return pd.Series(pd.arrays.ArrowExtensionArray(pieces))


def indices(rows):
    return st.lists(st.integers(0, len(rows) - 1), min_size=1, max_size=9)


@given(st.data(), LISTS.filter(lambda rows: len(set(map(len, rows))) > 1))
def test_lists_read_alike_in_every_form(data, rows):
    arrays = objects(*(np.array(row, "int64") for row in rows))
    border, picks = data.draw(st.integers(0, len(rows))), data.draw(indices(rows))
    forms = objects(*rows), arrays, arrow(rows, pa.list_(pa.int64()), border)
    dataset, wanted = dtd.DaskDataset(*forms), (arrays[picks],) * 3
    assert_same(dataset[picks], wanted)
    assert_same(list(DataLoader(dataset, batch_sampler=[picks])), [collated(wanted)])
    width = max(len(rows[pick]) for pick in picks)
    padded = [rows[pick] + [-1] * (width - len(rows[pick])) for pick in picks]
    assert [one.tolist() for one in dtd.DaskDataset(*forms, padding=-1)[picks]] == [padded] * 3


@given(st.data(), TEXTS, st.sampled_from(["string", "large_string", "binary", "large_binary"]))
def test_strings_and_bytes_read_as_they_were_written(data, rows, kind):
    if "binary" in kind:
        rows = [row if row is None else row.encode() for row in rows]
    column = arrow(rows, getattr(pa, kind)(), data.draw(st.integers(0, len(rows))))
    picks = data.draw(indices(rows))
    assert dtd.DaskDataset(column)[picks][0].tolist() == [rows[pick] for pick in picks]


def test_lists_are_read_without_arrow(monkeypatch):
    monkeypatch.setattr(ragged, "HAS_ARROW", False)
    monkeypatch.delattr(ragged.Ragged, "_as_arrow")
    (batch,) = dtd.DaskDataset(objects([1, 2], [], [3]))[[2, 1, 0, 2]]
    assert [row.tolist() for row in batch] == [[3], [], [1, 2], [3]]


def test_chunks_of_one_column_may_be_held_in_different_forms(anywhere):
    rows = [[1], [2, 3], [], [4, 5, 6], [7], [8, 9]]
    lists = pd.Series(rows)
    parts = lists[:2], arrow(rows[2:4], pa.list_(pa.int8())), lists[4:].map(np.array)
    with dtd.DaskDataset(frame_of(*parts)) as dataset:
        for picks in [5, 0, 3, 2], [1, 4], [3]:
            wanted = objects(*(np.array(rows[pick], "int64") for pick in picks))
            assert_same(dataset[picks], (wanted,))


def fingerprint(column):
    return describe_chunk(column)["fingerprint"]


@pytest.mark.parametrize(
    "make",
    [
        lambda rows: pd.Series(rows),
        lambda rows: pd.Series(rows).map(np.array),
        lambda rows: pd.Series(list(map(bytes, rows))),
        lambda rows: arrow(rows, pa.list_(pa.int32()), 1),
        lambda rows: arrow(list(map(bytes, rows)), pa.string(), 2),
    ],
)
def test_a_fingerprint_follows_values_and_borders_but_not_their_place(make):
    column = make([[1, 2], [3], [4, 5]])
    assert fingerprint(pickle.loads(pickle.dumps(column))) == fingerprint(column)
    assert fingerprint(make([[9], [1, 2], [3], [4, 5]])[1:]) == fingerprint(column)
    assert fingerprint(make([[1], [2, 3], [4, 5]])) != fingerprint(column)
    assert fingerprint(make([[1, 2], [3], [4, 6]])) != fingerprint(column)


def test_bytes_under_a_null_are_no_part_of_a_fingerprint():
    clean = pa.array([b"a", None, b"c"])
    buffers = [clean.buffers()[0], *pa.array([b"a", b"hidden", b"c"]).buffers()[1:]]
    dirty = pa.Array.from_buffers(pa.binary(), 3, buffers)
    clean, dirty = (pd.Series(pd.arrays.ArrowExtensionArray(one)) for one in (clean, dirty))
    assert fingerprint(dirty) == fingerprint(clean)


SIZES = [
    (pd.Series([[1, -20, 300], [], [-1, 0, 10**18], None]), 79),
    (pd.Series([[0.5, 1e-9], [float("nan")]]), 32),
    (pd.Series([[True], [False, True]]), 34),
    (pd.Series([np.arange(3), np.arange(1), None]), 67),
    (pd.Series(["é", None, "abc"], dtype=object), 40),
    (pd.Series(["é", None, "abc"], dtype="string[pyarrow]"), 36),
    (arrow(["é", None, "abc"], pa.string()), 40),
    (arrow([[1, 2], None, [3]], pa.list_(pa.int16()), 1), 41),
]


@pytest.mark.parametrize(("column", "nbytes"), SIZES)
def test_the_sizes_that_decide_the_block_order_are_those_of_the_first_release(column, nbytes):
    assert describe_chunk(column)["nbytes"] == nbytes


def python_calls(function, argument):
    events = []
    sys.setprofile(lambda *event: events.append(1))
    try:
        function(argument)
    finally:
        sys.setprofile(None)
    return len(events)


@pytest.mark.parametrize("padding", [None, 0])
def test_no_python_runs_for_each_row(padding):
    rows = [[row] * (row % 3) for row in range(20_000)]
    table = pd.DataFrame(
        {
            "lists": rows,
            "arrays": [np.array(row, "int64") for row in rows],
            "arrow": arrow(rows, pa.list_(pa.int64())),
            "text": arrow(list(map(str, rows)), pa.string()),
            "bytes": arrow(list(map(str, rows)), pa.binary()),
        }
    )

    def open_and_read(part):
        describe_chunk(part)
        list(DataLoader(dtd.DaskDataset.from_table(part, padding=padding), len(part)))

    open_and_read(table[:9])  # which imports what it needs
    half, whole = (python_calls(open_and_read, part) for part in (table[:10_000], table))
    assert whole - half < 10_000


@given(st.data(), st.lists(LISTS, min_size=1, max_size=3))
def test_runs_are_joined_however_they_arrive_and_whatever_their_sizes(data, runs):
    rows = [row for run in runs for row in run]
    column, order = Column("lists", np.dtype("int64"), None), np.arange(len(rows))
    request = RowRequest(order * 0, order, [column], ["x"], BufferPool(), from_array=False)
    request.begin(order)
    bounds = itertools.pairwise([0, *itertools.accumulate(map(len, runs))])
    for start, stop in data.draw(st.permutations(list(bounds))):
        head = column.dtype, np.array(list(map(len, rows[start:stop]))), np.ndarray, None
        (place,) = request.receive(slice(start, stop), [head])
        if values := [one for row in rows[start:stop] for one in row]:
            place[:] = np.array(values, "int64").tobytes()
    assert [row.tolist() for row in np.asarray(request.result()[0])] == rows


@pytest.mark.parametrize("dtype", ["<i2", ">i2", "Q", "?"])
@pytest.mark.parametrize("step", [1, 2, -1])
def test_arrays_may_have_any_stride_and_byte_order(dtype, step):
    rows = objects(*(np.arange(length).astype(dtype)[::step] for length in (5, 0, 3)))
    ((batch,),) = DataLoader(dtd.DaskDataset(rows), 3)
    assert [row.tolist() for row in batch] == [row.tolist() for row in rows]


@pytest.mark.parametrize("loader", [DataLoader, dtd.DaskDataLoader])
def test_lists_that_are_collated_ahead_belong_to_their_batch_alone(anywhere, loader):
    rows = objects(*(np.full(row % 4, row, "int32") for row in range(900)))
    lists = arrow(rows.tolist(), pa.list_(pa.int32()))
    table = pd.DataFrame({"lists": lists, "row": range(900)})
    with dtd.DaskDataset(frame_of(table[:500], table[500:]), rows) as dataset:
        sampler = dtd.DaskDistributedSampler(dataset)
        for epoch in range(2):
            sampler.set_epoch(epoch)
            order = np.reshape(sampler.generate_indices(), (-1, 6))
            for batch, picks in zip(loader(dataset, 6, sampler=sampler), order, strict=True):
                assert_same(batch, collated(({"lists": rows[picks], "row": picks}, rows[picks])))
                for tensors in batch[0]["lists"], batch[1]:
                    assert tensors[0].untyped_storage().nbytes() == 4 * (picks % 4).sum()
                    for tensor in tensors:
                        tensor.fill_(-1)


def test_text_that_is_collated_ahead_is_as_the_stock_loader_gives_it(anywhere):
    words = arrow([str(row) if row % 7 else None for row in range(900)], pa.string())
    table = frame_of(pd.DataFrame({"word": words, "row": range(900)}))
    with dtd.DaskDataset(table, objects(*map(bytes, range(900)))) as dataset:
        assert_same(list(dtd.DaskDataLoader(dataset, 6)), list(DataLoader(dataset, 6)))


def sent(batch):
    return pickle.loads(pickle.dumps(pack(batch)))


def test_lists_leave_a_loader_worker_with_no_python_for_each_row():
    few, many = ([{"x": [torch.arange(row % 3) for row in range(n)]}] for n in (1000, 2000))
    assert_same(sent(many), many)
    assert python_calls(sent, many) - python_calls(sent, few) < 100


@pytest.mark.parametrize(
    "other",
    [torch.ones(3), torch.arange(3), torch.ones(1, 3), torch.ones(3, requires_grad=True), None],
)
def test_unlike_tensors_leave_a_loader_worker_as_they_are(other):
    batch = (torch.ones(2), other)
    assert repr(sent(batch)) == repr(batch)


@pytest.mark.parametrize("loader", [DataLoader, dtd.DaskDataLoader])
def test_lists_of_different_types_are_collated_ahead_too(anywhere, loader):
    rows = objects(*(np.full(row % 4, row, "int64") for row in range(3000)))
    wide, narrow = (arrow(rows.tolist(), pa.list_(kind)) for kind in (pa.int64(), pa.int16()))
    with dtd.DaskDataset(frame_of(wide[:1500], narrow[1500:])) as dataset:
        assert_same(list(loader(dataset, 6)), [collated((one,)) for one in np.split(rows, 500)])
    with dtd.concat(dtd.DaskDataset(frame_of(one[:99])) for one in (wide, narrow)) as both:
        batches = list(loader(both, 6, sampler=dtd.DaskDistributedSampler(both)))
        assert {row.dtype for (batch,) in batches for row in batch} == {torch.int64}


@pytest.mark.parametrize("cache", [False, True])
def test_sparse_chunks_of_unlike_types_and_lengths_are_joined(anywhere, cache):
    dense = np.tril(np.arange(1, 301)) * (np.arange(300) % 3 > 0)[:, None]

    def as_csr(block):
        return scipy.sparse.csr_array(block, dtype="int16" if block[1, 150] else "int64")

    matrix = da.from_array(dense, (50, -1)).map_blocks(as_csr, meta=scipy.sparse.csr_array(dense))
    with dtd.DaskDataset(matrix, with_index=True, cache=cache) as dataset:
        assert dataset[[]][0].shape == (0, 300)
        for rows, index in dtd.DaskDataLoader(dataset, 64, shuffle=True):
            assert_same(rows.to_dense().numpy(), dense[index.numpy()])
