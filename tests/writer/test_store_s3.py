"""Stores on an S3 server that runs on this machine."""

import collections
import socket
import subprocess
import sys
import traceback
import uuid

import dask
import dask.dataframe as dd
import fsspec
import pytest
import zarr

import dask_torch_data as dtd
from tests.support import ROOT, free_port, kill_tree, wait_until
from tests.support.web import all_shown
from tests.writer.support import ROWS, assert_whole, numbers, write_all
from tests.writer.test_store import ALL, TABLE, begin, finish, mixed, table
from tests.writer.test_store_ranks import run

pytestmark = pytest.mark.slow

PACKAGES = ROOT / ".venv" / "s3"  # see the Makefile
SECRET = "not-a-real-secret"


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    nowhere, port = str(tmp_path_factory.mktemp("aws") / "none"), free_port()
    code = (
        f"import sys; sys.path.append({str(PACKAGES)!r}); from moto.server import main;"
        f"main(['-H', '127.0.0.1', '-p', '{port}'])"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path, str(PACKAGES)])
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", nowhere)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", nowhere)
        patch.setenv("NO_PROXY", "127.0.0.1")
        import s3fs  # noqa: F401

        server = subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.DEVNULL)
        try:
            wait_until(lambda: _listens(server, port), 60)
            yield {
                "key": "not-a-real-key",
                "secret": SECRET,
                "endpoint_url": f"http://127.0.0.1:{port}",
                "client_kwargs": {"region_name": "eu-west-1"},
            }
        finally:
            kill_tree(server)


def _listens(server, port):
    assert server.poll() is None, "the S3 server has ended"
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def store(options):
    fsspec.filesystem("s3", **options).mkdir(bucket := uuid.uuid4().hex)
    return f"s3://{bucket}/scores"


def test_two_ranks_go_on_with_an_array(store, options, tmp_path):
    begin(store, ALL[::3], storage_options=options)
    with pytest.raises(ValueError, match="unfinished"):
        zarr.open(store, storage_options=options)
    rank = {"storage_options": options}
    outcomes, rows = run(store, rank, rank, folder=tmp_path)
    assert (outcomes, rows) == ([None, None], [row for row in range(ROWS) if row % 3])
    with pytest.raises(FileExistsError, match="overwrite=True"):
        finish(store, storage_options=options)
    result, _ = finish(store, values=mixed, storage_options=options, overwrite=True)
    assert_whole(result["score"])
    names = fsspec.filesystem("s3", **options).ls(store, refresh=True)
    assert sorted(one.rpartition("/")[2] for one in names) == [
        "label",
        "score",
        "word",
        "zarr.json",
    ]


def test_a_table_goes_on(store, options):
    begin(store, ALL[5:], table(), mixed, storage_options=options)
    with pytest.raises(ValueError, match=r"[Pp]arquet"):
        dd.read_parquet(store, storage_options=options).compute()
    result, seen = finish(store, table(), mixed, storage_options=options)
    assert seen == list(range(5))
    for frame in (result, dd.read_parquet(store, storage_options=options)):
        words = frame["word"].compute()
        assert (list(words.index), list(words)) == (list(TABLE.index), mixed(ALL)["word"])


@pytest.fixture
def trouble(options, monkeypatch):
    """Return a function that takes one for the status with which a request fails, if any."""
    from aiobotocore.client import AioBaseClient
    from botocore.exceptions import ClientError

    call = AioBaseClient._make_api_call

    def begin_trouble(status_of):
        async def failing(client, operation, arguments):
            if status := status_of((operation, arguments.get("Key"))):
                answer = {"Error": {"Code": "Own"}, "ResponseMetadata": {"HTTPStatusCode": status}}
                raise ClientError(answer, operation)
            return await call(client, operation, arguments)

        monkeypatch.setattr(AioBaseClient, "_make_api_call", failing)

    return begin_trouble


def test_a_write_waits_out_a_busy_store(store, options, trouble):
    with dtd.Writer(like=numbers(), store=store, storage_options=options) as writer:
        tries = collections.defaultdict(lambda: iter([503, 429]))
        trouble(lambda request: next(tries[request], None))
        write_all(writer)
    trouble(lambda _: None)
    assert_whole(writer.result)


@pytest.mark.parametrize("status", [503, 403])
def test_trouble_that_lasts_ends_a_write(store, options, trouble, status):
    with (
        dask.config.set({"torch-data.timeout": "1s"}),
        pytest.raises(OSError) as raised,
        dtd.Writer(like=numbers(), store=store, storage_options=options) as writer,
    ):
        trouble(lambda _: status)
        write_all(writer)
    assert ("torch-data.timeout" in all_shown(raised.value)) == (status == 503)


def test_an_error_shows_no_secret(options):
    store = f"s3://{SECRET}/scores"  # a missing bucket, which the library's error may name
    with (
        pytest.raises(OSError) as raised,
        dtd.Writer(like=numbers(), store=store, storage_options=options),
    ):
        pass
    assert SECRET not in "".join(traceback.format_exception(raised.value))
