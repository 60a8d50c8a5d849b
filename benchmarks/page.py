"""Write the figures of docs/performance.md and the README from the suite's JSON file.

Each table lies between a comment that names it, and one that says "end". Its name is that of a
program, a summary, or one or more sections. Nothing is written unless the file has all of them.
"""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from benchmarks import report, tables
from benchmarks.cluster import ROOT
from benchmarks.contenders import OURS
from benchmarks.sections import PROGRAMS, RATE, SECTIONS
from benchmarks.tables import median

Results = dict[str, Any]

PAGES = [ROOT / "docs/performance.md", ROOT / "README.md"]
_PLACE = re.compile(r"<!-- (?!end )([\w -]+) -->\n.*?<!-- end -->", re.DOTALL)

# The case, its section, our trial, the one that is faster, and why.
_LOSSES = [
    (
        "images with no cache, against a `TensorDataset`",
        ("images", "images/loader-uncached", "images/tensor"),
        "Rows come from another process, and there is little Python to save.",
    ),
    (
        "small rows in 4,000 chunks with no cache, against indexing by hand",
        ("loop-many-chunks", "many-chunks/loader-uncached", "many-chunks/by-hand"),
        "Each chunk costs a worker some time in each fetch.",
    ),
    (
        "a `Subset` in the stock loader, against the whole dataset",
        ("samplers", "tabular/ours-subset", "tabular/ours"),
        "Torch looks each index up in a Python list. `ds.subset(split.indices)` does not.",
    ),
    (
        "decoding JPEGs, against loader workers on as many cores",
        ("jpeg-decoding", "jpeg/map-rows", "jpeg/files-workers"),
        "Each epoch starts later. In return, the trainer's CPU is nearly free.",
    ),
    (
        "local Zarr through two workers, against annbatch",
        ("disk-zarr", "store-fifth/loader-zarr", "store-fifth/annbatch"),
        "Each row is copied three times, and Dask's scheduler and tasks share the cores.",
    ),
    (
        "local Parquet through two workers, against LitData",
        ("disk-parquet", "store-fifth/loader-parquet", "store-fifth/litdata-store"),
        "LitData reads an uncompressed copy in its own format, with no cluster.",
    ),
    (
        "a sparse AnnData store, against annbatch",
        ("disk-csr", "cells/loader-anndata", "cells/annbatch-csr"),
        "AnnData copies each chunk, and the indices are widened to int64.",
    ),
    (
        "packed rows, against dense rows of that size",
        ("text-packed", "packed/pack", "packed-dense/loader"),
        "Each is put together from its documents and widened, where a dense row is one copy.",
    ),
]


class Lacking(Exception):
    """The results do not have a figure that a page shows."""


def _found(results: Results, name: str) -> Any:
    found = results["sections" if name in SECTIONS else "programs"].get(name)
    if found is None or (name in SECTIONS and set(SECTIONS[name].trials) - set(found)):
        raise Lacking(name)
    return found


def _speed(results: Results, section: str, trial: str, other: str | None = None) -> float:
    """Return a trial's speed, or its ratio to that of another."""
    values = report.by_round(
        lambda figure: figure(trial, RATE) / (figure(other, RATE) if other else 1),
        _found(results, section),
    )
    if not values:
        raise Lacking(section)
    return median(values)


def _headline(results: Results) -> str:
    corner = "Shuffled, on two cores that also run the cluster"
    ours = {
        "From the [cache on the trainer's host](docs/guides/cache.md)": "loader",
        "First epoch": "loader-first",
        "`cache=False`": "loader-uncached",
    }

    def row(title: str, data: str, other: str | None = None) -> tables.Row:
        def figure(name: str) -> Any:
            speed = _speed(results, data, f"{data}/{name}", other and f"{data}/{other}")
            return f"{speed:.1f}x" if other else speed

        return {corner: title, **{column: figure(name) for column, name in ours.items()}}

    return tables.table(
        [
            row("rows of 64 floats, a second", "tabular"),
            row("against indexing tensors in local RAM by hand", "tabular", "by-hand"),
            row("images of 150 kB, a second", "images"),
            row("against a `TensorDataset` in local RAM", "images", "tensor"),
        ]
    )


def _machine(results: Results) -> str:
    days = sorted({run["date"] for run in results["runs"].values()})
    return f"Measured on {' and '.join(days)}, with {results['machine']}."


def _losses(results: Results) -> str:
    return tables.markdown(
        [
            {"case": case, "speed": f"{ratio:.2f}x", "why": why}
            for case, trials, why in _LOSSES
            if (ratio := _speed(results, *trials)) < 1
        ]
    )


def _missed(results: Results) -> str:
    targets = [
        *(
            row
            for name in SECTIONS
            for row in report.verdicts(SECTIONS[name], _found(results, name))
        ),
        *(row for name in PROGRAMS for row in _found(results, name)["targets"]),
    ]
    missed = [
        row | {"value": row["verdict"] if row["value"] == [] else row["value"], "verdict": None}
        for row in targets
        if row["verdict"] != "met"
    ]
    count = f"{len(targets) - len(missed)} of the project's {len(targets)} targets are met."
    return f"{count} These are not:\n\n{tables.table(missed)}" if missed else count


SUMMARIES = {"headline": _headline, "machine": _machine, "losses": _losses, "missed": _missed}


def block(name: str, results: Results) -> str:
    if name in SUMMARIES:
        text = SUMMARIES[name](results)
    elif name not in PROGRAMS:
        text = report.markdown({one: _found(results, one) for one in name.split()}, brief=True)
    else:
        text = tables.markdown(*_found(results, name)["tables"])
    return f"<!-- {name} -->\n\n{text.replace(f'{OURS}, ', '')}\n\n<!-- end -->"


def filled(page: str, results: Results) -> str:
    """Return the page with every table renewed, or raise ``Lacking`` with all that is missing."""
    lacking: dict[str, None] = {}

    def fill(place: re.Match[str]) -> str:
        try:
            return block(place[1], results)
        except Lacking as error:
            lacking[error.args[0]] = None
            return ""

    page = _PLACE.sub(fill, page)
    if lacking:
        raise Lacking(*lacking)
    return page


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.page", description=__doc__)
    parser.add_argument("file", type=Path)
    file = parser.parse_args().file
    results = json.loads(file.read_text())
    if (results.get("format"), results.get("scale")) != (report.FORMAT, 1):
        parser.error(f"the page needs this suite's results at full scale, and {file} has others")
    try:
        texts = [filled(page.read_text(), results) for page in PAGES]
    except Lacking as error:
        parser.error(
            f"every table must come from one run, but {file} lacks {', '.join(error.args)}. "
            f"Nothing was written. Finish the run: python -m benchmarks --resume --json {file}"
        )
    for page, text in zip(PAGES, texts, strict=True):
        page.write_text(text)


if __name__ == "__main__":
    main()
