"""Writes a result to storage as its rows come, so that another run can go on with it.

Every block of rows becomes a new segment. When all ranks have finished, they make the result's
files from the segments, each a share. Only a block that is a whole group of Zarr's chunks is saved
in its place at once. Until the end the store has this folder, in version 1::

    _unfinished/manifest.json   the version, an id, facts about the run, whether all is saved
    _unfinished/forms/          the keys, dtypes and shape of a row, as JSON
    _unfinished/rows/           the segments
    _unfinished/saved/          ``<start>-<stop>-<id>`` for each such group: its grid and its files
    _unfinished/run/            what the running job needs, which the next one deletes
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import json
import logging
import uuid
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import TypedDict

import numpy as np
from dask.system import CPU_COUNT

from dask_torch_data._errors import DataUnavailableError, hiding_secrets
from dask_torch_data._process import DaemonExecutor
from dask_torch_data._shipped.chunks.results import Missing, Needed, text_dtype, text_type
from dask_torch_data._writer import formats, values
from dask_torch_data._writer.destination import Destination
from dask_torch_data._writer.folder import RUN, WORK, Folder, Meeting
from dask_torch_data._writer.formats import MARKER, NOTE, TABLE_MARKER
from dask_torch_data._writer.layout import Layout, Whole
from dask_torch_data._writer.values import Block, Values, is_a_range

logger = logging.getLogger(__name__)

VERSION = 1
_MANIFEST, _FORMS, _ROWS = (f"{WORK}/{name}" for name in ("manifest.json", "forms", "rows"))
_SAVED, _OWNER = f"{WORK}/saved", f"{RUN}/owner.json"
_SAVED_AT_ONCE = min(max(CPU_COUNT, 2), 4)  # groups of rows


Form = list[tuple[str | None, str, tuple[int, ...]]]  # each field's key if any, dtype and shape


class Manifest(TypedDict):
    version: int
    id: str
    facts: Mapping[str, object]
    whole: bool


class StoreDestination(Destination):
    """Rank 0 prepares the store and commits it. In between, all ranks are alike."""

    _meeting: Meeting  # from `join` on

    def __init__(
        self,
        layout: Layout,
        fill: Values | None,
        store: str,
        options: Mapping[str, object] | None,
        overwrite: bool,
    ) -> None:
        super().__init__(layout, fill)
        self._hiding = functools.partial(hiding_secrets, store, options)
        with self._hiding():
            self._folder = Folder(store, options)
        if any(map(self._folder.contains, layout.folders)):
            raise ValueError(
                f"A store is emptied before the first batch, but like reads its rows from "
                f"{self._folder} on demand. Write to another folder, and rename it afterwards."
            )
        self._kind = formats.Parquet if layout.table else formats.Zarr
        self._overwrite, self._id = overwrite, uuid.uuid4().hex
        self._failure: Exception | None = None
        self._tag = ""  # the store's id, which a job that still runs after it was begun anew lacks

    def join(self, rank: int, ranks: int, facts: Mapping[str, object]) -> np.ndarray:
        """Open the store. Return a mask of the rows that it has, which is the same on all ranks."""
        self._rank, self._ranks, self._facts = rank, ranks, facts
        layout, folder = self.layout, self._folder
        terms = {
            "run_id": repr(facts["run_id"]),
            "like": _digest(json.dumps([facts, layout.axis.sizes.tolist()]).encode()),
            **self._terms(self._overwrite, ranks),
        }
        self._meeting = meeting = Meeting(folder, rank, ranks, terms)
        with self._hiding():
            manifest = self._inspect()
            if rank == 0:
                self._prepare(manifest)
            meeting.begin(while_waiting=self._inspect)
            meeting.check()
            self._manifest: Manifest = folder.read_json(_MANIFEST)
            self._tag = self._manifest["id"]
            subset = _packed(layout.subset)
            folder.write(f"{RUN}/subsets/{_digest(subset)}", subset)
            return self._read_mask(f"{RUN}/written")

    def begin(self, row: np.ndarray) -> None:
        with self._hiding():
            self._stored_row(row)
            self._files = self._kind(self._folder, self.layout, row)
            super().begin(row)
            self.group = self._files.group if self.layout.subset is None else 0
            form = json.dumps(_form_of(row)).encode()
            self._folder.write(f"{_FORMS}/{_digest(form)}", form)

    def check_values(self, fields: values.Fields) -> None:
        for field in fields.values():
            try:
                "".join(field.flat if text_type(field) is str else ()).encode()
            except UnicodeEncodeError as error:
                raise ValueError(
                    f"A store keeps text as UTF-8, but a value has {error.object[error.start]!r}. "
                    "Write bytes in its place, as os.fsencode gives for the name of a file."
                ) from None

    def put(self, block: Block) -> None:
        try:
            with self._hiding():
                if not self._save_if_whole(*block):
                    formats.write_segment(self._folder, _ROWS, block, self._tag)
        except Exception as error:
            self._failure = error
            raise

    def check(self) -> None:
        if self._failure:
            raise self._failure
        self._meeting.check()

    def finish(self) -> Whole:
        folder, meeting = self._folder, self._meeting
        with self._hiding():
            meeting.meet(self._require_all_rows)
            self._use_the_stored_row()
            if not self._manifest["whole"]:
                self._save_own_share()
            meeting.meet(self._commit)
            whole = folder.ask(self._files.open)
            meeting.end()
            if self._rank == 0:
                folder.remove(_ROWS)
                folder.clear(WORK, but=["manifest.json", "forms"])
                folder.remove(_MANIFEST)
                folder.remove(WORK)
        return whole

    def close(self, error: BaseException | None) -> None:
        if error and hasattr(self, "_meeting"):
            self._meeting.leave(error)

    def _save_if_whole(self, numbers: np.ndarray, rows: np.ndarray) -> bool:
        start, stop = int(numbers[0]), int(numbers[-1]) + 1
        if not self.group or start % self.group or not is_a_range(numbers):
            return False
        if stop != self._files.borders[start // self.group + 1]:
            return False
        self._require_to_be_alone()
        assert isinstance(self._files, formats.Zarr)
        note = {"grid": self._files.grid, "files": self._files.save(start // self.group, rows)}
        self._folder.write_json(f"{_SAVED}/{start}-{stop}-{self._tag}", note)
        return True

    def _inspect(self) -> Manifest | None:
        """Return the manifest of a write to go on with. Raise unless this may begin one."""
        folder = self._folder
        entries, manifest = folder.entries(), folder.read_json(_MANIFEST)
        if manifest and manifest["version"] != VERSION:
            raise ValueError(
                f"This release goes on with unfinished stores of version {VERSION}, but {folder} "
                f"has version {manifest['version']}. Upgrade dask-torch-data, or delete the store."
            )
        if manifest:
            theirs = manifest["facts"]
            differ = [key for key, own in self._facts.items() if theirs.get(key, own) != own]
            if self._overwrite:
                return None if differ or self._facts["run_id"] is None else manifest
            if differ:
                raise ValueError(
                    f"A write goes on only with the run_id and the data that it began with, but "
                    f"{folder} differs in its {differ[0]}: that has {theirs[differ[0]]!r}, and "
                    f"this has {self._facts[differ[0]]!r}. Pass another store, or overwrite=True."
                )
            return manifest
        is_marked = MARKER in entries and folder.read(MARKER) in (NOTE, b"")
        others = entries.keys() - ({WORK, MARKER, TABLE_MARKER} if is_marked else {WORK})
        if not others or (is_marked and self._overwrite):
            return None
        if is_marked or not formats.is_a_result(entries):
            foreign = max(others, key=lambda one: (not formats.is_part(one), one))
            raise FileExistsError(
                f"A store is a folder of its own, but {folder} has {foreign!r}, which is no part "
                "of one. Pass another folder, or empty this one."
            )
        if not self._overwrite:
            raise FileExistsError(
                f"A finished store is kept, and {folder} is one. Read it, or pass overwrite=True "
                "to replace it."
            )
        return None

    def _prepare(self, manifest: Manifest | None) -> None:
        """Delete what is of no use, in an order that is safe to stop at any point."""
        folder = self._folder
        folder.remove(RUN)
        if manifest and manifest["whole"]:
            written = np.ones(self.layout.axis.length, bool)
        else:
            folder.create(MARKER)
            for marker in (MARKER, TABLE_MARKER):
                folder.write(marker, NOTE)
            if manifest:
                self._tag = manifest["id"]
                self._remove_saved_files()
            else:
                folder.remove(_MANIFEST)
                folder.remove(WORK)
                folder.clear("", but=[WORK, MARKER, TABLE_MARKER])
                self._tag = self._id[:12]
                begun = Manifest(version=VERSION, id=self._tag, facts=self._facts, whole=False)
                folder.write_json(_MANIFEST, begun)
            written = self._written()
            if not written.any():
                folder.remove(_FORMS)
        if written.any() and self._facts["run_id"] is None:
            logger.warning(
                "Going on with %s, where an earlier run wrote %s rows. If the model has changed "
                "since, pass overwrite=True to begin anew.",
                folder,
                f"{written.sum():,}",
            )
        folder.write(f"{RUN}/written", _packed(written))
        folder.write_json(_OWNER, self._id)

    def _remove_saved_files(self) -> None:
        """Delete what an earlier run made of the result, unless this one can use its groups."""
        folder = self._folder
        if (saved := self._saved()) and (row := self._stored_row()) is not None:
            keep = functools.partial(self._keep_saved, formats.Zarr(folder, self.layout, row))
            if any(folder.map(lambda name: keep(f"{_SAVED}/{name}", saved[name]), saved)):
                return
        if self._kind is formats.Parquet:
            own = set(filter(formats.is_part, folder.entries()))
        else:
            own = {key or "c" for form in self._forms() for key, *_ in form}
        for name in own:  # and nothing that the user put there
            folder.remove(name)

    def _keep_saved(self, files: formats.Zarr, name: str, span: slice) -> bool:
        """Tell whether a group can stay in its place. If not, make a segment of it."""
        folder = self._folder
        with contextlib.suppress(json.JSONDecodeError):  # it was cut short, as its files may be
            note = folder.read_json(name)
            if note["files"] == {one: folder.size(one) for one in note["files"]}:
                if note["grid"] == files.grid and self.layout.subset is None:
                    return True
                rows = files.load(note["grid"], note["files"], span)
                block = Block(np.arange(span.start, span.stop), rows)
                formats.write_segment(folder, _ROWS, block, self._tag)
        folder.remove(name)
        return False

    def _forms(self) -> list[Form]:
        return [self._folder.read_json(f"{_FORMS}/{one}") for one in self._folder.entries(_FORMS)]

    def _saved(self) -> dict[str, slice]:
        """Return the rows of each group that is in its place, by the name of its note."""
        names = (name for name in self._folder.entries(_SAVED) if name.endswith(self._tag))
        return {name: slice(*map(int, name.split("-")[:2])) for name in names}

    def _written(self) -> np.ndarray:
        written = np.zeros(self.layout.axis.length, bool)

        def mark(segment: formats.Segment) -> None:
            written[segment.numbers(self._folder)] = True

        self._folder.map(mark, formats.segments_in(self._folder, _ROWS, self._tag))
        for rows in self._saved().values():
            written[rows] = True
        return written

    def _filler(self, row: np.ndarray) -> np.ndarray | None:
        filler = super()._filler(row)
        if filler is not None and self._kind is formats.Zarr:
            formats.Zarr.check_filler(filler)
        return filler

    def _stored_row(self, row: np.ndarray | None = None) -> np.ndarray | None:
        """Return an array of no rows like those in the store, which ``row`` must be like too."""
        rows = [*map(_row_of, self._forms()), *([] if row is None else [row])]
        described = list(dict.fromkeys(map(values.describe, rows)))
        if len(described) > 1:
            raise ValueError(
                f"All rows need the same keys, dtypes and shape, but {self._folder} has been given "
                f"{' and '.join(described)}. Write them alike, or delete the store to start again."
            )
        return rows[0] if rows else None

    def _use_the_stored_row(self) -> None:
        if not self.has_begun:
            row = self._stored_row()
            self.begin(self._row_if_none_came() if row is None else row)

    def _require_all_rows(self) -> None:
        self._require_to_be_alone()
        with self._meeting.for_everyone():
            self._stored_row()
            self._use_the_stored_row()
            if not self._manifest["whole"]:
                self._complete()

    def _subset(self) -> np.ndarray | None:
        names = self._folder.entries(f"{RUN}/subsets")
        masks = (self._read_mask(f"{RUN}/subsets/{one}") for one in names)
        union = functools.reduce(np.logical_or, masks)
        return None if union.all() else union

    def _missing(self, needed: Sequence[Needed]) -> Mapping[int, Missing]:
        chunks = np.split(self._written(), self.layout.axis.stops[:-1])
        return {n: Missing.of(needed[n] & ~written) for n, written in enumerate(chunks)}

    def _save_own_share(self) -> None:
        row, files = self.row, self._files
        filler, subset = self._filler(row), self._subset()
        saved = {rows.start for rows in self._saved().values()}

        def save(group: int, blocks: Iterable[Block]) -> None:
            self.check()
            start, stop = files.borders[group : group + 2]
            if start in saved:
                return
            rows = formats.empty(stop - start, row)
            is_set = np.zeros(len(rows), bool)
            for numbers, block in blocks:
                rows[numbers - start], is_set[numbers - start] = block, True
            wanted = True if subset is None else subset[start:stop]
            is_set &= wanted  # since an earlier run may have had more rows
            if self.fill is None and (is_set != wanted).any():
                raise self._disturbed()
            if filler is not None:
                rows[~is_set] = filler
            files.save(group, rows)

        groups, ranks = len(files.borders) - 1, self._ranks
        first, last = (groups * rank // ranks for rank in (self._rank, self._rank + 1))
        found = formats.segments_in(self._folder, _ROWS, self._tag)
        with DaemonExecutor(_SAVED_AT_ONCE, "save") as threads:
            for some in formats.in_groups(
                self._folder, found, row, files.borders[first : last + 1]
            ):
                first += len(list(threads.map(save, itertools.count(first), some)))

    def _require_to_be_alone(self) -> None:
        if self._folder.read_json(_OWNER) != self._id:
            raise self._disturbed()

    def _disturbed(self) -> Exception:
        return DataUnavailableError(
            f"One job at a time writes a store, but {self._folder} has been changed by another "
            "since this one began. Let that one finish, or run this one again."
        )

    def _commit(self) -> None:
        self._require_to_be_alone()
        self._folder.write_json(_MANIFEST, {**self._manifest, "whole": True})
        self._folder.remove(TABLE_MARKER)
        self._files.commit()

    def _read_mask(self, name: str) -> np.ndarray:
        length = self.layout.axis.length
        if not (content := self._folder.read(name)):
            return np.broadcast_to(True, length)
        return np.unpackbits(np.frombuffer(zlib.decompress(content), "u1"), count=length).view(bool)


def _packed(mask: np.ndarray | None) -> bytes:
    return b"" if mask is None else zlib.compress(np.packbits(mask).data, 1)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _form_of(row: np.ndarray) -> Form:
    return [
        (key or None, kind.__name__ if (kind := text_type(one)) else one.dtype.str, one.shape[1:])
        for key, one in values.fields_of(row).items()
    ]


def _row_of(form: Form) -> np.ndarray:
    texts = {"str": text_dtype(str), "bytes": text_dtype(bytes)}
    return values.row_like(
        {key or "": np.empty((0, *shape), texts.get(kind, kind)) for key, kind, shape in form}
    )
