"""A shard of an embedding table on its Dask worker, and the files that it is saved to."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import functools
import glob
import hashlib
import io
import os
import pickle
import secrets
import types
import uuid
from collections.abc import Callable
from typing import Any, TypedDict, TypeVar

import distributed
import fsspec
import numpy as np
from distributed import Client, Worker
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from dask_torch_data._errors import hiding_secrets, pickled_error
from dask_torch_data._shipped.chunks.protocol import Heartbeat
from dask_torch_data._shipped.chunks.sockets import TICK
from dask_torch_data._shipped.compat.comm import actor_on, has_stopped, run_on_loop
from dask_torch_data._shipped.server import CALL

T = TypeVar("T")

ADAGRAD_EPSILON = 1e-10  # torch.optim.Adagrad's default
INIT_BLOCK_VALUES = 1 << 16  # decides the initial values, so it never changes
_SENDERS_REMEMBERED = 10_000

Store = tuple[str, dict[str, object]]  # an fsspec URL and its options
Place = tuple[str, str]  # the key of a shard's actor, and its worker


class Piece(TypedDict):
    """A saved range of rows."""

    start: int
    stop: int
    file: str
    bytes: int
    sha256: str


class Shard:
    """A range of a table's rows, held by a Dask actor.

    Dask never spills, copies or moves an actor. Before its worker leaves, `_shipped.server.copies`
    has a new one `take_over`. The actor's task makes only a blank shard, so that a rerun of it
    could not bring the initial values back.

    The methods are coroutines, so they run on the worker's event loop, one at a time between
    awaits. That is what makes a push atomic. Slow work goes to a thread.
    """

    # Shaped (planes, rows, dim): the weights, then for Adagrad the sums of squared gradients.
    _state: np.ndarray | None = None

    def __init__(self) -> None:
        self._pushes: dict[str, int] = {}  # each sender's highest number, the latest sender last
        self._running = 0
        self._is_leaving = False

    async def __call__(self, method: str, **arguments: object) -> object:
        if method in ("hand_over", "stay"):
            return await getattr(self, method)(**arguments)
        if self._is_leaving:
            raise BlockingIOError("the shard is moving to another worker")
        self._running += 1
        try:
            return await getattr(self, method)(**arguments)
        finally:
            self._running -= 1

    async def nbytes(self) -> int:
        return 0 if self._state is None else self._state.nbytes

    async def hand_over(self) -> tuple[np.ndarray | None, dict[str, object]]:
        """Take no more requests unless told to `stay`, and return all that this shard has."""
        self._is_leaving = True
        while self._running:
            await asyncio.sleep(0.01)
        kept = vars(self).keys() & {"_first", "_lr", "_stamp", "_pushes"}
        return self._state, {name: getattr(self, name) for name in kept}

    async def take_over(self, worker: str, key: str) -> None:
        state, rest = await _call(distributed.get_worker(), key, worker, method="hand_over")
        vars(self).update(rest)
        self._state = None if state is None else np.require(state, requirements="W")

    async def stay(self) -> None:
        self._is_leaving = False

    async def allocate(
        self, first: int, shape: tuple[int, int, int], lr: float, stamp: int
    ) -> None:
        self._first, self._lr, self._stamp = first, lr, stamp
        self._state = np.zeros(shape, np.float32)

    async def free(self) -> None:
        self._state = None

    async def stamp(self) -> int:
        """Return a number that every push changes."""
        self._planes()
        return self._stamp

    async def read(self, start: int, stop: int) -> np.ndarray:
        return self._rows(start, stop)[0].copy()

    async def pull(self, ids: np.ndarray) -> np.ndarray:
        return self._planes()[0].take(ids - self._first, axis=0)

    async def push(self, ids: np.ndarray, gradients: np.ndarray, token: tuple[str, int]) -> None:
        """Take one optimiser step on distinct rows, unless it was taken before the shard moved.

        ``token`` is a sender and a number that grows. A sender repeats only its last push.
        """
        weights, *squares = self._planes()
        sender, number = token
        if self._pushes.get(sender) == number:
            return
        self._pushes[sender] = max(number, self._pushes.pop(sender, number))
        if len(self._pushes) > _SENDERS_REMEMBERED:
            del self._pushes[next(iter(self._pushes))]
        at = ids - self._first
        step = gradients * np.float32(-self._lr)
        if squares:
            total = squares[0].take(at, axis=0)
            total += np.square(gradients)
            squares[0][at] = total
            step /= np.sqrt(total, out=total) + np.float32(ADAGRAD_EPSILON)
        step += weights.take(at, axis=0)
        weights[at] = step
        self._stamp = secrets.randbits(63)

    async def draw(self, start: int, stop: int, seed: int) -> None:
        await asyncio.to_thread(_draw_normal, self._rows(start, stop)[0], start, seed)

    async def save(self, start: int, stop: int, store: bytes, file: str) -> Piece:
        """Write rows as they are at this moment."""
        size, digest = await _in_store(_save, store, self._rows(start, stop).copy(), file)
        return Piece(start=start, stop=stop, file=file, bytes=size, sha256=digest)

    async def load(self, start: int, stop: int, store: bytes, piece: Piece) -> None:
        """Read rows that lie within one saved piece."""
        rows = self._rows(start, stop)
        saved = await _in_store(_load, store, piece)
        rows[...] = saved[:, start - piece["start"] : stop - piece["start"]]

    # These act on storage for the trainer, which may have no access of its own.

    async def read_file(self, store: bytes, file: str) -> bytes:
        return await _in_store(_read, store, file)

    async def commit(self, store: bytes, file: str, content: bytes, sizes: dict[str, int]) -> None:
        await _in_store(_commit, store, file, content, sizes)

    async def remove(self, store: bytes, folder: str) -> None:
        await _in_store(_remove, store, folder)

    def _planes(self) -> np.ndarray:
        if self._state is None:
            raise ReferenceError("the shard holds no rows")
        return self._state

    def _rows(self, start: int, stop: int) -> np.ndarray:
        return self._planes()[:, start - self._first : stop - self._first]


def new_actor() -> types.SimpleNamespace:
    """Return a blank shard inside a built-in type, since Dask sends a result's type to clients."""
    return types.SimpleNamespace(__call__=Shard().__call__)


