"""A store's passing trouble is waited out. A missing or corrupt file is not."""

import collections
import errno
import itertools
import socket
import urllib.error

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import zarr

import dask_torch_data as dtd
from dask_torch_data._shipped.chunks.trouble import passing_cause
from tests.support import web
from tests.support.rows import gives_up
from tests.support.shell import shell_cluster

pytest.importorskip("aiohttp")

ROWS = list(range(8))
KINDS = ["zarr", "parquet", "files"]


@pytest.fixture
def server(tmp_path):
    zarr.create_array(tmp_path / "x.zarr", shape=(8,), chunks=(4,), dtype="i8")[:] = ROWS
    for part in range(2):
        pd.DataFrame({"x": ROWS[4 * part :][:4]}).to_parquet(tmp_path / f"{part}.parquet")
    for row in ROWS:
        (tmp_path / f"{row}.bin").write_text(str(row))
    with web.serving(tmp_path) as server:
        yield server


def source(server, kind):
    url = f"http://{server.host}"
    if kind == "zarr":
        return da.from_zarr(zarr.open_array(f"{url}/x.zarr", mode="r"))
    if kind == "parquet":
        return dd.read_parquet([f"{url}/{part}.parquet" for part in range(2)])["x"]
    return dtd.read_files(f"{url}/*.bin")["content"]


def rows_of(dataset):
    return list(map(int, dataset[:][0]))


def failing(trouble, times=4):
    """Fail the first few requests for each file."""
    seen = collections.defaultdict(itertools.count)
    return lambda path: next(seen[path]) < times and trouble


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("trouble", [503, "reset"])
def test_on_demand(anywhere, server, kind, trouble):
    with dtd.DaskDataset(source(server, kind), persist=False) as dataset:
        server.trouble = failing(trouble)
        assert rows_of(dataset) == ROWS


@pytest.mark.parametrize("kind", KINDS)
def test_while_data_is_persisted(anywhere, server, kind):
    data = source(server, kind)
    server.trouble = failing(503)
    with dtd.DaskDataset(data) as dataset:
        assert rows_of(dataset) == ROWS


def test_wherever_it_strikes_in_a_parquet_file(server):
    data = source(server, "parquet").partitions[0]
    for first in range(8):
        with dtd.DaskDataset(data, persist=False) as dataset:
            numbers = itertools.count(-first)
            server.trouble = lambda path, numbers=numbers: next(numbers) in (0, 1) and 503
            assert rows_of(dataset) == ROWS[:4]
            server.trouble = lambda path: None


def test_a_partition_loads_although_some_file_fails_in_every_try(server):
    with dtd.DaskDataset(source(server, "files"), persist=False) as dataset:
        numbers = itertools.count()
        server.trouble = lambda path: next(numbers) % 3 == 1 and 503
        assert rows_of(dataset) == ROWS and dataset.stats().chunk_loads == 1


@pytest.mark.parametrize("pattern", ["*.bin", "**/*.bin", "3.bin"])
@pytest.mark.parametrize("trouble", [503, "reset"])
def test_while_files_are_listed(server, pattern, trouble):
    server.trouble = failing(trouble)
    files = dtd.read_files(f"http://{server.host}/{pattern}")
    assert len(files) == (1 if pattern == "3.bin" else len(ROWS))


def test_listing_gives_up_on_a_busy_store_and_does_not_wait_for_a_wrong_address(server):
    server.trouble = lambda path: 503
    with dask.config.set({"torch-data.timeout": "0.5s"}), socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for host in (server.host, f"127.0.0.1:{deaf.getsockname()[1]}"):
            with pytest.raises(Exception, match=r"503|connect") as raised:
                dtd.read_files(f"http://{host}/*.bin")
            notes = "".join(raised.value.__notes__)
            assert ("raise torch-data.timeout" in notes) == (host == server.host)


def read_with_arrow(host):
    from pyarrow import fs

    options = {"region": "eu-west-1", "retry_strategy": fs.AwsStandardS3RetryStrategy(1)}
    s3 = fs.S3FileSystem(anonymous=True, endpoint_override=host, scheme="http", **options)
    return s3.open_input_file("x.zarr/zarr.json").read()


