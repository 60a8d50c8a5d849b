import json
import sys

import numpy as np
import pytest

from benchmarks import timing
from benchmarks.workloads import WORKLOADS, WrongRows
from tests.support import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")

WORK = WORKLOADS["tabular"].scaled(0.001)


@pytest.mark.slow
def test_a_section_is_measured_beside_earlier_results_and_drawn(tmp_path):
    path = tmp_path / "results.json"
    earlier = {"tabular/tensor": {"rows": 5000, "rows_per_second": [1e-9, 1e-9]}}
    path.write_text(json.dumps({"format": 1, "scale": 0.005, "trials": earlier, "programs": {}}))

    options = ["--only", "ours", "--scale", 0.005, "--repeats", 2, "--json", path]
    printed = run_python("-m", "benchmarks", "tabular", *options).stdout

    results = json.loads(path.read_text())
    ours = results["trials"]["tabular/ours"]
    assert ours["rows_checked"] == 5000
    assert len(ours["rows_per_second"]) >= 2
    verdicts = [target["verdict"] for target in results["targets"]["tabular"]]
    assert verdicts[:2] == ["met", "not measured"]
    assert "| dask-torch-data | exact |" in printed
    assert "| TensorDataset in RAM (earlier run) |" in printed

    run_python("-m", "benchmarks.chart", path, "--into", tmp_path)
    assert "TensorDataset in RAM" in (tmp_path / "benchmark.svg").read_text()


def measure(spoil, folder):
    batches = [(WORK.features(ids), ids) for ids in np.arange(WORK.rows).reshape(4, -1)]
    spoil(batches)
    setting = timing.Setting(WORK, None, folder, repeats=1, scale=0)
    return timing.measure(lambda: timing.Feed(lambda epoch: batches), setting)


def change_a_value(batches):
    batches[3][0][-1, -1] += 1


def swap_two_labels(batches):
    batches[1][1][[0, 1]] = batches[1][1][[1, 0]]


def repeat_a_batch(batches):
    batches[2] = batches[0]


def test_right_rows_pass(tmp_path):
    assert measure(lambda batches: None, tmp_path)["rows_checked"] == WORK.rows


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (change_a_value, "not those of its labels"),
        (swap_two_labels, "not those of its labels"),
        (repeat_a_batch, "250 rows were repeated"),
        (list.pop, "750 rows, not 1000"),
    ],
)
def test_wrong_rows_are_caught(spoil, message, tmp_path):
    with pytest.raises(WrongRows, match=message):
        measure(spoil, tmp_path)
