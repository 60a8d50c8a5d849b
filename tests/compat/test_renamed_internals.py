"""If a library renames something private that the package relies on, there is one warning."""

import json
import re

import pytest

from tests.support import run_python

pytestmark = pytest.mark.slow

BATCHES = [[list(range(start, start + 4)) for start in range(0, 40, 4)]] * 2


def run(scenario, *changes):
    return json.loads(
        run_python("-m", "tests.compat.renamed", scenario, *changes).stdout.splitlines()[-1]
    )


def changed(warning):
    return re.search("has changed (.*?), so", warning)[1].split(", ")


def test_renames_in_every_library():
    renames = {
        "accelerate": ["_iter_with_no_split", "iteration", "_PYTORCH_DATALOADER_KWARGS"],
        "lightning": [
            "DistributedSamplerWrapper",
            "_num_iter_calls",
            "epoch_progress",
            "_load_combined_loader_states",
        ],
    }
    changes = [f"{package}:{old}:new_{old}" for package in renames for old in renames[package]]
    result, (accelerate, lightning, loop) = run("everything", *changes)
    assert result == [BATCHES, [[0, 1, 2, 3]] * 6]
    assert changed(accelerate) == [
        "BatchSamplerShard._iter_with_no_split",
        "DataLoaderDispatcher.__iter__",
        "DataLoaderShard.__iter__",
        "prepare_data_loader",
        "skip_first_batches",
    ]
    assert changed(lightning) == [
        "DistributedSamplerWrapper.__iter__",
        "_FabricDataLoader.__iter__",
        "_FitLoop._load_combined_loader_states",
    ]
    assert changed(loop) == ["the training loop's epoch_progress"]
