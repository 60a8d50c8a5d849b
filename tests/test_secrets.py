"""No password, signed query or storage option is in what the package raises, logs or prints."""

import pickle

import pytest

import dask_torch_data as dtd
from dask_torch_data._errors import hiding_secrets, redacted
from tests.support.web import SECRET, all_shown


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
