"""The package's own errors.

``DataLoader`` re-raises an error from a loader worker as ``cls(message)``, so each of them can be
built from a message alone.
"""

from __future__ import annotations


class DaskTorchDataError(Exception):
    """The base of every error that is not plain misuse."""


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
        self.traceback = traceback


class TooLargeError(ValueError, MemoryError):
    """Misuse: data that cannot fit in memory. Callers may expect either built-in type."""
