"""The commands as a shell runs them, through Dask's entry point."""

import contextlib
import os
import pty
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import dask_torch_data as dtd
from dask_torch_data._cli import main
from tests.cli.conftest import Shell
from tests.support import free_port, run_python


def test_loading_the_entry_point_imports_nothing_heavy():
    code = """
import sys
from importlib.metadata import entry_points
assert entry_points(group="dask_cli")["torch-data"].load().name == "torch-data"
print(sorted({"torch", "numpy", "pandas", "dask", "distributed"} & set(sys.modules)))
"""
    assert run_python("-c", code).stdout == "[]\n"


@pytest.mark.slow
def test_names_are_managed_without_torch(shell, tmp_path):
    pd.DataFrame({"a": [[1, 2], [3, 4]]}).to_parquet(path := str(tmp_path / "t.parquet"))
    code = f"""
import sys
sys.modules["torch"] = None
from dask_torch_data._cli import main
for line in (["publish", "t", {path!r}], ["publish", "recipe", {path!r}, "--no-persist"],
             ["list"], ["describe", "t"], ["check", "t", "--seconds=0"], ["unpublish", "t"]):
    main(line, standalone_mode=False)
"""
    done = run_python("-c", code, env={"DASK_SCHEDULER_ADDRESS": shell.client.scheduler.address})
    assert done.stdout.endswith("Unpublished 't'\n")
    assert done.stderr == ""  # no progress bar in a log
    with dtd.DaskDataset("recipe") as dataset:  # it outlives the command, and lists stay lists
        assert dataset[1][0]["a"].tolist() == [3, 4]


@pytest.mark.slow
def test_a_terminal_shows_progress(shell, tmp_path):
    np.save(tmp_path / "x.npy", np.arange(100))
    name, address = "a long name " * 10, shell.client.scheduler.address
    command = [sys.executable, "-m", "dask", "torch-data", "publish", name, tmp_path / "x.npy"]
    screen, terminal = pty.openpty()
    options = ["--chunk-rows=10", "--scheduler", address]
    subprocess.run([*command, *options], stderr=terminal, check=True, timeout=100)
    os.close(terminal)
    shown = b""
    with open(screen, "rb", buffering=0) as file, contextlib.suppress(OSError):
        while piece := file.read(4096):
            shown += piece
    first, *_, last = shown.decode().strip().split("\r")
    assert first.endswith(" ]  0/10 chunks") and last.endswith("#] 10/10 chunks")
    assert len(last) < 80
    assert dtd.named_array(name).sum().compute() == 4950


@pytest.mark.slow
def test_an_absent_scheduler_is_one_line():
    address = f"tcp://127.0.0.1:{free_port()}"
    env = {"DASK_TORCH_DATA__CONNECT_TIMEOUT": "0.2s"}
    done = run_python(
        "-m", "dask", "torch-data", "list", "--scheduler", address, env=env, check=False
    )
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and line.startswith(
        f"Error: Cannot reach a Dask scheduler at {address}"
    )


def test_with_no_cluster_the_error_names_the_option():
    result = CliRunner().invoke(main, ["list"])
    assert result.exit_code == 1 and "Pass --scheduler" in result.stderr


@pytest.mark.parametrize("command", main.commands)
def test_every_option_has_help(command):
    assert CliRunner().invoke(main, [command, "--help"]).exit_code == 0
    assert all(one.help for one in main.commands[command].params if one.opts[0].startswith("-"))


def test_run_hands_everything_after_the_script_to_it(client, tmp_path):
    (script := tmp_path / "my train.py").write_text(
        "import os, sys\n"
        "print(os.environ['WORLD_SIZE'], sys.argv[1:])\n"
        "if sys.argv[1] == 'fail' and os.environ['RANK'] == '1':\n"
        "    raise KeyError('boom')\n"
    )
    shell, args = Shell(client), ["--help", "--world-size", "a b", "--", "$HOME"]
    printed = shell("run", "--world-size=3", script, *args).stdout
    assert sorted(printed.splitlines()) == [f"[rank {rank}] 3 {args}" for rank in range(3)]

    failed = shell.run("run", script, "fail")
    *traceback, line = failed.stderr.splitlines()
    assert failed.exit_code == 1 and line.startswith("Error: Rank 1 ") and line.endswith("'boom'")
    assert "    raise KeyError('boom')" in traceback
    assert shell.error("run", tmp_path / "absent.py").endswith("Correct the path.")