def respond(worker: Worker, request: dict[str, Any], heartbeat: Heartbeat) -> tuple[str, object]:
    """Answer a trainer with ``"ok"``, ``"absent"``, ``"moving"`` or ``"raised"``, and a value."""
    if (actor := actor_on(worker, request.pop("actor"))) is None:
        return "absent", None
    try:
        return "ok", run_on_loop(worker, actor.__call__(**request), heartbeat)
    except ReferenceError:
        return "absent", None
    except BlockingIOError:
        return "moving", None
    except Exception as error:
        if has_stopped(worker):
            raise ConnectionError("the worker has closed") from error
        return "raised", (pickled_error(error), f"{type(error).__name__}: {error}")


async def _call(host: Client | Worker, key: str, worker: str, /, **request: object) -> Any:
    reply = await host.rpc(worker).actor_execute(actor=key, function="__call__", kwargs=request)
    if reply["status"] != "OK":
        raise reply["exception"]
    return reply["result"]


def read_chunk(
    scheduler: str, shard: str, start: int, stop: int, timeout: float, failure: str
) -> np.ndarray:
    """The task behind one chunk of ``to_dask_array``."""
    try:
        host = distributed.get_worker()
    except ValueError:
        host = distributed.get_client(scheduler, timeout)

    async def read() -> np.ndarray:
        find = functools.partial(getattr(host.scheduler, CALL), method="find_shard")
        # A scheduler that was restarted answers None.
        while (found := await find(arguments={"key": shard})) and found["result"]:
            with contextlib.suppress(OSError, KeyError):  # it is moving, or its worker has gone
                return await _call(host, *found["result"], method="read", start=start, stop=stop)
            await asyncio.sleep(TICK)
        raise KeyError(shard)

    reading = asyncio.run_coroutine_threadsafe(read(), host.loop.asyncio_loop)
    try:
        return reading.result(timeout)
    except (OSError, concurrent.futures.TimeoutError, KeyError, ReferenceError) as error:
        try:
            import dask_torch_data  # the installed package, whose error the caller can catch
        except ImportError:
            raise RuntimeError(failure) from error
        raise dask_torch_data.DataUnavailableError(failure) from error
    finally:
        reading.cancel()


