"""``device=``, with the meta device and with stand-ins for CUDA. `tests/gpu` has the real one."""

import collections
import contextlib
import dataclasses
import itertools
import threading
import types

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

import dask_torch_data as dtd
from dask_torch_data._read import device as devices
from tests.loader.support import ROWS, X, Y, labels_of
from tests.support import wait_until

Pair = collections.namedtuple("Pair", "x y")
OPTIONS = [{}, {"threads": 2}, {"num_workers": 1}]


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: torch.Tensor
    name: str


def in_containers(batch):
    x, y = batch
    return {
        "nested": [(x, {"y": y})],
        "pair": Pair(x, y),
        "frozen": Frozen(x, "text"),
        "packed": pack_sequence([x, x[:1]]),
        "sparse": x.to_sparse(),
        "expanded": y[:, None].expand(-1, 3),
        "others": [y.numpy(), "text", None],
    }


def assert_all_on(kind, batch):
    ((x, inner),) = batch["nested"]
    moved = [x, inner["y"], *batch["pair"], batch["frozen"].x, batch["packed"].data]
    assert {one.device.type for one in [*moved, batch["sparse"], batch["expanded"]]} == {kind}
    assert [type(batch[key]) for key in ("nested", "pair", "frozen")] == [list, Pair, Frozen]
    assert type(batch["nested"][0]) is tuple and batch["frozen"].name == "text"
    assert batch["packed"].batch_sizes.device.type == "cpu"  # as torch requires
    assert batch["sparse"].layout == torch.sparse_coo
    assert list(map(type, batch["others"])) == [np.ndarray, str, type(None)]


