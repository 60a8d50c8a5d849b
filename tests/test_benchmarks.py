import json
import re
import sys
import time

import numpy as np
import psutil
import pytest

from benchmarks import page, report, runner, tables, timing
from benchmarks.contenders import CONTENDERS
from benchmarks.report import FORMAT
from benchmarks.sections import PROGRAMS, SECTIONS
from benchmarks.workloads import WORKLOADS, WrongRows
from tests.support import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")

WORK = WORKLOADS["tabular"].scaled(0.001)


def results_of(sections, scale=1):
    return {"format": FORMAT, "scale": scale, "sections": sections, "programs": {}, "runs": {}}


def whole(name):
    return {trial: {"rows": 10, "rows_per_second": [1234.0]} for trial in SECTIONS[name].trials}


@pytest.mark.slow
def test_a_section_replaces_its_earlier_results_keeps_the_others_and_is_drawn(tmp_path):
    path = tmp_path / "results.json"
    earlier = {"tabular/tensor": {"rows": 5000, "rows_per_second": [1e-9, 1e-9]}}
    sections = {"tabular": earlier, "scaling": {"tabular/ours": earlier["tabular/tensor"]}}
    path.write_text(json.dumps(results_of(sections, 0.005)))

    options = ["--only", "loader", "by-hand", "--scale", 0.005, "--repeats", 2, "--json", path]
    run = run_python("-m", "benchmarks", "tabular", *options)

    results = json.loads(path.read_text())
    assert results["sections"]["scaling"] == sections["scaling"]
    trials = results["sections"]["tabular"]
    assert list(trials) == ["tabular/loader", "tabular/by-hand"]
    turns = [line.split()[-1] for line in run.stderr.splitlines() if "] tabular/" in line]
    assert turns == list(trials) * 3
    assert [figures["rows_checked"] for figures in trials.values()] == [5000, 5000]
    verdicts = report.verdicts(SECTIONS["tabular"], trials)
    assert [len(target["value"]) for target in verdicts] == [2] + [0] * 9
    assert "| dask-torch-data, DaskDataLoader | " in run.stdout

    run_python("-m", "benchmarks.chart", path, "--into", tmp_path)
    chart = (tmp_path / "benchmark.svg").read_text()
    assert "by hand" in chart
    assert "stock loader" not in chart


@pytest.mark.slow
def test_resuming_runs_only_what_is_missing_or_failed(tmp_path):
    path = tmp_path / "results.json"
    sections = {"tabular": whole("tabular"), "images": whole("images")}
    sections["images"]["images/loopback-1"] = {"failed": "it ended with status -9"}
    path.write_text(json.dumps(results_of(sections, 0.001) | {"programs": {"stitch": {}}}))

    options = ["--only", "loopback-1", "--scale", 0.001, "--repeats", 1, "--json", path, "--resume"]
    run_python("-m", "benchmarks", "tabular", "images", "stitch", "orders", *options)

    results = json.loads(path.read_text())
    assert list(results["runs"]) == ["images", "orders"]
    assert results["sections"]["tabular"] == sections["tabular"]
    assert results["sections"]["images"]["images/loopback-1"]["rows_per_second"]
    assert "| stateless, 10¹⁰ rows | " in page.block("orders", results)


def test_a_ratio_is_the_median_of_the_rounds():
    speeds = {"ours": [100, 400, 300], "ours-sockets": [50, 100], "tensor": [5, 10, 30]}
    trials = {f"tabular/{name}": {"rows_per_second": one} for name, one in speeds.items()}
    table = tables.table(report.verdicts(SECTIONS["tabular"], trials))
    assert "| 20 (10 to 40) | at least 15 | met |" in table
    assert "| 10 (10 to 10) | at least 15 | MISSED |" in table


