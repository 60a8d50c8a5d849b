"""Batches are made ahead, errors come at their batch, and the threads stop."""

import collections
import gc
import multiprocessing
import pickle
import threading
from itertools import islice

import pytest
import torch
from torch.utils.data import Subset, get_worker_info

import dask_torch_data as dtd
from dask_torch_data._read.follower import Follower
from dask_torch_data._read.index_buffer import IndexWriter
from tests.loader.support import ROWS, X, Y, labels_of, loader_threads
from tests.support import run_python, wait_until


def fail_at_40(batch):
    if 40 in batch[1]:
        raise KeyError("the cause")
    return batch


def outcomes(loader):
    """Return each batch's first row, or its error's type."""
    found, batches = [], iter(loader)
    while True:
        try:
            found.append(int(next(batches)[1][0]))
        except StopIteration:
            return found
        except Exception as error:
            found.append(type(error))


@pytest.mark.parametrize("threads", [None, 0, 2])
def test_every_function_runs_on_the_calling_thread_unless_threads_are_asked_for(threads):
    seen = []

    def note(value):
        seen.append(threading.current_thread())
        return value

    dataset = dtd.DaskDataset(X, Y, transform=note, batch_transform=note)
    batches = iter(
        dtd.DaskDataLoader(dataset, 1, collate_fn=note, after_collate=note, threads=threads)
    )
    next(batches)
    if threads:
        wait_until(lambda: len(seen) >= 3 * 4)
        assert threading.current_thread() not in seen
    else:
        assert seen == [threading.current_thread()] * 4
    assert dataset.stats().rows == 1


def test_threads_have_the_callers_modes():
    def modes(batch):
        cast = (torch.ones(1, 1) @ torch.ones(1, 1)).dtype
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), cast

    loader = dtd.DaskDataLoader(dtd.DaskDataset(X, Y), 100, after_collate=modes, threads=2)
    assert set(loader) == {(True, False, torch.float32)}
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        assert set(loader) == {(False, False, torch.bfloat16)}
    with torch.inference_mode():
        assert set(loader) == {(False, True, torch.float32)}
    loader.after_collate = lambda batch: torch.ones(1).device.type
    with torch.device("meta"):
        assert set(loader) == {"meta"}


@pytest.mark.parametrize("options", [{}, {"threads": 2}, {"num_workers": 1}])
@pytest.mark.parametrize("where", ["transform", "batch_transform", "collate_fn", "after_collate"])
def test_stop_iteration_in_a_function_does_not_end_the_epoch(where, options):
    def stop(value):
        raise StopIteration

    in_dataset = {where: stop} if "transform" in where else {}
    dataset = dtd.DaskDataset(X[:8], Y[:8], **in_dataset)
    loader = dtd.DaskDataLoader(dataset, 4, **options, **({} if in_dataset else {where: stop}))
    assert outcomes(loader) == [RuntimeError] * 2


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"sampler": range(ROWS)}])
def test_it_needs_no_index_buffer_and_no_follower(monkeypatch, options):
    monkeypatch.setattr(IndexWriter, "__init__", None)
    monkeypatch.setattr(Follower, "__init__", None)
    dataset = dtd.DaskDataset(X, Y)
    assert labels_of(dtd.DaskDataLoader(dataset, 4, **options)) == Y.tolist()
    stats = dataset.stats(workers=True)
    assert stats.slow_batches == 0 and stats.requests < ROWS / 4 / 5


def test_batches_keep_their_order_when_a_later_one_is_done_first():
    second_is_done = threading.Event()

    def hold_the_first(batch):
        assert second_is_done.wait(30) if batch[1][0] == 0 else second_is_done.set() is None
        return batch

    loader = dtd.DaskDataLoader(dtd.DaskDataset(X, Y), 10, after_collate=hold_the_first, threads=2)
    assert labels_of(loader) == Y.tolist()


