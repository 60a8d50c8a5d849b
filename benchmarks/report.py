"""Turns figures into Markdown tables, and judges them against the targets."""

import contextlib
import functools
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from benchmarks.contenders import CONTENDERS
from benchmarks.sections import RATE, RELATIONS, Median, Section
from benchmarks.workloads import WORKLOADS

Trials = dict[str, dict[str, Any]]

_MINOR = ("cold_first_ms", "first_ms", "bytes_moved")

LEGEND = """\
Contenders take turns, and the others are stopped meanwhile. The first turn is one epoch, which is
checked value by value. Each later one times two or more epochs, and slow contenders take fewer.
Figures, also ratios, are medians over the rounds, with the least and the greatest in brackets.
Bytes moved are all that crosses loopback, so not what comes from files or shared memory.
† Epochs, also the checked one, were cut short after a few seconds. The rate is that of a whole
epoch: the time to the first batch, and then every row at the pace seen. CPU and bytes include what
was read ahead and never delivered."""


def median(figure: Any) -> float:
    return statistics.median(figure) if isinstance(figure, list) else figure


def by_round(compute: Callable[[Median], float], trials: Trials) -> list[float]:
    """Return a measure's value in each round in which all of its trials were timed."""

    def look_up(number: int, trial: str, figure: str) -> float:
        found = trials[trial][figure]
        if found is None:
            raise KeyError(figure)
        if figure == RATE:
            timed.add(trial)
            return found[number]
        return median(found)

    timed: set[str] = set()
    values: list[float] = []
    with contextlib.suppress(KeyError, IndexError):
        while timed or not values:
            values.append(compute(functools.partial(look_up, len(values))))
    return values


def verdicts(section: Section, trials: Trials) -> list[dict[str, Any]]:
    """Judge each target whose figures were measured."""
    judged = []
    for label, compute, relation, bound, over_sockets in section.targets:
        values = by_round(compute, trials)
        row = {"measure": label, "value": values}
        if over_sockets:
            row["sockets only"] = by_round(over_sockets, trials)
        row["target"] = f"{relation} {bound:.3g}" if relation else ""
        if values and relation:
            row["verdict"] = "met" if RELATIONS[relation](median(values), bound) else "MISSED"
        else:
            row["verdict"] = "reported" if values else "not measured"
        judged.append(row)
    return judged


def markdown(name: str, section: Section, trials: Trials, brief: bool = False) -> str:
    """Return a section's tables. If ``brief``, they have no heading, and only the main columns."""
    present = [trial for trial in section.trials if trial in trials]
    workloads = {key: WORKLOADS[key] for key in (trial.split("/")[0] for trial in section.trials)}
    about = [f"{key}: {work.title}, batch {work.batch}." for key, work in workloads.items()]
    parts = [f"## {name}", " ".join([*about, section.note]).strip()][brief:]

    def label(trial: str) -> str:
        workload, contender = trial.split("/")
        figures = trials[trial]
        words = [f"{workload}:"] * (len(workloads) > 1) + [CONTENDERS[contender].label]
        words += [f"({figures['version']})"] if "version" in figures else []
        words += ["†"] * figures.get("capped", False)
        return " ".join(words)

    for table in section.tables:
        rows, minor = [], _MINOR if brief and RATE in table else ()
        columns = {key: title for key, title in table.items() if key not in minor}
        for trial in present:
            if columns.keys() & trials[trial].keys():
                figures = {"shuffle": CONTENDERS[trial.split("/")[1]].shuffle, **trials[trial]}
                rows.append([label(trial), *(_cell(figures.get(key)) for key in columns)])
        if rows:
            parts.append(_table(["contender", *columns.values()], rows))
    for trial in present:
        for outcome in trials[trial].keys() & {"skipped", "failed"}:
            parts.append(f"{label(trial)}: {outcome}: {trials[trial][outcome]}")
    judged = verdicts(section, trials)
    parts.append(_table(list(judged[0]), [list(map(_cell, row.values())) for row in judged]))
    return "\n\n".join(parts)


def _cell(figure: Any) -> str:
    if isinstance(figure, list):
        if len(figure) < 2:
            return "".join(map(_cell, figure))
        return f"{_cell(median(figure))} ({_cell(min(figure))} to {_cell(max(figure))})"
    if isinstance(figure, float):
        return f"{float(f'{figure:.3g}'):,.0f}" if figure >= 100 else f"{round(figure, 3):.3g}"
    return f"{figure:,}" if isinstance(figure, int) else figure or ""


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
