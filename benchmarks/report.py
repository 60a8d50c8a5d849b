"""Turns figures into Markdown tables, and judges them against the targets."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks.contenders import CONTENDERS
from benchmarks.sections import RELATIONS, Section
from benchmarks.workloads import WORKLOADS

Trials = dict[str, dict[str, Any]]

LEGEND = """\
Figures are medians over the timed epochs, with the least and the greatest in brackets. Epochs
of over four seconds are timed only twice. Before those, one epoch is checked value by value.
Bytes moved are all that crosses loopback, so not what comes from files or shared memory.
† Epochs, also the checked one, were cut short after a few seconds. The rate is that of a whole
epoch: the time to the first batch, and then every row at the pace seen. CPU and bytes include what
was read ahead and never delivered."""


def median(figure: Any) -> float:
    return statistics.median(figure) if isinstance(figure, list) else figure


def verdicts(section: Section, trials: Trials) -> list[dict[str, Any]]:
    """Judge each target whose figures were measured."""

    def look_up(trial: str, figure: str) -> float:
        if trials[trial][figure] is None:
            raise KeyError(figure)
        return median(trials[trial][figure])

    judged = []
    for label, compute, relation, bound in section.targets:
        try:
            value = compute(look_up)
        except KeyError:
            value, verdict = None, "not measured"
        else:
            met = relation and RELATIONS[relation](value, bound)
            verdict = "reported" if not relation else "met" if met else "MISSED"
        target = f"{relation} {bound:.3g}" if relation else ""
        judged.append({"measure": label, "value": value, "target": target, "verdict": verdict})
    return judged


def markdown(name: str, section: Section, trials: Trials, fresh: Iterable[str]) -> str:
    """Return a section's tables. Trials that are not ``fresh`` are marked as older."""
    present = [trial for trial in section.trials if trial in trials]
    workloads = {key: WORKLOADS[key] for key in (trial.split("/")[0] for trial in section.trials)}
    about = [f"{key}: {work.title}, batch {work.batch}." for key, work in workloads.items()]
    parts = [f"## {name}", " ".join([*about, section.note]).strip()]

    def label(trial: str) -> str:
        workload, contender = trial.split("/")
        figures = trials[trial]
        words = [f"{workload}:"] * (len(workloads) > 1) + [CONTENDERS[contender].label]
        words += [f"({figures['version']})"] if "version" in figures else []
        words += ["†"] * figures.get("capped", False) + ["(earlier run)"] * (trial not in fresh)
        return " ".join(words)

    for columns in section.tables:
        rows = []
        for trial in present:
            if columns.keys() & trials[trial].keys():
                figures = {"shuffle": CONTENDERS[trial.split("/")[1]].shuffle, **trials[trial]}
                rows.append([label(trial), *(_cell(figures.get(key)) for key in columns)])
        if rows:
            parts.append(_table(["contender", *columns.values()], rows))
    for trial in present:
        for outcome in trials[trial].keys() & {"skipped", "failed"}:
            parts.append(f"{label(trial)}: {outcome}: {trials[trial][outcome]}")
    judged = [list(map(_cell, row.values())) for row in verdicts(section, trials)]
    parts.append(_table(["measure", "value", "target", "verdict"], judged))
    return "\n\n".join(parts)


def _cell(figure: Any) -> str:
    if isinstance(figure, list):
        return f"{_cell(median(figure))} ({_cell(min(figure))} to {_cell(max(figure))})"
    if isinstance(figure, float):
        return f"{float(f'{figure:.3g}'):,.0f}" if figure >= 100 else f"{round(figure, 3):.3g}"
    return f"{figure:,}" if isinstance(figure, int) else figure or ""


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
