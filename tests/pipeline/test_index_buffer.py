"""Index buffers against lists, as the sampler's process and as a loader worker see them."""

import dataclasses
import itertools
import os

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, invariant, rule

from dask_torch_data._read import index_buffer
from dask_torch_data._read.index_buffer import IndexBuffer, IndexWriter, Limits, open_buffers

SLACK = 4  # so that rings wrap around
DATASETS = (1, 2, 3)


@dataclasses.dataclass
class Model:
    writer: IndexWriter
    view: IndexBuffer
    datasets: list
    limits: Limits
    indices: list = dataclasses.field(default_factory=list)
    handed_out: int = 0
    finished: bool = False
    is_written: bool = False
    closed: bool = False
    calls_of_on_close: int = 0

    @property
    def kept(self):
        """The positions that can be read."""
        end = 0 if self.closed else len(self.indices)
        return range(max(end - 2 * self.limits.lookahead - SLACK, 0), end)

    def has(self, position, indices):
        stop = position + len(indices)
        return position in self.kept and self.indices[position:stop] == indices


def views_of(dataset):
    return [one for one in open_buffers(dataset, of_parent=True) if not one.is_own]


class IndexBuffers(RuleBasedStateMachine):
    buffers = Bundle("buffers")

    def __init__(self):
        super().__init__()
        self.models, self.patch = [], pytest.MonkeyPatch()
        self.parents_file = os.dup(index_buffer.shared_file.own)
        self.patch.setattr(index_buffer.shared_file, "parent", self.parents_file)
        self.patch.setattr(index_buffer, "_SLACK", SLACK)
        self.patch.setattr(index_buffer, "call_when_idle", lambda callback: None)

    def teardown(self):
        self.patch.undo()
        for model in self.models:
            model.writer.close()
        os.close(self.parents_file)

    @rule(
        target=buffers,
        datasets=st.lists(st.sampled_from(DATASETS), min_size=1, unique=True),
        limits=st.builds(Limits, *[st.integers(1, 5)] * 4),
    )
    def open(self, datasets, limits):
        writer = IndexWriter(datasets, limits)
        self.models.append(model := Model(writer, views_of(datasets[0])[0], datasets, limits))

        def on_close():
            model.calls_of_on_close += 1

        writer.on_close = on_close
        return model

    @rule(
        model=buffers,
        indices=st.lists(st.integers(0, 9) | st.just(2**62), max_size=20),
        is_last=st.booleans(),
    )
    def write(self, model, indices, is_last):
        model.writer.write(np.array(indices, np.int64), is_last=is_last)
        model.is_written = is_last
        model.indices += indices

    @rule(model=buffers, count=st.integers(1, 20))
    def hand_out(self, model, count):
        model.handed_out = min(model.handed_out + count, len(model.indices))
        model.writer.hand_out(model.handed_out)

    @rule(model=buffers, how=st.sampled_from(["finish", "release", "close"]))
    def end(self, model, how):
        getattr(model.writer, how)()
        model.finished |= how == "finish"
        model.closed |= how == "close" or (how == "release" and model.finished)

    @rule(model=buffers, back=st.integers(0, 16), count=st.integers(0, 9), step=st.integers(1, 3))
    def read(self, model, back, count, step):
        start = max(len(model.indices) - back, 0)
        wanted = range(start, start + count * step, step)
        expected = [
            model.indices[at] for at in itertools.takewhile(model.kept.__contains__, wanted)
        ]
        for buffer in (model.writer, model.view):
            assert buffer.read(wanted if step == 1 else np.array(wanted, int)).tolist() == expected

    @rule(model=buffers, back=st.integers(1, 16), count=st.integers(1, 3), hinted=st.booleans())
    def find(self, model, back, count, hinted):
        position = max(len(model.indices) - back, 0)
        indices = model.indices[position : position + count] or [0]
        is_recent = model.handed_out - SLACK <= position < model.handed_out
        for buffer in (model.writer, model.view):
            found = buffer.find(np.array(indices), [position] * hinted)
            if model.has(position, indices) and hinted:
                assert found == position
            elif found is None:
                assert not (model.has(position, indices) and is_recent)
            else:
                assert model.has(found, indices)

    @invariant()
    def each_buffer_has_its_own_indices_even_when_its_slot_is_used_again(self):
        for model in self.models:
            kept = model.kept
            assert model.calls_of_on_close == model.closed
            for buffer in (model.writer, model.view):
                assert (buffer.reader_ids, buffer.limits) == (model.datasets, model.limits)
                assert buffer.end == kept.stop
                assert buffer.read(kept).tolist() == model.indices[kept.start : kept.stop]
                assert buffer.is_exhausted_at(kept.stop) == (model.is_written or model.closed)
                assert buffer.is_exhausted_at(kept.stop - 1) == model.closed

    @invariant()
    def a_dataset_finds_its_open_buffers_with_the_newest_first(self):
        for dataset in DATASETS:
            expected = [one for one in self.models[::-1] if dataset in one.datasets]
            expected = [one for one in expected if not one.closed]
            assert open_buffers(dataset, of_parent=False) == [one.writer for one in expected]
            assert [view.id for view in views_of(dataset)] == [one.view.id for one in expected]


TestIndexBuffers = IndexBuffers.TestCase
TestIndexBuffers.settings = settings(stateful_step_count=30)
