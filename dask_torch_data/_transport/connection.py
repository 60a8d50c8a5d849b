"""The reader's side of `deposit`, by which a worker on this host writes rows to their place."""

from __future__ import annotations

from collections.abc import Sequence

from dask_torch_data._chunks.shared_writes import WORTH_DEPOSITING, Place
from dask_torch_data._chunks.sockets import MessageSocket, OnSilence
from dask_torch_data._transport import shared_memory


class NearWire(MessageSocket):
    """A line to a worker that can open this process's segments."""

    def collect(self, views: Sequence[memoryview], on_silence: OnSilence) -> None:
        """Fill ``views`` with a reply's bulk bytes."""
        if sum(map(len, views)) < WORTH_DEPOSITING:
            return self.fill(views, on_silence)
        views = list(filter(len, views))
        found = list(shared_memory.locate(views))
        places: list[Place] = [
            (segment.handle if segment else None, offset, len(view))
            for view, (segment, offset) in zip(views, found, strict=True)
        ]
        written_to, request = {segment for segment, _ in found if segment}, object()
        for segment in written_to:
            segment.writers.add(request)
        self.send(places, on_silence=on_silence)
        if self.receive(on_silence):
            self.received += sum(length for door, _, length in places if door)
            views = [view for view, (door, _, _) in zip(views, places, strict=True) if not door]
        for segment in written_to:  # never after an error, since the worker may yet wake up
            segment.writers.remove(request)
        self.fill(views, on_silence)