def _draw_normal(out: np.ndarray, start: int, seed: int) -> None:
    """Fill rows from blocks with a generator each, which do not move with the shards' bounds."""
    stop, dim = start + len(out), out.shape[1]
    size = max(1, INIT_BLOCK_VALUES // dim)
    for block in range(start // size, -(-stop // size)):
        generator = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(block,)))
        values = generator.standard_normal((size, dim), np.float32)
        first = block * size
        low, high = max(start, first), min(stop, first + size)
        out[low - start : high - start] = values[low - first : high - first]


async def _in_store(function: Callable[..., T], pickled: bytes, *arguments: object) -> T:
    store: Store = pickle.loads(pickled)
    with hiding_secrets(*store):
        return await asyncio.to_thread(function, store, *arguments)


def _locate(store: Store, file: str) -> tuple[AbstractFileSystem, str]:
    url, options = store
    fs, root = fsspec.core.url_to_fs(url, **options)
    fs.invalidate_cache()  # other workers write here too
    return fs, f"{root.rstrip('/')}/{file}"


def _read(store: Store, file: str) -> bytes:
    fs, path = _locate(store, file)
    return fs.cat_file(path)


def _write(store: Store, file: str, content: bytes | memoryview) -> None:
    fs, path = _locate(store, file)
    fs.makedirs(path.rpartition("/")[0], exist_ok=True)
    with fs.open(path, "wb") as stream:
        stream.write(content)
        if isinstance(fs, LocalFileSystem):
            stream.flush()
            os.fsync(stream.fileno())


def _remove(store: Store, folder: str) -> None:
    fs, path = _locate(store, folder)
    with contextlib.suppress(FileNotFoundError):
        if not _is_pattern(fs, path):
            return fs.rm(path, recursive=True)
        for file in fs.find(path):
            fs.rm_file(file)
        if fs.exists(path):  # in an object store, a folder goes with its last file
            fs.rmdir(path)


def _rename(fs: AbstractFileSystem, old: str, new: str) -> None:
    if _is_pattern(fs, old):
        # What cannot copy, such as SFTP, has an `mv` of its own that takes paths as they are.
        with contextlib.suppress(NotImplementedError):
            fs.cp_file(old, new)
            return fs.rm_file(old)
    fs.mv(old, new)


def _is_pattern(fs: AbstractFileSystem, path: str) -> bool:
    """Tell whether fsspec's ``mv`` and ``rm`` would expand this path, as they do ``run[1]``."""
    return not isinstance(fs, LocalFileSystem) and glob.escape(path) != path


def _save(store: Store, rows: np.ndarray, file: str) -> tuple[int, str]:
    buffer = io.BytesIO()
    np.save(buffer, rows, allow_pickle=False)
    content = buffer.getbuffer()
    _write(store, file, content)
    return len(content), hashlib.sha256(content).hexdigest()


def _load(store: Store, piece: Piece) -> np.ndarray:
    content = _read(store, piece["file"])
    if hashlib.sha256(content).hexdigest() != piece["sha256"]:
        raise OSError(f"{piece['file']} does not match its checksum")
    return np.load(io.BytesIO(content), allow_pickle=False)


def _commit(store: Store, file: str, content: bytes, sizes: dict[str, int]) -> None:
    """Replace ``file`` in one step, provided that this worker sees what all of them wrote."""
    for piece, size in sizes.items():
        fs, path = _locate(store, piece)
        if not fs.exists(path) or fs.size(path) != size:
            raise OSError(
                f"A table must be saved where all workers see the same files, but {path} was "
                "written by one and is missing on another. Use a shared disk or an object store."
            )
    draft = f"{file}.{uuid.uuid4().hex}"
    _write(store, draft, content)
    fs, path = _locate(store, file)
    _rename(fs, _locate(store, draft)[1], path)