def read_with_obstore(host):
    store = pytest.importorskip("obstore.store").HTTPStore(
        f"http://{host}", client_options={"allow_http": True}, retry_config={"max_retries": 0}
    )
    return bytes(store.get("x.zarr/zarr.json").bytes())


@pytest.mark.parametrize("read", [read_with_arrow, read_with_obstore])
@pytest.mark.parametrize("trouble", [408, 429, 500, 502, 503, 504, "reset", 403, 404])
def test_the_errors_of_other_libraries(server, monkeypatch, read, trouble):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert b"zarr_format" in read(server.host)
    server.trouble = lambda path: trouble
    with pytest.raises(Exception) as raised:
        read(server.host)
    for error in (raised.value, Exception(repr(raised.value))):  # as it may come from a worker
        assert bool(passing_cause(error)) == (trouble not in (403, 404)), error


def test_in_a_loader_worker(server):
    with dtd.DaskDataset(source(server, "zarr"), persist=False) as dataset:
        server.trouble = failing(503)
        (batch,) = dtd.DaskDataLoader(dataset, 8, num_workers=1)
        assert batch[0].tolist() == ROWS


@pytest.mark.slow
def test_when_lost_chunks_are_recomputed(server, tmp_path):
    with shell_cluster(tmp_path, 1) as shell:
        dtd.publish({kind: source(server, kind) for kind in KINDS}, client=shell.client)
        datasets = [dtd.DaskDataset(kind, client=shell.client) for kind in KINDS]
        server.trouble = failing(503)
        shell.kill(shell.busiest())
        shell.add_workers(1)
        assert list(map(rows_of, datasets)) == [ROWS] * 3


def test_trouble_that_lasts_ends_an_epoch_after_one_time_out(anywhere, server):
    asked = []
    with dtd.DaskDataset(source(server, "zarr"), persist=False) as dataset:
        server.trouble = lambda path: asked.append(path) or 503
        with gives_up(r"from its store for 2 s.*503.*torch-data\.timeout", timeout=2):
            list(dtd.DaskDataLoader(dataset, 8))
        assert 3 < asked.count("/x.zarr/c/0") < 15
        server.trouble = lambda path: None
        assert rows_of(dataset) == ROWS


@pytest.mark.parametrize("kind", KINDS)
def test_a_missing_file_is_not_waited_for(anywhere, server, kind):
    with dtd.DaskDataset(source(server, kind), persist=False) as dataset:
        server.trouble = lambda path: 404
        with pytest.raises(dtd.DataUnavailableError, match="cannot be computed"):
            dataset[:]
        assert dataset.stats().retries == 0


def test_what_was_computed_before_the_trouble_is_kept():
    calls = collections.Counter()

    def load(number):
        calls[number] += 1
        if calls.total() in (7, 8):
            raise TimeoutError
        return np.array([number])

    parts = [da.from_delayed(dask.delayed(load)(number), (1,), int) for number in ROWS]
    assert rows_of(dtd.DaskDataset(da.concatenate(parts))) == ROWS
    assert 1 in calls.values() and max(calls.values()) > 1


@pytest.mark.parametrize(
    ("error", "passes"),
    [
        (ConnectionResetError(), True),
        (OSError(errno.EHOSTUNREACH, "No route to host"), True),
        (urllib.error.HTTPError("url", 429, "Too Many Requests", {}, None), True),
        (urllib.error.HTTPError("url", 401, "Unauthorized", {}, None), False),
        (OSError("When reading: AWS Error SLOW_DOWN during GetObject operation"), True),
        (OSError("When reading: AWS Error ACCESS_DENIED during GetObject operation"), False),
        (FileNotFoundError("TimeoutError/503/Connection.parquet"), False),
        (ValueError("503 rows, and a bad checksum"), False),
    ],
    ids=repr,
)
def test_which_errors_pass(error, passes):
    (outer := RuntimeError()).__cause__ = error
    assert passing_cause(outer) is (error if passes else None)
