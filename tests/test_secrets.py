"""No password, signed query or storage option is in what the package raises, logs or prints."""

import logging
import pickle

import dask.array as da
import numpy as np
import pytest
import zarr
from click.testing import CliRunner

import dask_torch_data as dtd
from dask_torch_data._cli import main
from dask_torch_data._errors import hiding_secrets, redacted
from dask_torch_data.embedding import ShardedTable
from tests.support.web import SECRET, all_shown, serving

HEADER = {"headers": {"X-Api-Key": SECRET}}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("at http://me:pw@host/a@2x.png.", "at http://***@host/a@2x.png."),
        ("'https://token@host:80/a'", "'https://***@host:80/a'"),
        ("s3://id:a/b+c@bucket/key", "s3://***@bucket/key"),
        ("ftp://me:p@ss@host", "ftp://***@host"),
        ("from https://host/a?sv=1&sig=a%2Fb: gone", "from https://host/a?***: gone"),
        ("zip://*.jpg::https://me:pw@host/a?sig=x", "zip://*.jpg::https://***@host/a?***"),
        ("R(headers=<Proxy('Key': 'k')>, status=403)", "R(headers=<***)>, status=403)"),
    ],
)
def test_secrets_are_replaced(text, expected):
    assert redacted(text) == redacted(expected) == expected


@pytest.mark.parametrize(
    "text",
    [
        "tcp://[::1]:8786 and tcp://host:8786/a@b",
        "s3://bucket/?/year=2020/img_??.jpg",
        "zip://a::s3://bucket/me@home.zip",
        "Is it up? size=3",
    ],
)
def test_other_text_is_kept(text):
    assert redacted(text) == text


def test_the_errors_of_the_package_hide_them():
    url = f"https://me:{SECRET}@host/x"
    error = pickle.loads(pickle.dumps(dtd.LaunchError(url, 3, url)))
    assert (str(error), error.rank, error.traceback) == ("https://***@host/x", 3, str(error))


def test_causes_and_notes_are_redacted_and_kept():
    class Denied(PermissionError):
        def __str__(self):
            return f"the key {SECRET} is wrong"

    options = {"client": {"headers": {"Authorization": f"Bearer {SECRET}"}}, "mode": "r"}
    error = dtd.DataUnavailableError("no rows")
    error.add_note(f"It was sent {SECRET}.")
    with pytest.raises(dtd.DataUnavailableError) as caught, hiding_secrets("s3://b", options):
        raise error from Denied()
    assert SECRET not in all_shown(caught.value)
    assert caught.value.__notes__ == ["It was sent ***."]
    assert repr(caught.value.__cause__) == "PermissionError('Denied: the key *** is wrong')"


def test_an_error_with_no_secret_is_raised_as_it_is():
    error = UnicodeDecodeError("utf-8", b"x", 0, 1, "odd")
    with pytest.raises(UnicodeDecodeError) as caught, hiding_secrets("s3://b", {"key": SECRET}):
        raise error
    assert caught.value is error


@pytest.fixture
def server(tmp_path):
    (tmp_path / "a.bin").write_bytes(b"a")
    with serving(tmp_path) as server:
        yield server


@pytest.fixture
def raises_no_secret(caplog, capsys):
    """Calls a function that must fail, and looks at its error and at what was logged."""
    caplog.set_level(logging.DEBUG, "dask_torch_data")

    def check(function, match):
        with pytest.raises(Exception, match=match) as caught:
            function()
        assert SECRET not in all_shown(caught.value) + caplog.text + "".join(capsys.readouterr())

    return check


with_each_secret = pytest.mark.parametrize(
    ("url", "options"),
    [
        (f"http://me:{SECRET}@{{}}/a.bin", None),
        (f"http://{{}}/a.bin?expires=1&sig={SECRET}", None),
        ("http://{}/a.bin", HEADER),
    ],
    ids=["password", "query", "header"],
)


@with_each_secret
def test_files(anywhere, request, server, raises_no_secret, url, options):
    def listed(url):
        return dtd.read_files(url.format(server.host), storage_options=options)

    files = listed(url)
    with dtd.DaskDataset.from_table(files) as dataset:
        assert dataset[0]["content"] == b"a"
        assert SECRET not in f"{files} {dataset} {dataset[0]} {dataset._repr_html_()}"
    raises_no_secret(lambda: listed(url.replace("a.bin", "b.bin")), "none matches")
    server.forbidden.append("a.bin")
    raises_no_secret(lambda: listed(url), "403")
    raises_no_secret(lambda: listed(f"zip://*::{url}"), "a.bin")
    raises_no_secret(lambda: files.compute(), "403")
    raises_no_secret(lambda: dtd.DaskDataset(files["content"], persist=False)[0], "403")
    if "client" in request.fixturenames:
        assert SECRET not in str(request.getfixturevalue("client").get_worker_logs())


@pytest.mark.parametrize("persist", [True, False])
@pytest.mark.parametrize(
    ("user", "options"), [(f"me:{SECRET}@", None), ("", HEADER)], ids=["a", "b"]
)
def test_a_zarr_array(anywhere, server, tmp_path, raises_no_secret, user, options, persist):
    zarr.create_array(tmp_path / "x", data=np.arange(4), chunks=(2,))
    array = zarr.open_array(f"http://{user}{server.host}/x", mode="r", storage_options=options)
    server.forbidden.append("/c/")
    for source in (array, da.from_zarr(array)):
        raises_no_secret(lambda: dtd.DaskDataset(source, persist=persist)[:], "403")  # noqa: B023


@with_each_secret
def test_a_saved_table(client, server, raises_no_secret, url, options):
    url = url.format(server.host)
    raises_no_secret(lambda: ShardedTable.load(url, "t", storage_options=options), "Cannot load")
    server.forbidden.append("a.bin")
    raises_no_secret(lambda: ShardedTable.load(url, "t", storage_options=options), "403")
    table = ShardedTable.create("t", 4, 2)
    raises_no_secret(lambda: table.save(url, storage_options=options), None)


def test_a_url_in_place_of_a_name_or_a_scheduler(client, raises_no_secret):
    url = f"unknown://me:{SECRET}@127.0.0.1:1"
    raises_no_secret(lambda: dtd.DaskDataset(url), "not published")
    raises_no_secret(lambda: dtd.list_published(client=url), "Cannot reach")
    raises_no_secret(lambda: dtd.list_published(client=[url]), "client must be")
    assert SECRET not in repr(dtd.windows(url, 2))
    for words in (["publish", "x", url], ["describe", url], ["list", url], ["run", url]):
        result = CliRunner().invoke(main, words)
        assert result.exit_code and "unknown://***@127.0.0.1:1" in result.output
        assert SECRET not in result.output
    result = CliRunner().invoke(main, ["list", "--scheduler", url])
    assert result.exit_code and SECRET not in result.output
