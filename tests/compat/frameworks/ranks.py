"""Runs many scenarios in one torchrun job, since importing a framework takes seconds."""

import contextlib
import io
import json
import os
import runpy
import sys
import warnings
from pathlib import Path
from unittest import mock

ROWS, BATCH = 480, 4
STEPS = ROWS // BATCH // 2
EXAMPLES = Path(__file__).parents[3] / "examples"


def run(scenarios):
    """Record what each scenario returns, warns of or refuses, in the folder given as argument."""
    folder, outcomes = Path(sys.argv[1]), {}
    for name, scenario in scenarios.items():
        with warnings.catch_warnings(record=True) as warned:
            try:
                outcome = {"result": scenario(folder / name)}
            except ValueError as error:
                outcome = {"refusal": str(error)}
        outcomes[name] = {**outcome, "warnings": [str(one.message) for one in warned]}
    (folder / f"rank-{os.environ['RANK']}.json").write_text(json.dumps(outcomes))


def example(name, *args):
    """Run an example as a script, and return what it printed."""
    with (
        mock.patch("sys.argv", [name, *map(str, args)]),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return printed.getvalue()


def example_in_the_group(name, *args):
    """Like `example`, but leave the process group as it is, since the next scenario needs it."""
    ignored = dict.fromkeys(["init_process_group", "destroy_process_group"], mock.DEFAULT)
    with mock.patch.multiple("torch.distributed", **ignored):
        return example(name, *args)
