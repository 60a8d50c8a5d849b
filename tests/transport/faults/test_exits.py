"""A reader that stops early leaves promptly and quietly, and harms nobody."""

import contextlib
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest
from torch.utils.data import DataLoader

import dask_torch_data as dtd
from tests.support import ROOT, kill_tree, wait_until
from tests.support.rows import BATCH, ROWS, check, held_keys, publish_numbered, read_epoch
from tests.support.shell import frozen

both_loaders = pytest.mark.parametrize("loader", ["DataLoader", "DaskDataLoader"])


@contextlib.contextmanager
def paused_trainer(shell, num_workers, loader):
    publish_numbered(shell.client)
    command = [
        sys.executable,
        "-m",
        "tests.transport.faults.trainer",
        shell.address,
        str(num_workers),
        loader,
    ]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    env = {**os.environ, "PYTHONPATH": ""}  # so that it exits as a user's script does
    with subprocess.Popen(
        command, cwd=ROOT, env=env, text=True, process_group=0, **pipes
    ) as trainer:
        try:
            assert trainer.stdout.readline() == "reading\n", trainer.stderr.read()
            yield trainer
        finally:
            if trainer.poll() is None:
                kill_tree(trainer)


def assert_unharmed_and_freed(shell):
    with dtd.DaskDataset("features", "labels", client=shell.client) as dataset:
        read_epoch(dataset)
    for name in ("features", "labels"):
        shell.client.unpublish_dataset(name)
    wait_until(lambda: not held_keys(shell.client))


@pytest.mark.slow
@both_loaders
@pytest.mark.parametrize("num_workers", [0, 2])
def test_ctrl_c_while_waiting_for_a_frozen_worker(shell, num_workers, loader):
    logged = len(shell.log())
    with (
        paused_trainer(shell, num_workers, loader) as trainer,
        frozen(shell.process(shell.busiest())),
    ):
        print(file=trainer.stdin, flush=True)
        assert trainer.stdout.readline() == "going on\n"
        wait_until(lambda: psutil.Process(trainer.pid).cpu_percent(0.3) < 5)
        os.killpg(trainer.pid, signal.SIGINT)
        assert trainer.communicate(timeout=40) == ("", "")
        assert trainer.returncode == 0
    assert_unharmed_and_freed(shell)
    assert "Traceback" not in shell.log()[logged:]


@pytest.mark.slow
@both_loaders
def test_script_that_ends_after_a_break(shell, loader):
    with paused_trainer(shell, 0, loader) as trainer:
        assert trainer.communicate("break\n", timeout=40) == ("", "")
        assert trainer.returncode == 0
    assert_unharmed_and_freed(shell)


@pytest.mark.slow
@both_loaders
def test_rank_is_killed_and_its_loader_workers_are_orphaned(shell, loader):
    with paused_trainer(shell, 2, loader) as trainer:
        trainer.kill()
        trainer.communicate(timeout=40)  # returns when the loader workers have closed the pipes
    assert_unharmed_and_freed(shell)


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_epoch_after_a_break_is_whole(dataset, options):
    sampler = dtd.DaskDistributedSampler(dataset)
    loader = DataLoader(dataset, BATCH, sampler=sampler, **options)
    for step, _ in enumerate(loader):
        if step == 7:
            break
    sampler.set_epoch(1)
    for batch, indices in zip(loader, sampler.generate_indices().reshape(-1, BATCH), strict=True):
        check(batch, indices)


def test_read_after_an_interrupted_one_gets_its_own_rows(shell, dataset):
    check(dataset[:], range(ROWS))
    interrupt = [threading.main_thread().ident, signal.SIGUSR1]
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with frozen(shell.process(shell.busiest())), pytest.raises(KeyboardInterrupt):
        threading.Timer(0.7, signal.pthread_kill, interrupt).start()
        dataset[0::2]
    signal.signal(signal.SIGUSR1, before)
    check(dataset[1::2], range(1, ROWS, 2))
