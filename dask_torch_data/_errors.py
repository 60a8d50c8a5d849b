"""The package's own errors, and how secrets are kept out of all that it raises, logs or prints.

``DataLoader`` re-raises an error from a loader worker as ``cls(message)``, so each of them can be
built from a message alone.
"""

from __future__ import annotations

import contextlib
import pickle
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

_SECRET = re.compile(
    r"""
      (?<=://) (?: [^\s/]+ | [^\s/:@]* : (?!:|\d+\b) [^\s@]* ) (?=@)   # a user and a password
    | (?<=\S\?) [\w.%-]+ = [^\s'"]* [^\s'".,:;)]                      # a query
    | (?<=headers=<) .+? (?=\)>|$)                                    # as aiohttp shows a request
    """,
    re.VERBOSE,
)
_SHORTEST_SECRET = 4

BLAMED = "_dask_torch_data_blamed"  # an attribute of any error: see `blame`


class DaskTorchDataError(Exception):
    """The base of every error that is not plain misuse.

    Attributes
    ----------
    row : int or None
        The dataset's index of the row that a function of yours failed on, if that is the cause.
    """

    row: int | None = None

    def __init__(self, *args: object) -> None:
        super().__init__(*(redacted(one) if isinstance(one, str) else one for one in args))


class NameNotFoundError(DaskTorchDataError, KeyError):
    """Nothing is published under this name."""

    def __str__(self) -> str:
        return Exception.__str__(self)  # KeyError would print the message as one escaped line


class NameExistsError(DaskTorchDataError):
    """Something is already published under this name."""


class DataUnavailableError(DaskTorchDataError):
    """The cluster is gone, or a chunk is lost for good."""


class LaunchError(DaskTorchDataError):
    """A launched job failed.

    Attributes
    ----------
    rank : int or None
        The rank that failed first, or ``None`` if the failure belongs to no rank.
    traceback : str
        That rank's traceback, as text.
    """

    def __init__(self, message: str, rank: int | None = None, traceback: str = "") -> None:
        super().__init__(message)
        self.rank = rank
        self.traceback = redacted(traceback)


class TooLargeError(ValueError, MemoryError):
    """Misuse: data that cannot fit in memory. Callers may expect either built-in type."""


def blame(error: BaseException, owner: object = None, rows: Any = ()) -> None:
    """Note that one of these rows of a reader or a source caused an error.

    With no ``owner``, note that no row did, even if the error goes on through a transform.
    """
    if owner is None or isinstance(error, MemoryError):
        vars(error).setdefault(BLAMED, None)
    elif vars(error).get(BLAMED, True):
        vars(error)[BLAMED] = id(owner), rows


def redacted(text: object, url: str = "", options: Mapping[str, Any] | None = None) -> str:
    """Return text with ``***`` for the passwords and queries of URLs, and for a request's headers.

    The secrets of ``url``, and the values of its storage ``options``, are found in any place.
    """
    shown = _SECRET.sub("***", str(text))
    for secret in sorted({*_secrets_of(url), *_values_of(options)}, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            shown = shown.replace(secret, "***")
    return shown


def without_secrets(
    error: BaseException, url: str = "", options: Mapping[str, Any] | None = None
) -> BaseException:
    """Return ``error`` itself if neither it nor a cause shows a secret, and else a redacted copy.

    A library's error cannot be built from a message, so its copy is of its nearest built-in type.
    If that is only ``Exception``, as for a refused request, the copy is an ``OSError``.
    """
    chain = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) and earlier not in chain:
        chain.append(earlier)
    shown = "\n".join(f"{one}\n{one!r}\n{getattr(one, '__notes__', '')}" for one in chain)
    if redacted(shown, url, options) == shown:
        return error
    copies = [_with_message(one, redacted(one, url, options)) for one in chain]
    for one, copy, cause in zip(chain, copies, [*copies[1:], None], strict=True):
        for note in getattr(one, "__notes__", ()):
            copy.add_note(redacted(note, url, options))
        copy.__traceback__ = one.__traceback__
        copy.__cause__ = cause if one.__cause__ or not one.__suppress_context__ else None
    return copies[0]


@contextlib.contextmanager
def hiding_secrets(url: str = "", options: Mapping[str, Any] | None = None) -> Iterator[None]:
    """Raise what the block raises, but `without_secrets`."""
    try:
        yield
    except Exception as error:
        if (copy := without_secrets(error, url, options)) is error:
            raise
        try:
            raise copy from copy.__cause__
        finally:
            copy.__context__ = None


def _with_message(error: BaseException, message: str) -> BaseException:
    named = f"{type(error).__name__}: {message}"
    for kind in type(error).__mro__:
        if kind.__module__ in ("builtins", __name__) and kind not in Exception.__mro__:
            with contextlib.suppress(TypeError):  # a few, such as UnicodeDecodeError, need more
                return kind(message if kind is type(error) else named)
    return OSError(named)


def _secrets_of(url: str) -> Iterator[str]:
    for found in _SECRET.findall(url):
        password = found.partition(":")[2] or found
        yield from (found, password, unquote(password))


def _values_of(option: Any) -> Iterator[str]:
    """Yield all text in storage options, but for URLs and the path of an archive."""
    if isinstance(option, Mapping):
        option = [value for key, value in option.items() if key != "fo" or "://" in str(value)]
    if isinstance(option, list | tuple):
        for value in option:
            yield from _values_of(value)
    elif isinstance(option, str):
        last_word = option.rpartition(" ")[2]  # as in "Bearer TOKEN"
        yield from _secrets_of(option) if "://" in option else (option, last_word)


def pickled_error(error: BaseException) -> bytes:
    """Return an error's pickle, or nothing if it has none. Send its text beside that."""
    try:
        return pickle.dumps(error)
    except Exception:
        return b""


def unpickled_error(pickled: bytes, otherwise: BaseException) -> BaseException:
    """Return the error, or ``otherwise`` if it had no pickle or this process lacks its class."""
    try:
        return pickle.loads(pickled)
    except Exception:
        return otherwise