@pytest.mark.parametrize("options", [{}, {"threads": 2}, {"num_workers": 2}])
def test_an_error_is_raised_at_its_batch(options):
    loader = dtd.DaskDataLoader(dtd.DaskDataset(X, Y, batch_transform=fail_at_40), 4, **options)
    assert outcomes(loader) == [KeyError if row == 40 else row for row in range(0, ROWS, 4)]
    with pytest.raises(KeyError, match="the cause") as caught:
        list(loader)
    assert "fail_at_40" in str(caught.getrepr())


@pytest.mark.parametrize("where", ["sampler", "Subset"])
def test_a_bad_index_fails_only_its_own_batch(where):
    dataset, indices = dtd.DaskDataset(X, Y), [*range(50), ROWS, *range(51, 90)]
    loader = dtd.DaskDataLoader(dataset, 2, sampler=indices)
    if where == "Subset":
        loader = dtd.DaskDataLoader(Subset(dataset, indices), 2)
    assert outcomes(loader) == [IndexError if row == 50 else row for row in range(0, 90, 2)]


@pytest.mark.parametrize("num_workers", [0, 1])
def test_an_error_of_the_sampler_comes_after_its_batches(num_workers):
    def failing():
        yield from range(25)
        raise OSError

    loader = dtd.DaskDataLoader(
        dtd.DaskDataset(X, Y), 10, sampler=failing(), num_workers=num_workers
    )
    assert outcomes(loader) == [0, 10, OSError]


@pytest.mark.parametrize("ending", ["break", "error", "exhausted"])
def test_the_threads_stop_and_the_rows_are_freed(ending):
    dataset = dtd.DaskDataset(X, Y, batch_transform=fail_at_40 if ending == "error" else None)
    gc.disable()
    try:
        for _ in dtd.DaskDataLoader(dataset, 4):
            assert ending != "break" or dataset._reader.reading_ahead
            if ending == "break":
                break
    except KeyError:
        assert ending == "error"
    try:
        wait_until(lambda: not loader_threads() and not dataset._reader.reading_ahead)
    finally:
        gc.enable()


@pytest.mark.slow
def test_a_script_exits_quietly_while_its_threads_run_torch():
    code = (
        "import numpy, torch, dask_torch_data as dtd\n"
        "square = lambda batch: [torch.ones(300, 300) @ torch.ones(300, 300) for _ in range(50)]\n"
        "dataset = dtd.DaskDataset(numpy.arange(9999))\n"
        "loader = dtd.DaskDataLoader(dataset, after_collate=square, threads=2)\n"
        "batches = iter(loader)\n"
        "next(batches)"
    )
    assert run_python("-c", code, env={"PYTHONPATH": ""}).stderr == ""


@pytest.mark.slow
@pytest.mark.parametrize("loader", ["dtd.DaskDataLoader(d, 4)", "DataLoader(d, 4, sampler=s)"])
def test_a_script_exits_with_an_iterator_that_has_drawn_every_index(loader):
    code = (
        "import numpy, dask_torch_data as dtd\n"
        "from torch.utils.data import DataLoader\n"
        "s = dtd.DaskDistributedSampler(d := dtd.DaskDataset(numpy.arange(16)))\n"
        f"batches = iter({loader})\n"
        "for _ in range(4): next(batches)\n"
    )
    assert run_python("-c", code, timeout=60).stderr == ""


@pytest.mark.parametrize("threads", [0, 2])
def test_an_interrupt_loses_no_batch_on_the_calling_thread_and_one_in_another(threads):
    interrupts = [KeyboardInterrupt]

    def interrupt_once(batch):
        if batch[1][0] == 4 and interrupts:
            raise interrupts.pop()
        return batch

    dataset = dtd.DaskDataset(X, Y)
    batches = iter(dtd.DaskDataLoader(dataset, 4, after_collate=interrupt_once, threads=threads))
    next(batches)
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    assert labels_of(batches) == Y[8 if threads else 4 :].tolist()


