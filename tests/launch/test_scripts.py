import io
import json
import os
import sys

import pytest

import dask_torch_data as dtd
from tests.launch.support import write
from tests.support import wait_until


def test_a_script_runs_as_python_would_run_it(client, tmp_path, monkeypatch, capsys):
    script = write(
        tmp_path / "my code" / "träin.py",
        """
        import json, os, sys
        print(json.dumps([__name__, __file__, sys.argv[1:], os.getcwd()]))
        print("careful", end="", file=sys.stderr)
        sys.exit(0)
        """,
    )
    monkeypatch.chdir(tmp_path)
    args = ["--name", "a b; $c", 3, tmp_path]
    assert dtd.launch("my code/träin.py", args=args) == [None, None]
    seen = json.dumps(["__main__", str(script), list(map(str, args)), str(tmp_path)])
    out, err = capsys.readouterr()
    assert sorted(out.splitlines()) == [f"[rank 0] {seen}", f"[rank 1] {seen}"]
    assert {"[rank 0] careful", "[rank 1] careful"} <= set(err.splitlines())


@pytest.mark.slow
def test_a_script_runs_on_a_host_that_lacks_it(client, tmp_path, capsys):
    write(tmp_path / "code" / "models" / "small.py", "def check(x):\n    raise ValueError(x)")
    script = write(
        tmp_path / "code" / "train.py",
        """
        import multiprocessing, os, shutil
        from models.small import check

        def child():
            print("spawned with", check.__module__)

        if __name__ == "__main__":
            if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
                shutil.rmtree(os.path.dirname(__file__))
                raise OSError("now the host lacks it")
            process = multiprocessing.get_context("spawn").Process(target=child)
            process.start()
            process.join()
            check("from the copy")
        """,
    )
    with pytest.raises(dtd.LaunchError, match=r"(?s)from the copy.*last of 2 attempts") as caught:
        dtd.launch(script, world_size=1, max_restarts=1)
    assert f'File "{tmp_path}/code/models/small.py", line 2' in caught.value.traceback
    out, err = capsys.readouterr()
    assert out == "[rank 0] spawned with models.small\n"
    assert "Restart 1 of 1: Rank 0" in err and "OSError: now the host lacks it" in err


@pytest.mark.slow
def test_output_arrives_while_the_rank_runs_and_none_is_lost(
    client, tmp_path, threads, monkeypatch
):
    script = write(
        tmp_path / "talk.py",
        """
        import os, sys, time
        print("waiting")
        while not os.path.exists(sys.argv[1]):
            time.sleep(0.02)
        for line in range(50_000):
            print(line)
        """,
    )
    monkeypatch.setattr(sys, "stdout", log := io.StringIO())
    done = threads.submit(dtd.launch, script, args=[tmp_path / "go"], world_size=1, timeout=100)
    wait_until(lambda: log.getvalue() == "[rank 0] waiting\n")
    (tmp_path / "go").touch()
    done.result()
    assert log.getvalue().splitlines()[1:] == [f"[rank 0] {line}" for line in range(50_000)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("os.kill(os.getpid(), 9)", "killed by SIGKILL. Its host may be out of memory"),
        ("os._exit(3)", "exited with code 3"),
        ("sys.exit('no such file')", "SystemExit: no such file"),
    ],
)
def test_every_way_to_fail_is_told(client, tmp_path, ending, message):
    text = f"import os, sys, time\nif os.environ['RANK'] == '1': {ending}\ntime.sleep(600)"
    with pytest.raises(dtd.LaunchError, match=message) as caught:
        dtd.launch(write(tmp_path / "fail.py", text))
    assert caught.value.rank == 1


@pytest.mark.slow
def test_a_dask_task_can_launch_on_its_own_thread(client, tmp_path):
    script = write(tmp_path / "nothing.py", "")
    assert client.submit(dtd.launch, os.fspath(script)).result(timeout=100) == [None, None]


@pytest.mark.slow
def test_a_ranks_orphans_are_reaped_while_it_runs(client, tmp_path):
    script = write(
        tmp_path / "orphan.py",
        """
        import subprocess, time, psutil
        orphan = int(subprocess.check_output("sleep 0.1 & echo $!", shell=True))
        while psutil.pid_exists(orphan):
            time.sleep(0.02)
        """,
    )
    assert dtd.launch(script, world_size=1, timeout=60) == [None]
