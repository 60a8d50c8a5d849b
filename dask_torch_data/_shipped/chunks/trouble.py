"""Tells a store's passing trouble, which is worth waiting out, from a missing or corrupt file.

Storage libraries share no error types, and Dask passes an error that it cannot pickle on as text.
So this goes by the names of types, and by the fixed parts of the libraries' messages.
"""

from __future__ import annotations

import errno
import re
from collections.abc import Callable
from typing import TypeVar

from dask_torch_data._process import Deadline

T = TypeVar("T")

_STATUS = r"(?:408|429|500|502|503|504)\b"
_TYPES = re.compile(r"Connect(ion|or)|Timeout|Disconnected|IncompleteRead|Client(OS|Payload)Error")
_MESSAGES = re.compile(
    rf"""
      ^ClientResponseError (?: :\ | \(.*\bstatus= ) {_STATUS}                     # aiohttp
    | ^HTTP\ Error\ {_STATUS} | ^{_STATUS}\ (?:Client|Server)\ Error              # urllib, requests
    | ^An\ error\ occurred\ \( (?: {_STATUS}|SlowDown|ServiceUnavailable|InternalError )  # botocore
    | AWS\ Error\ (?: SLOW_DOWN|SERVICE_UNAVAILABLE|INTERNAL_FAILURE|NETWORK_CONNECTION ) # Arrow
    | AWS\ Error\ \w+\ \(HTTP\ status\ {_STATUS}                                 # Arrow
    | non-2xx\ status\ code:\ {_STATUS} | error\ sending\ request                 # obstore
    """,
    re.VERBOSE,
)
_UNREACHED = re.compile(r"ConnectionRefused|Connector|EndpointConnection|NETWORK_CONNECTION")
_NO_NETWORK = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH)


class Patience:
    """Makes requests to one store, and waits out its trouble for up to ``seconds`` each.

    It does not wait for an address that has never answered, nor after it has waited in vain.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._has_answered = self._was_in_vain = False

    def __call__(self, request: Callable[..., T], /, *arguments: object, **options: object) -> T:
        deadline = Deadline(self._seconds)
        while True:
            try:
                answer = request(*arguments, **options)
            except Exception as error:
                if (cause := passing_cause(error)) is None:
                    raise
                if self._was_in_vain or (not self._has_answered and _UNREACHED.search(repr(cause))):
                    raise
                if not deadline.pause():
                    self._was_in_vain = True
                    cause.add_note(
                        f"The store was busy or out of reach for {self._seconds:g} s. Run the "
                        "program again, or raise torch-data.timeout."
                    )
                    raise
            else:
                self._has_answered, self._was_in_vain = True, False
                return answer


def passing_cause(error: BaseException | None) -> BaseException | None:
    """Return the error, or one of its causes, that says a server is busy or cannot be reached."""
    seen = set()
    while error is not None and id(error) not in seen:
        if _is_passing(error):
            return error
        seen.add(id(error))
        error = error.__cause__
    return None


def showing_trouble(function: Callable[..., T], /, *args: object, **kwargs: object) -> T:
    """Run a task on a worker, and raise passing trouble in a form that reaches the reader.

    fsspec reports a busy web server as a missing file, with a cause that cannot be pickled.
    """
    try:
        return function(*args, **kwargs)
    except Exception as error:
        if (cause := passing_cause(error)) is None or cause is error:
            raise
        raise ConnectionError(f"{type(cause).__name__}: {cause}") from None


def _is_passing(error: BaseException) -> bool:
    message = str(error).removeprefix("Exception: ")
    types = [kind.__name__ for kind in type(error).__mro__]
    if type(error) in (Exception, OSError):  # a copy, which begins with the type of the original
        types += re.findall(r"^\w+Error(?=[:(])", message)
    status = getattr(error, "status", getattr(error, "status_code", None))
    status = getattr(error, "code", None) if status is None else status
    if isinstance(response := getattr(error, "response", None), dict):  # botocore
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", status)
    return (
        any(map(_TYPES.search, types))
        or bool(re.fullmatch(_STATUS, str(status)))
        or getattr(error, "errno", None) in _NO_NETWORK
        or bool(_MESSAGES.search(message))
    )
