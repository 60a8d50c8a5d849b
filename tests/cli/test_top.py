"""`top` shows who is reading, and `list` what holds the memory."""

import datetime
import json
import os
import pty
import signal
import socket
import subprocess
import sys
import time

import dask.array as da
import numpy as np
import pytest
from torch.utils.data import DataLoader

import dask_torch_data as dtd
from dask_torch_data._cli import facts
from dask_torch_data._cluster import session
from tests.support import run_python, torchrun, wait_until


@pytest.fixture(autouse=True)
def _often(monkeypatch):
    monkeypatch.setattr(session, "FIRST_REPORT", 0.1)
    monkeypatch.setattr(session, "BETWEEN_REPORTS", 0.3)


def slowly(batch):
    time.sleep(0.02)
    return batch


@pytest.mark.parametrize(("workers", "cause"), [(0, "transforms"), (1, "loader workers")])
def test_a_job_is_shown_while_it_is_open(shell, monkeypatch, workers, cause):
    dtd.publish({"x": np.arange(50_000), "y": np.arange(50_000)})
    with dtd.DaskDataset("x", "y", batch_transform=slowly) as dataset:
        for step, _ in enumerate(DataLoader(dataset, 10, num_workers=workers)):
            if step % 20 == 19 and [one["bottleneck"] for one in shell.json("top")] == [cause]:
                break
        (job,) = shell.json("top")
        assert (job["names"], job["hosts"]) == (["x", "y"], [socket.gethostname()])
        assert [rank["pid"] for rank in job["ranks"]] == [os.getpid()]
        assert job["bottleneck"] == cause and 0 < job["rows_per_second"] < 2000
        assert f"{job['job']}  {job['program']}" in (text := shell("top").stdout) and "x,y" in text

        wait_until(lambda: shell.json("top")[0]["rows_per_second"] == 0)
        assert shell.json("top")[0]["bottleneck"] is None
        monkeypatch.setattr(facts, "_SILENT_SECONDS", 0)
        assert shell.json("top")[0]["bottleneck"] == "silent"
    wait_until(lambda: shell("top").stdout == "No job is reading.\n")


LAZY = """
import functools, os, time, torch
from click.testing import CliRunner
import dask_torch_data as dtd
from dask_torch_data._cli import main
from dask_torch_data._cluster import session

session.FIRST_REPORT = 0.1
opened = functools.cache(lambda name: dtd.DaskDataset(name))

class Lazy(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return opened("xy"[index])[0]

loader = torch.utils.data.DataLoader(
    Lazy(), num_workers=2, persistent_workers=True, multiprocessing_context="fork"
)
list(loader)
out = ""
while not ('"x"' in out and '"y"' in out):
    time.sleep(0.1)
    out = CliRunner().invoke(main, "top --json").stdout
print(os.getpid(), out)
"""


@pytest.mark.slow
def test_loader_workers_that_open_datasets_themselves_are_one_rank(shell):
    dtd.publish({"x": np.arange(10), "y": np.arange(10)})
    ran = run_python("-c", LAZY, env={"DASK_SCHEDULER_ADDRESS": shell.client.scheduler.address})
    pid, _, out = ran.stdout.partition(" ")
    (job,) = json.loads(out)
    assert [rank["pid"] for rank in job["ranks"]] == [int(pid)]


RANK = """
import sys, time, torch.distributed as dist
from click.testing import CliRunner
import dask_torch_data as dtd
from dask_torch_data._cli import main
from dask_torch_data._cluster import session

session.FIRST_REPORT = 0.1
dist.init_process_group("gloo")
with dtd.DaskDataset("x"):
    while (out := CliRunner().invoke(main, "top --json").stdout).count('"pid"') < 2:
        time.sleep(0.1)
    dist.barrier()
    dist.get_rank() or print(out)
"""


@pytest.mark.slow
def test_the_ranks_of_a_job_are_one_line(shell, tmp_path):
    dtd.publish("x", np.arange(10))
    (script := tmp_path / "train.py").write_text(RANK)
    (job,) = json.loads(torchrun(script, scheduler=shell.client.scheduler.address).stdout)
    assert (job["program"], job["names"], len(job["ranks"])) == ("train.py", ["x"], 2)


@pytest.mark.slow
def test_on_a_terminal_it_goes_on_until_it_is_interrupted(shell):
    code = "import signal; signal.signal(2, signal.default_int_handler); "  # as in the foreground
    code += "from dask_torch_data._cli import main; main()"
    command = [sys.executable, "-c", code, "top", "--scheduler", shell.client.scheduler.address]
    screen, terminal = pty.openpty()
    with subprocess.Popen(command, stdout=terminal) as process, open(screen, "rb") as shown:
        os.close(terminal)
        try:
            assert [shown.readline() for _ in range(2)] == [
                b"\x1b[2J\x1b[1;1HNo job is reading.\r\n"
            ] * 2
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 0
        finally:
            process.kill()


def test_list_shows_when_a_name_was_published_and_what_old_versions_hold(shell):
    def publish():
        dtd.publish("x", da.arange(1000, chunks=250, dtype="int64"), overwrite=True)
        return dtd.DaskDataset("x")

    def old_bytes():
        return shell.json("list")[0]["old_bytes"]

    before = int(time.time())
    first, second, third = publish(), publish(), publish()
    shell.client.publish_dataset(z=1)
    x, z = shell.json("list")
    assert before <= datetime.datetime.fromisoformat(x["published"]).timestamp() <= time.time()
    assert (x["bytes"], x["old_bytes"], z["published"]) == (8000, 16_000, None)
    assert "15.62 kiB" in shell("list").stdout and "15.62 kiB" in shell("describe", "x").stdout
    first.close()
    wait_until(lambda: old_bytes() == 8000)
    second.close()
    wait_until(lambda: old_bytes() == 0)
    dtd.unpublish("x")
    assert "'x' is unpublished, but in use: it still holds 7.81 kiB" in shell("list").stderr
    third.close()
    wait_until(lambda: "'x'" not in shell("list").stderr)