def make(batch_size=10, **options):
    return dtd.DaskDataLoader(dtd.DaskDataset(X, Y), batch_size, **options)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_containers_keep_their_types(options):
    batches = list(make(ROWS // 2, device="meta", after_collate=in_containers, **options))
    assert len(batches) == 2
    for batch in batches:
        assert_all_on("meta", batch)


def test_other_kinds_of_mapping():
    transformers = pytest.importorskip("transformers")

    def wrap(batch):
        return (
            transformers.BatchEncoding({"ids": batch[1], "words": ["a"]}, n_sequences=2),
            transformers.modeling_outputs.BaseModelOutput(batch[0]),
            types.MappingProxyType({"y": batch[1]}),
        )

    encoding, output, proxy = next(iter(make(device="meta", after_collate=wrap)))
    assert encoding.ids.is_meta and (encoding.words, encoding.n_sequences) == (["a"], 2)
    assert output.last_hidden_state.is_meta and output["last_hidden_state"].is_meta
    assert proxy["y"].is_meta


def test_a_device_other_than_cuda_is_used_only_from_the_training_thread():
    class Graph:
        def to(self, device):
            return device, threading.current_thread()

    moved = set(make(device="meta", after_collate=lambda batch: Graph()))
    assert moved == {(torch.device("meta"), threading.current_thread())}


class Stream:
    """Holds copies back, as a busy device would, until something waits for an event after them."""

    def __init__(self, index=None):
        self.index, self.copies = index, []

    def record_event(self):
        return list(self.copies)

    def wait_event(self, copies):
        for copy in copies:
            copy.run_once()


class Copy:
    def __init__(self, source):
        self.source, self.target = source, torch.full_like(source, -1)

    def run_once(self):
        if self.source is not None:
            self.target.copy_(self.source)
            self.source = None


@pytest.fixture
def cuda(monkeypatch):
    """Stand-ins for CUDA. Tensors "on the device" are CPU tensors, with a note of their stream."""
    state = types.SimpleNamespace(side=[], training=Stream())
    local, main, real_to = threading.local(), threading.current_thread(), torch.Tensor.to

    def new_stream(index):
        state.side.append(Stream(index))
        return state.side[-1]

    @contextlib.contextmanager
    def use(stream):
        local.stream = stream
        yield
        del local.stream

    def pin_memory(tensor):
        pinned = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
        pinned.copy_(tensor).pinned = True
        return pinned

    def to(tensor, *arguments, **options):
        if not arguments or arguments[0] != torch.device("cuda", 1):
            return real_to(tensor, *arguments, **options)
        if not options.get("non_blocking"):
            return tensor
        assert tensor.pinned
        assert threading.current_thread() is main  # or it would break the capture of a graph
        local.stream.copies.append(copy := Copy(tensor))
        return copy.target

    for name, stand_in in {
        "device_count": lambda: 2,
        "current_device": lambda: int(threading.current_thread() is main),
        "device": contextlib.nullcontext,
        "Stream": new_stream,
        "stream": use,
        "current_stream": lambda device: state.training,
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    monkeypatch.setattr(torch.Tensor, "to", to)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda t, s: setattr(t, "used_on", s))
    devices._side_stream.cache_clear()
    yield state
    devices._side_stream.cache_clear()


@pytest.mark.filterwarnings("ignore:'pin_memory' argument is set")
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_batch_is_copied_before_the_step_and_reserved_for_its_stream(cuda, options):
    loader = make(device="cuda", **options)
    for _ in range(2):
        seen = []
        for batch in loader:
            assert [one.used_on for one in batch] == [cuda.training] * 2
            seen += labels_of([batch])
            cuda.training = Stream()  # the user may change streams between steps
        assert seen == Y.tolist()
    assert [(stream.index, len(stream.copies)) for stream in cuda.side] == [
        (1, 2 * 2 * len(loader))
    ]


@pytest.mark.filterwarnings("ignore:'pin_memory' argument is set")
@pytest.mark.parametrize("options", [{}, {"threads": 1}, {"num_workers": 1}], ids=str)
def test_the_next_copy_starts_before_the_step_which_does_not_wait_for_it(cuda, options):
    batches = iter(make(device="cuda", **options))
    next(batches)
    copies = cuda.side[0].copies
    wait_until(lambda: len(copies) >= 4)
    assert [copy.source is None for copy in copies[:4]] == [True, True, False, False]


def test_a_buffer_may_be_filled_again_while_its_copy_is_pending(cuda):
    buffers = torch.empty(10, 3), torch.empty(10, dtype=torch.int64)

    def refill(batch):
        return [buffer.copy_(one) for buffer, one in zip(buffers, batch, strict=True)]

    transfer = devices.transfer_to(torch.device("cuda"), False)
    sent = [transfer.send(transfer.pin(refill(batch))) for batch in make()]
    assert labels_of(map(transfer.receive, sent)) == Y.tolist()


def test_views_are_pinned_without_their_gaps_and_keep_channels_last(cuda):
    images = torch.rand(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    views = [torch.arange(3).expand(5, 3), torch.rand(4, 100)[:, 0], images]
    moved = next(iter(make(device="cuda", after_collate=lambda batch: views)))
    assert all(map(torch.equal, moved, views))
    assert moved[2].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_an_error_in_pinning_is_raised_at_its_batch(cuda, monkeypatch, options):
    def pin_memory(tensor, pin=torch.Tensor.pin_memory):
        if tensor.ndim == 1 and tensor[0] == 30:
            raise torch.OutOfMemoryError
        return pin(tensor)

    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    batches = iter(make(device="cuda", **options))
    assert labels_of(itertools.islice(batches, 3)) == list(range(30))
    with pytest.raises(torch.OutOfMemoryError):
        next(batches)
    assert labels_of(batches) == list(range(40, ROWS))


@pytest.fixture
def accelerator(monkeypatch):
    """A made-up accelerator. Each pinning is noted with its thread's device and thread limit."""
    state = types.SimpleNamespace(kind="xpu", pinned=[])
    local = threading.local()

    def pin_memory(tensor):
        state.pinned.append((getattr(local, "index", None), getattr(local, "threads", None)))
        return tensor

    for name, stand_in in {
        "is_available": lambda: True,
        "current_accelerator": lambda: torch.device(state.kind),
        "current_device_index": lambda: 3,
        "set_device_index": lambda index: setattr(local, "index", index),
    }.items():
        monkeypatch.setattr(torch.accelerator, name, stand_in)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: setattr(local, "threads", count))
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    return state


@pytest.mark.parametrize("num_workers", [0, 1])
def test_pinning_runs_on_the_callers_device_with_one_thread(accelerator, num_workers):
    assert labels_of(make(pin_memory=True, num_workers=num_workers)) == Y.tolist()
    assert accelerator.pinned == [(3, 1)] * (2 * ROWS // 10)


def test_nothing_is_pinned_for_mps(accelerator):
    accelerator.kind = "mps"
    with pytest.warns(UserWarning, match="MPS cannot pin"):
        assert labels_of(make(pin_memory=True)) == Y.tolist()
    assert accelerator.pinned == []
