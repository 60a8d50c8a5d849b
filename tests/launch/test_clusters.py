import json
import signal
import sys
import sysconfig
import venv
from pathlib import Path

import dask
import pytest
from distributed import Client, Security
from distributed.comm import inproc

import dask_torch_data as dtd
from tests.launch.support import worker, write
from tests.support import ROOT, local_cluster

pytestmark = pytest.mark.slow


def python_without(folder, *missing):
    """Make an environment that is this one, less some packages."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(name in entry.name for name in missing):
            (packages / entry.name).symlink_to(entry)
    return folder / "bin" / "python"


def test_several_hosts_that_lack_this_package(tmp_path, monkeypatch, capsys):
    script = write(
        tmp_path / "code" / "train.py",
        """
        import importlib.util, os, torch.distributed as dist
        assert importlib.util.find_spec("dask_torch_data") is None
        dist.init_process_group("gloo")
        names = "RANK LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK WORLD_SIZE OMP_NUM_THREADS".split()
        seen = [None] * 3
        dist.all_gather_object(seen, [int(os.environ[name]) for name in names])
        print(seen)
        dist.destroy_process_group()
        """,
    )
    python = python_without(tmp_path / "env", "dask_torch_data")
    with (
        local_cluster(0) as cluster,
        Client(cluster) as client,
        worker(cluster.scheduler_address, python, "127.0.0.1", threads=4),
        worker(cluster.scheduler_address, python, "127.0.0.2"),
    ):
        client.wait_for_workers(2, timeout=60)
        monkeypatch.setattr(sys, "path", [entry for entry in sys.path if Path(entry) != ROOT])
        dtd.launch(script, world_size=3)
    seen = [[0, 0, 2, 0, 3, 2], [1, 1, 2, 0, 3, 2], [2, 0, 1, 1, 3, 1]]
    assert sorted(capsys.readouterr().out.splitlines()) == [f"[rank {r}] {seen}" for r in range(3)]


def test_no_worker_a_worker_without_torch_and_a_frozen_worker_are_errors(tmp_path):
    python = python_without(tmp_path / "env", "torch")
    impatient = {"torch-data.timeout": "1s"}
    with local_cluster(0) as cluster, Client(cluster):
        with dask.config.set(impatient), pytest.raises(dtd.LaunchError, match="had none for 1 s"):
            dtd.launch(print)
        with worker(cluster.scheduler_address, python) as process:
            with pytest.raises(dtd.LaunchError, match=f"torch is not installed on .* for {python}"):
                dtd.launch(print)  # waits for the worker to arrive
            process.send_signal(signal.SIGSTOP)
            with dask.config.set(impatient), pytest.raises(dtd.LaunchError, match="frozen workers"):
                dtd.launch(print)
            with pytest.raises(dtd.LaunchError, match=r"timeout=0\.2 s"):
                dtd.launch(print, timeout=0.2)


def test_a_cluster_inside_this_process_is_refused(monkeypatch):
    monkeypatch.setattr(inproc.global_manager, "_ip", "127.0.0.1")  # or Dask looks for a route out
    with (
        local_cluster(0, processes=False, host=None) as cluster,
        Client(cluster),
        pytest.raises(ValueError, match="processes=True"),
    ):
        dtd.launch(print)


def test_ranks_get_the_configuration_and_keys_that_exist_only_in_memory(
    tmp_path, monkeypatch, capsys
):
    script = write(
        tmp_path / "connect.py",
        """
        import json, pathlib, dask, dask.array, distributed
        total = int(dask.array.ones(3).sum().compute())  # before there is a client
        with distributed.Client() as client:
            answer = client.submit(abs, -total).result()
            key = pathlib.Path(dask.config.get("distributed.comm.tls.client.key"))
            modes = [path.stat().st_mode & 0o777 for path in (key, key.parent)]
            names = ["torch-data.read-ahead", "array.chunk-size", "distributed.comm.retry.count"]
            config = [dask.config.get(name) for name in names]
            print(json.dumps([client.scheduler.address, answer, str(key), modes, config]))
        """,
    )
    monkeypatch.setenv("DASK_ARRAY__CHUNK_SIZE", "1MiB")
    workers = {"distributed.comm.retry.count": 7, "scheduler": "dask.distributed"}
    callers = {"torch-data.read-ahead": "7MiB", "array.chunk-size": "9MiB", "array.odd": object()}
    with dask.config.set(workers):
        cluster = local_cluster(1, security=Security.temporary(), protocol="tls")
    with cluster, Client(cluster), dask.config.set(callers):
        dtd.launch(script)
        output = capsys.readouterr().out.removeprefix("[rank 0]")
        address, answer, key, modes, config = json.loads(output)
        assert address == cluster.scheduler_address and address.startswith("tls://")
    assert answer == 3
    assert config == ["7MiB", "9MiB", 7]
    assert modes == [0o600, 0o700]
    assert not Path(key).parent.exists()
