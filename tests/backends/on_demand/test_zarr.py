"""Zarr arrays are decoded straight into reused memory, with zarr's values and zarr's errors."""

import contextvars
import functools
import logging
import pickle
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st
from numcodecs import Blosc, Delta, Zstd
from zarr.codecs import BloscCodec, BytesCodec, GzipCodec, ShardingCodec, TransposeCodec

pytest.importorskip("zarr", "3.1", reason="zarr decodes everything before 3.1")

import dask_torch_data as dtd
from dask_torch_data._graph.recipe import Recipe
from dask_torch_data._graph.stores import with_direct_reads
from dask_torch_data._shipped.chunks.buffers import BufferPool, chunk_buffers
from dask_torch_data._shipped.chunks.zarr import DirectArray, unpickled
from dask_torch_data._shipping import ByValue

SHAPE, CHUNKS = (22, 10), (4, 3)
VALUES = np.arange(1, 221).reshape(SHAPE)

DECODED_HERE = {
    "zstd": {},
    "blosc": {"compressors": BloscCodec(shuffle="shuffle")},
    "uncompressed": {"compressors": None},
    "bytes": {"dtype": "u1"},
    "booleans": {"dtype": bool, "fill_value": True},
    "complex": {"dtype": "c8"},
    "shards": {"shards": (8, 6), "fill_value": np.nan},
    "dots in keys": {"chunk_key_encoding": {"name": "v2", "separator": "."}},
    "v2": {"zarr_format": 2, "compressors": Blosc()},
    "v2 big-endian": {"zarr_format": 2, "dtype": ">i4"},
    "v2 no fill": {"zarr_format": 2, "fill_value": None},
}
DECODED_BY_ZARR = {
    "big-endian": {"serializer": BytesCodec(endian="big")},
    "gzip": {"compressors": GzipCodec()},
    "transposed": {"filters": TransposeCodec(order=(1, 0))},
    "index first": {
        "serializer": ShardingCodec(chunk_shape=(2, 3), index_location="start"),
        "compressors": None,
    },
    "v2 Fortran": {"zarr_format": 2, "order": "F"},
    "v2 filter": {"zarr_format": 2, "filters": Delta("f4")},
}


def stored(path, **options):
    array = zarr.create_array(
        path, **{"shape": SHAPE, "chunks": CHUNKS, "dtype": "f4", "fill_value": 7} | options
    )
    array[:] = VALUES
    return array


def direct(array):
    return DirectArray.of(array, ByValue(unpickled))


def assert_same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.fixture
def forbid_zarr(monkeypatch):
    def refuse(*args, **kwargs):
        raise AssertionError("zarr decoded a chunk")

    def forbid():
        for method in ("get_basic_selection", "get_orthogonal_selection"):
            monkeypatch.setattr(zarr.Array, method, refuse)

    return forbid


@pytest.mark.parametrize("name", [*DECODED_HERE, *DECODED_BY_ZARR])
def test_any_slice_has_zarrs_values(tmp_path, name):
    array = stored(tmp_path, **(DECODED_HERE | DECODED_BY_ZARR)[name])
    array[4:8, :3] = array[16:] = array.fill_value or 0  # which removes chunks and whole shards
    ours, whole = direct(zarr.open_array(tmp_path)), zarr.open_array(tmp_path)[:]
    assert bool(ours.files) == (name in DECODED_HERE)
    bound = st.none() | st.integers(-25, 25)
    part = st.builds(slice, bound, bound, st.sampled_from([None, None, 1, 2]))

    @given(st.tuples(part, part | st.integers(0, 9)))
    def check(selection):
        assert_same(ours[selection], whole[selection])

    check()
    assert_same(ours[:, :], whole)
    assert_same(pickle.loads(pickle.dumps(ours))[:4, :3], whole[:4, :3])


@pytest.mark.parametrize("name", DECODED_HERE)
def test_the_usual_formats_need_no_help(tmp_path, forbid_zarr, name):
    array = stored(tmp_path, **DECODED_HERE[name], config={"write_empty_chunks": True})
    expected = array[:]
    forbid_zarr()
    assert_same(direct(array)[:, :], expected)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("zstd", lambda data: data[:-3]),
        ("zstd", lambda data: b""),
        ("zstd", lambda data: Zstd().encode(np.ones(11, "f4"))),
        ("zstd", lambda data: Zstd().encode(np.ones(13, "f4"))),
        ("blosc", lambda data: Blosc().encode(np.ones(11, "f4"))),
        ("uncompressed", lambda data: data[:-4]),
        ("shards", lambda data: data[:-1] + bytes([data[-1] ^ 1])),
        ("shards", lambda data: data[:20]),
    ],
)
def test_a_corrupt_chunk_raises_until_it_is_repaired(tmp_path, name, damage):
    stored(tmp_path, **DECODED_HERE[name])
    good = (file := tmp_path / "c/0/0").read_bytes()
    file.write_bytes(damage(good))
    with dtd.DaskDataset(da.from_zarr(tmp_path), persist=False) as dataset:
        with pytest.raises(dtd.DataUnavailableError, match="cannot be computed"):
            dataset[[0]]
        file.write_bytes(good)
        np.testing.assert_array_equal(dataset[[0]][0], VALUES[:1])