def test_the_page_takes_its_tables_from_the_results_and_keeps_its_prose():
    text = "Before.\n<!-- scaling -->\nold\n<!-- end -->\n"
    text += "Between.\n<!-- zarr parquet -->\n<!-- end -->\n"
    results = results_of({name: whole(name) for name in ("scaling", "zarr", "parquet")})
    new = page.filled(text, results)
    assert "| 1M x 64 float32 in 100 chunks, batch 256 | stock loader, cache=False | 1,230 |" in new
    assert "| annbatch | " in new and "| Dask scan, Parquet | none | 1,230 |" in new
    assert new.startswith("Before.\n") and "\nBetween.\n" in new and "\nold\n" not in new
    assert page.filled(new, results) == new


def test_the_page_names_every_table_that_the_results_lack_and_writes_nothing(
    tmp_path, monkeypatch, capsys
):
    pages = {
        "first.md": ["scaling"],
        "second.md": ["zarr", "scaling", "stitch", "headline", "typo"],
    }
    texts = {
        tmp_path / file: "".join(f"<!-- {name} -->\nold\n<!-- end -->\n" for name in names)
        for file, names in pages.items()
    }
    for path, text in texts.items():
        path.write_text(text)
    sections = {"scaling": whole("scaling"), "zarr": whole("zarr")}
    del sections["zarr"]["store/annbatch"]  # as after --only
    (tmp_path / "results.json").write_text(json.dumps(results_of(sections)))
    monkeypatch.setattr(page, "PAGES", list(texts))
    monkeypatch.setattr(sys, "argv", ["page", str(tmp_path / "results.json")])
    with pytest.raises(SystemExit, match="2"):
        page.main()
    assert "lacks zarr, stitch, tabular, typo. " in capsys.readouterr().err
    assert {path: path.read_text() for path in texts} == texts


def test_the_summaries_list_only_losses_and_targets_that_are_not_met():
    results = results_of({name: whole(name) for name in SECTIONS})
    results["sections"]["disk-csr"]["cells/loader-anndata"]["rows_per_second"] = [617.0]
    targets = [tables.judged("good", 1.0, "under", 2), tables.judged("bad", 3.0, "under", 2)]
    results["programs"] = {name: {"tables": [], "targets": targets} for name in PROGRAMS}
    losses, missed = page.block("losses", results), page.block("missed", results)
    assert re.findall(r"\| (.*) \| (\S+x) \|", losses) == [
        ("a sparse AnnData store, against annbatch", "0.50x")
    ]
    assert "| bad | 3 | under 2 |" in missed and "good" not in missed
    assert "DaskDataLoader ÷ annbatch | 0.5 | at least 1 |" in missed
    assert "| not measured | " in missed


def test_the_pages_name_only_known_tables_and_each_once():
    places = re.findall(r"<!-- (.+) -->", "".join(path.read_text() for path in page.PAGES))
    assert set(places[1::2]) == {"end"}
    names = " ".join(places[::2]).split()
    assert len(names) == len(set(names)) and set(names) <= {*SECTIONS, *PROGRAMS, *page.SUMMARIES}


def test_every_section_names_known_workloads_and_contenders():
    trials = [trial.split("/") for section in SECTIONS.values() for trial in section.trials]
    assert {workload for workload, _ in trials} <= set(WORKLOADS)
    assert {contender for _, contender in trials} == set(CONTENDERS)


@pytest.mark.parametrize("name", SECTIONS)
def test_a_sections_targets_need_only_its_own_trials(name):
    asked = set()
    for target in SECTIONS[name].targets:
        target.value(lambda trial, figure: asked.add(trial) or 1)
    assert asked and asked <= set(SECTIONS[name].trials)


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


def test_a_turn_times_one_epoch_if_it_is_cut_short(tmp_path):
    numbers = []

    def epoch(number):
        numbers.append(number)
        return [(WORK.features(ids), ids) for ids in np.arange(WORK.rows).reshape(4, -1)]

    setting = timing.Setting(WORK, None, tmp_path, repeats=2, scale=1, cap=-1)
    figures = timing.measure(lambda: timing.Feed(epoch), setting)
    assert figures["capped"] and len(figures["rows_per_second"]) == 2
    assert numbers == [0, 1, 2, 3, 4]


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
