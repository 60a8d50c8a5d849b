"""Figures as Markdown tables, and the command line of the benchmarks that are programs."""

import argparse
import json
import operator
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypedDict

Row = dict[str, Any]  # a figure under each column's title; a list has one for each round

RELATIONS = {
    "at least": operator.ge,
    "over": operator.gt,
    "at most": operator.le,
    "under": operator.lt,
}


class Findings(TypedDict):
    tables: list[list[Row]]
    targets: list[Row]


def median(figure: Any) -> float:
    return statistics.median(figure) if isinstance(figure, list) else figure


def judged(measure: str, value: Any, relation: str, bound: float) -> Row:
    verdict = "not measured"
    if value != []:
        verdict = "met" if RELATIONS[relation](median(value), bound) else "MISSED"
    target = f"{relation} {cell(float(bound))}"
    return {"measure": measure, "value": value, "target": target, "verdict": verdict}


def cell(figure: Any) -> str:
    if isinstance(figure, list):
        if len(figure) < 2:
            return "".join(map(cell, figure))
        return f"{cell(median(figure))} ({cell(min(figure))} to {cell(max(figure))})"
    if isinstance(figure, float):
        return f"{float(f'{figure:.3g}'):,.0f}" if figure >= 100 else f"{round(figure, 3):.3g}"
    return f"{figure:,}" if isinstance(figure, int) else figure or ""


def table(rows: list[Row]) -> str:
    """Return the rows without the columns that are empty in all of them."""
    every = dict.fromkeys(title for row in rows for title in row)
    titles = [title for title in every if any(cell(row.get(title)) for row in rows)]
    lines = [titles, ["---"] * len(titles), *([cell(row.get(t)) for t in titles] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def markdown(*tables: list[Row]) -> str:
    return "\n\n".join(table(rows) for rows in tables if rows)


def program(run: Callable[[float], Findings], description: str | None) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the sizes")
    parser.add_argument("--json", type=Path, help="takes the figures")
    arguments = parser.parse_args()
    findings = run(arguments.scale)
    print(markdown(*findings["tables"], findings["targets"]), end="\n\n")
    if arguments.json:
        arguments.json.write_text(json.dumps(findings))