def test_a_chunk_may_end_in_any_byte(tmp_path, forbid_zarr):
    values = np.arange(512).astype("u1").reshape(2, 256).T
    array = zarr.create_array(
        tmp_path, data=values, chunks=(1, 2), config={"write_empty_chunks": True}
    )
    forbid_zarr()
    assert_same(direct(array)[:, :], values)


def test_a_blosc_chunk_is_not_read_past_its_end(tmp_path):
    files = direct(stored(tmp_path, **DECODED_HERE["blosc"])).files
    (file := tmp_path / "c/0/0").write_bytes(file.read_bytes()[:-4])
    with pytest.raises(ValueError, match="header"):
        files.read((slice(0, 4), slice(0, 3)), np.empty(CHUNKS, "f4"))


def test_memory_is_reused_only_once_a_chunk_is_gone(tmp_path):
    values = np.arange(4 << 16, dtype="f4").reshape(4, -1)
    ours = direct(zarr.create_array(tmp_path, data=values, chunks=(1, 1 << 16)))
    kept, dropped = ours[:1, :][0, 5:], ours[1:2, :]
    address = dropped.ctypes.data
    del dropped
    assert ours[2:3, :].ctypes.data == address
    assert_same(kept, values[0, 5:])


def test_scipy_takes_a_chunk_without_copying_it(tmp_path):
    size = 1 << 16
    data = direct(zarr.create_array(tmp_path, data=np.ones(size, "f4")))[:]
    matrix = scipy.sparse.csr_array((data, np.arange(size), [0, size]))
    assert np.shares_memory(matrix.data, data)


def from_xarray(path):
    values = np.where(VALUES % 9, VALUES / 2, np.nan)
    encoding = {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1, "chunks": CHUNKS}
    field = xr.Dataset({"x": (("time", "place"), values)})
    field.to_zarr(path, encoding={"x": encoding}, consolidated=False)
    return xr.open_zarr(path, consolidated=False)["x"] + 1, values + 1


def from_anndata(path):
    pytest.importorskip("anndata")
    from anndata.experimental import read_elem_lazy
    from anndata.io import write_elem

    values = VALUES * (VALUES % 3 == 0)
    write_elem(group := zarr.open_group(path), "X", scipy.sparse.csr_matrix(values))
    return read_elem_lazy(group["X"], chunks=(4, -1)) * 2, values * 2


OPENED = {
    "steps": lambda path: (da.from_zarr(stored(path))[3:, 1:] / 2, VALUES[3:, 1:] / 2),
    "path": lambda path: (da.from_zarr(stored(path) and str(path), chunks=5), VALUES),
    "inline": lambda path: (da.from_zarr(stored(path), inline_array=True) + 1, VALUES + 1),
    "mean": lambda path: ((x := da.from_zarr(stored(path))) - x.mean(), VALUES - VALUES.mean()),
    "xarray": from_xarray,
    "anndata": from_anndata,
}


@pytest.mark.parametrize("name", OPENED)
def test_however_a_store_is_opened(anywhere, tmp_path, forbid_zarr, name):
    lazy, expected = OPENED[name](tmp_path)
    settings = zarr.config.to_dict()
    forbid_zarr()
    with dtd.DaskDataset(lazy, persist=False) as dataset:
        (rows,) = dataset[list(range(len(expected)))]
    np.testing.assert_array_equal(rows.toarray() if name == "anndata" else rows, expected)
    assert zarr.config.to_dict() == settings


@pytest.mark.parametrize("is_short", [False, True])
def test_a_worker_that_is_short_of_memory_keeps_none_idle(tmp_path, monkeypatch, is_short):
    monkeypatch.setattr(f"{DirectArray.__module__}.is_short_of_memory", lambda: is_short)
    array = DirectArray.of(zarr.create_array(tmp_path, data=np.ones(2**18)), ByValue(unpickled))
    pool, context = BufferPool(), contextvars.copy_context()
    context.run(chunk_buffers.set, pool)
    assert context.run(array.__getitem__, slice(None)).all()
    assert len(pool._free) == (0 if is_short else 1)


def test_the_log_says_what_zarr_decodes(tmp_path, caplog):
    arrays = [stored(tmp_path, compressors=GzipCodec()), stored(zarr.storage.MemoryStore())]
    with caplog.at_level(logging.INFO, "dask_torch_data"):
        _, is_remote = with_direct_reads(Recipe.of(list(map(da.from_zarr, arrays))).graph)
    assert (
        "encoded with gzip" in caplog.text and "not in local files" in caplog.text and not is_remote
    )


def test_a_server_gets_many_requests_at_once(tmp_path):
    together = threading.Barrier(12, timeout=30)

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            if "/c/" in self.path:
                together.wait()
            super().do_GET()

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    stored(tmp_path, chunks=(1, 10))
    (tmp_path / "c/3/0").unlink()
    with Server(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            lazy = da.from_zarr(f"http://127.0.0.1:{server.server_port}")
            with dtd.DaskDataset(lazy, persist=False) as dataset:
                assert_same(dataset[list(range(12))][0], zarr.open_array(tmp_path)[:12])
        finally:
            server.shutdown()
