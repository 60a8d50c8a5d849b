"""Draw the README's chart and the shuffle-quality plot from the suite's JSON file."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from benchmarks.cluster import ROOT
from benchmarks.contenders import CONTENDERS
from benchmarks.report import Trials
from benchmarks.tables import median
from benchmarks.workloads import WORKLOADS

# Middle tones on no background, which read on white and on black.
INK, BLUE, GREY, ORANGE = "#768390", "#2f81f7", "#9aa4af", "#db6d28"
STYLE: Any = {
    "axes.edgecolor": INK,
    "axes.labelcolor": INK,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 11,
    "savefig.transparent": True,
    "svg.hashsalt": "benchmarks",
    "text.color": INK,
    "xtick.color": INK,
    "ytick.color": INK,
}
# Each is shown with or without loader workers, whichever was faster.
SHOWN = [
    "loader",
    "loader-first",
    "loader-uncached",
    "loader-sockets",
    "ours",
    "by-hand",
    "tensor",
    "memmap",
    "huggingface",
    "litdata",
    "ray-exact",
    "ray-buffer",
    "compute",
]


def speeds(sections: dict[str, Trials]) -> Figure | None:
    trials = {
        trial: figures
        for name in ("tabular", "images", "loader-workers")
        for trial, figures in sections.get(name, {}).items()
    }
    panels = {workload: _rates(trials, workload) for workload in ("tabular", "images")}
    panels = {workload: rates for workload, rates in panels.items() if rates}
    if not panels:
        return None
    figure = Figure(
        (9, 0.4 + sum(0.6 + 0.25 * len(rates) for rates in panels.values())), layout="constrained"
    )
    all_axes = figure.subplots(len(panels), squeeze=False).ravel()
    for axes, (workload, rates) in zip(all_axes, panels.items(), strict=True):
        names = sorted(rates, key=rates.__getitem__)
        bars = axes.barh(
            [CONTENDERS[name].label for name in names],
            [rates[name] for name in names],
            color=[BLUE if name.startswith(("ours", "loader")) else GREY for name in names],
        )
        axes.bar_label(bars, fmt=lambda rate: f"{float(f'{rate:.3g}'):,.0f}", padding=4)
        axes.set_title(
            f"{WORKLOADS[workload].title}, batch {WORKLOADS[workload].batch}", loc="left"
        )
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.margins(x=0.3)
    all_axes[-1].set_xlabel("shuffled rows a second")
    return figure


def _rates(trials: Trials, workload: str) -> dict[str, float]:
    rates: dict[str, float] = {}
    for name in SHOWN:
        for trial in (f"{workload}/{name}", f"{workload}/{name}-workers"):
            if measured := trials.get(trial, {}).get("rows_per_second"):
                rates[name] = max(rates.get(name, 0), median(measured))
    return rates


def quality(sections: dict[str, Trials]) -> Figure | None:
    trials = sections.get("quality", {})
    looks = {"order-exact": (GREY, "-"), "order-block": (BLUE, "--"), "order-none": (ORANGE, ":")}
    runs = {name: trials.get(f"sorted/{name}", {}) for name in looks}
    if not all("curve" in run for run in runs.values()):
        return None
    figure = Figure((8, 4), layout="constrained")
    axes = figure.subplots()
    for name, run in runs.items():
        color, dashes = looks[name]
        label = f"{CONTENDERS[name].label}: {median(run['accuracy']):.1f}%"
        axes.plot(run["epochs"], run["curve"], dashes, color=color, linewidth=2.5, label=label)
    axes.set(xlabel="epochs", ylabel="held-out accuracy, %", xlim=0, ylim=(0, 100))
    axes.set_title("Training on data that is sorted by label", loc="left")
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=10)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.chart", description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--into", type=Path, default=ROOT / "docs", help="default: docs")
    arguments = parser.parse_args()
    results = json.loads(arguments.file.read_text())
    if results["scale"] != 1:
        print(
            f"These figures are for --scale {results['scale']}, unlike the titles.", file=sys.stderr
        )
    with mpl.rc_context(STYLE):
        for name, draw in {"benchmark.svg": speeds, "shuffle-quality.svg": quality}.items():
            if figure := draw(results["sections"]):
                figure.savefig(arguments.into / name, metadata={"Date": None})
                print(f"Wrote {arguments.into / name}.")
            else:
                print(f"Left {name} alone: {arguments.file} lacks its figures.", file=sys.stderr)


if __name__ == "__main__":
    main()
