"""Turns a section's figures into tables, and judges them against its targets."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks import tables
from benchmarks.contenders import CONTENDERS
from benchmarks.sections import RATE, SECTIONS, SPEED, Median, Section
from benchmarks.tables import Row, median
from benchmarks.workloads import WORKLOADS

Trials = dict[str, dict[str, Any]]

FORMAT = 3  # of the JSON file
LEGEND = """\
Figures, also ratios, are medians over the rounds, with the least and the greatest in brackets.
† marks epochs that were cut short and projected. docs/performance.md has the method."""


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


def verdicts(section: Section, trials: Trials) -> list[Row]:
    return [
        tables.judged(label, by_round(compute, trials), relation, bound)
        for label, compute, relation, bound in section.targets
    ]


def markdown(sections: dict[str, Trials], brief: bool = False) -> str:
    """Return these sections' figures together. If ``brief``, they have fewer columns and ranges."""
    each = [_tables(SECTIONS[name], trials, brief) for name, trials in sections.items()]
    joined = [list(itertools.chain(*parts)) for parts in itertools.zip_longest(*each, fillvalue=[])]
    # What all rows have in common is said once, above them.
    about = []
    for title, sentence in ("data", "{}."), ("shuffle", "Shuffle: {}."):
        if len(values := {row[title] for row in joined[0] if row.get(title)}) == 1:
            about += [sentence.format(value) for value in values - {"exact"}]
            for row in itertools.chain(*joined):
                row.pop(title, None)
    outcomes = [
        f"{trial} {outcome}: {figures[outcome]}"
        for trials in sections.values()
        for trial, figures in trials.items()
        for outcome in figures.keys() & {"skipped", "failed"}
    ]
    return "\n\n".join(filter(None, [" ".join(about), tables.markdown(*joined), *outcomes]))


def _tables(section: Section, trials: Trials, brief: bool) -> list[list[Row]]:
    def shown(trial: str, key: str) -> Any:
        figure = trials[trial].get(key)
        if key == "shuffle":
            return CONTENDERS[trial.split("/")[1]].shuffle
        if brief and key in SPEED and key != RATE:
            return None if key in section.minor else median(figure)
        return figure

    def rows(columns: dict[str, str]) -> Iterator[Row]:
        present = [one for one in section.trials if columns.keys() & trials.get(one, {}).keys()]
        for workload in dict.fromkeys(trial.split("/")[0] for trial in present):
            data = f"{WORKLOADS[workload].title}, batch {WORKLOADS[workload].batch}"
            for trial in present:
                if trial.startswith(f"{workload}/"):
                    figures = {title: shown(trial, key) for key, title in columns.items()}
                    yield {"data": data, "contender": _label(trial, trials[trial]), **figures}
                    data = ""

    return [list(rows(columns)) for columns in section.tables]


def _label(trial: str, figures: dict[str, Any]) -> str:
    words = [CONTENDERS[trial.split("/")[1]].label]
    words += [f"({figures['version']})"] if "version" in figures else []
    words += ["†"] * figures.get("capped", False)
    return " ".join(words)