def test_a_batch_that_cannot_leave_its_worker_fails_alone():
    def spoil(batch):
        return threading.Lock() if batch[1][0] == 4 else batch

    loader = dtd.DaskDataLoader(
        dtd.DaskDataset(X[:12], Y[:12]), 4, after_collate=spoil, num_workers=1
    )
    assert outcomes(loader) == [0, TypeError, 8]
    assert loader.state_dict()["exhausted"]


def name_the_dataset(worker):
    get_worker_info().dataset.transform = lambda row: (row[0], row[1] + worker * 1000)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_worker_init_fn_sees_the_users_dataset(method):
    options = {"worker_init_fn": name_the_dataset, "multiprocessing_context": method}
    loader = dtd.DaskDataLoader(dtd.DaskDataset(X[:4], Y[:4]), 2, num_workers=2, **options)
    assert outcomes(loader) == [0, 1002]


@pytest.mark.parametrize(
    "options", [{"sampler": range(ROWS)}, {"num_workers": 1, "persistent_workers": True}]
)
@pytest.mark.parametrize("read", [labels_of, lambda loader: next(iter(loader))])
def test_a_loader_that_is_dropped_frees_its_dataset_and_its_workers_at_once(options, read):
    before, dataset = set(multiprocessing.active_children()), dtd.DaskDataset(X, Y)
    reader = dataset._reader
    gc.disable()
    try:
        read(dtd.DaskDataLoader(dataset + dataset, 10, **options))
        del dataset
        wait_until(lambda: reader.closed and set(multiprocessing.active_children()) <= before)
    finally:
        gc.enable()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_that_has_raised_frees_its_dataset_and_its_workers_at_once(workers):
    before = set(multiprocessing.active_children())
    dataset = dtd.DaskDataset(X, Y, batch_transform=fail_at_40)
    reader = dataset._reader
    gc.disable()
    try:
        with pytest.raises(KeyError):
            labels_of(dtd.DaskDataLoader(dataset, 10, num_workers=workers))
        del dataset
        wait_until(lambda: reader.closed and set(multiprocessing.active_children()) <= before)
    finally:
        gc.enable()


def test_an_endless_generators_items_are_not_kept_after_an_earlier_iteration():
    class Batch(list):
        pass

    def batches():
        while True:
            yield Batch([0, 1] * 100)

    loader = dtd.DaskDataLoader(dtd.DaskDataset(X, Y), batch_sampler=batches())
    list(islice(loader, 3))
    running = iter(loader)
    collections.deque(islice(running, 3000), maxlen=0)
    assert sum(type(one) is Batch for one in gc.get_objects()) < 500


def test_a_loader_pickles_with_its_position():
    loader = dtd.DaskDataLoader(dtd.DaskDataset(X, Y), 50, True)
    labels_of(loader)
    assert labels_of(pickle.loads(pickle.dumps(loader))) == labels_of(loader)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dataset": "name"}, TypeError, r"DaskDataset\(name\)"),
        ({"shuffle": True, "sampler": [0]}, ValueError, "Leave shuffle out"),
        ({"weights": Y, "sampler": [0]}, ValueError, "Leave weights out"),
        ({"mesh": "dp"}, TypeError, "DeviceMesh or a process group"),
        ({"shuffle": "blocks"}, ValueError, "'stateless' or 'block'"),
        ({"threads": -1}, ValueError, "threads"),
        ({"after_collate": 3}, TypeError, "after_collate must be a function"),
        ({"device": "gpu"}, ValueError, "'gpu'.*'cuda' or 'cpu'"),
        ({"device": f"cuda:{torch.cuda.device_count()}"}, ValueError, "Leave device out"),
        ({"timeout": 5}, ValueError, "torch-data.timeout"),
        ({"batch_size": 0}, ValueError, "batch_size"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, error, message):
    with pytest.raises(error, match=message):
        dtd.DaskDataLoader(**{"dataset": dtd.DaskDataset(Y), **options})
