import json
import re
import sys
import time

import numpy as np
import psutil
import pytest

from benchmarks import page, report, runner, timing
from benchmarks.__main__ import PROGRAMS
from benchmarks.contenders import CONTENDERS
from benchmarks.sections import SECTIONS
from benchmarks.workloads import WORKLOADS, WrongRows
from tests.support import ROOT, run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")

WORK = WORKLOADS["tabular"].scaled(0.001)


@pytest.mark.slow
def test_a_section_replaces_its_earlier_results_keeps_the_others_and_is_drawn(tmp_path):
    path = tmp_path / "results.json"
    earlier = {"tabular/tensor": {"rows": 5000, "rows_per_second": [1e-9, 1e-9]}}
    sections = {"loop-tabular": earlier, "scaling": {"tabular/ours": earlier["tabular/tensor"]}}
    results = {"format": 2, "scale": 0.005, "sections": sections, "targets": {}, "programs": {}}
    path.write_text(json.dumps(results))

    options = ["--only", "loader", "by-hand", "--scale", 0.005, "--repeats", 2, "--json", path]
    run = run_python("-m", "benchmarks", "loop-tabular", *options)

    results = json.loads(path.read_text())
    assert results["sections"]["scaling"] == sections["scaling"]
    trials = results["sections"]["loop-tabular"]
    assert list(trials) == ["tabular/loader", "tabular/by-hand"]
    turns = [line.split()[-1] for line in run.stderr.splitlines() if "] tabular/" in line]
    assert turns == list(trials) * 3
    assert [figures["rows_checked"] for figures in trials.values()] == [5000, 5000]
    assert [len(target["value"]) for target in results["targets"]["loop-tabular"]] == [2] + [0] * 7
    assert "| dask-torch-data, DaskDataLoader | exact |" in run.stdout

    run_python("-m", "benchmarks.chart", path, "--into", tmp_path)
    chart = (tmp_path / "benchmark.svg").read_text()
    assert "by hand" in chart
    assert "stock loader" not in chart


def test_a_ratio_is_the_median_of_the_rounds_and_has_its_figure_over_sockets():
    speeds = {"ours": [100, 400, 300], "ours-sockets": [50, 200], "tensor": [5, 10, 30]}
    trials = {f"tabular/{name}": {"rows_per_second": one} for name, one in speeds.items()}
    table = report.markdown("", SECTIONS["loop-stock"], trials)
    assert "| 20 (10 to 40) | 15 (10 to 20) | at least 15 | met |" in table


def test_the_page_takes_the_tables_that_were_measured_and_keeps_the_others():
    text = "<!-- loop-stock -->\nold\n<!-- end -->\nProse.\n<!-- zarr -->\nkept\n<!-- end -->"
    trials = {"tabular/ours": {"rows_per_second": [1234.0]}}
    new = page.filled(text, {"sections": {"loop-stock": trials}, "programs": {}})
    assert "| stock loader | exact | 1,230 |" in new and "\nold\n" not in new
    assert new.endswith(text[text.index("<!-- end") :])
    places = re.findall(r"<!-- (\S+) -->", (ROOT / "docs/performance.md").read_text())
    assert {"end"} < set(places) <= {"end", *SECTIONS, *PROGRAMS}


def test_every_section_names_known_workloads_and_contenders():
    trials = [trial.split("/") for section in SECTIONS.values() for trial in section.trials]
    assert {workload for workload, _ in trials} <= set(WORKLOADS)
    assert {contender for _, contender in trials} == set(CONTENDERS)


@pytest.mark.slow
def test_only_the_contender_whose_turn_it_is_runs(tmp_path, monkeypatch):
    take_turn, others, running = runner._Trial.take_turn, psutil.Process().children(), []

    def look_and_take_turn(trial):
        children = [child for child in psutil.Process().children() if child not in others]
        deadline = time.monotonic() + 10  # a signal takes a moment to arrive
        while time.monotonic() < deadline:
            if not (
                awake := [one for one in children if one.status() not in ("stopped", "zombie")]
            ):
                break
        running.append(awake)
        take_turn(trial)

    monkeypatch.setattr(runner._Trial, "take_turn", look_and_take_turn)
    monkeypatch.setattr(runner, "_LONG_TIMEOUTS", {})
    names = ["store-tenth/decode", "tabular/loopback-1"]
    figures = runner.Runner(tmp_path, tmp_path, repeats=1, scale=0.02).run(names)
    assert running == [[]] * 4
    assert figures["store-tenth/decode"]["rows_checked"] == 2621


def test_a_turn_times_two_epochs_after_one_that_is_not_timed(tmp_path):
    events = []

    def epoch(number):
        events.append(number)
        return [(WORK.features(np.arange(WORK.rows)), np.arange(WORK.rows))]

    setting = timing.Setting(
        WORK, None, tmp_path, 2, 0, wait_for_turn=lambda: events.append("wait")
    )
    assert len(timing.measure(lambda: timing.Feed(epoch), setting)["rows_per_second"]) == 2
    assert events == [0, "wait", 1, 2, 3, "wait", 4, 5, 6]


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


@pytest.mark.slow
def test_the_gpus_comparison_says_when_there_is_none_and_runs_on_the_cpu():
    refused = run_python("-m", "benchmarks.gpu", "--check", check=False)
    assert refused.returncode == 1 and refused.stderr.startswith("This needs a GPU, but torch")
    options = ["--device=cpu", "--scale=0.002", "--rounds=1"]
    lines = run_python("-m", "benchmarks.gpu", "tabular", *options).stdout.splitlines()
    assert len(lines) == 7 and "| DaskDataLoader(device=) | " in lines[-1]
