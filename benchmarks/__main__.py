"""Measure this package beside what people would use instead, on Linux.

Tables go to standard output as Markdown, and progress to standard error. The exit status is 1 if
a contender failed or delivered a wrong row. A missed target is only reported.
"""

import argparse
import datetime
import importlib.metadata
import json
import os
import platform
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import isolation, report, tables
from benchmarks.contenders import CONTENDERS
from benchmarks.report import FORMAT
from benchmarks.runner import Runner
from benchmarks.sections import PROGRAMS, SECTIONS

GROUPS = {
    group: [name for name in SECTIONS if name.startswith(f"{group}-")]
    for group in ("loop", "disk", "jpeg")
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add, names = parser.add_argument, [*SECTIONS, *PROGRAMS]
    add(
        "sections",
        nargs="*",
        metavar="SECTION",
        help=f"default all: {', '.join(names)}; loop, disk or jpeg is all that begin so",
    )
    add("--scale", type=float, default=1.0, help="multiplies the number of rows")
    add("--repeats", type=int, default=3, help="rounds of timed epochs: fewer if they are long")
    add("--only", nargs="+", choices=CONTENDERS, metavar="CONTENDER", help="any of %(choices)s")
    add("--data", type=Path, help="keeps the data sets' files, about 27 GB, for later runs")
    add(
        "--json", type=Path, help="takes the figures, and keeps the sections that are not run again"
    )
    add("--resume", action="store_true", help="skips the sections that --json has whole")
    arguments = parser.parse_args()
    if arguments.resume and not arguments.json:
        parser.error("--resume continues the run that a file holds: name it with --json")
    arguments.sections = [one for name in arguments.sections for one in GROUPS.get(name, [name])]
    if unknown := [name for name in arguments.sections if name not in names]:
        parser.error(f"there is no section {unknown[0]!r}: choose from {', '.join(names)}")
    if not (arguments.scale > 0 and arguments.repeats > 0):
        parser.error(
            f"--scale {arguments.scale} and --repeats {arguments.repeats} must be positive"
        )
    arguments.sections = arguments.sections or (list(SECTIONS) if arguments.only else names)
    return arguments


def earlier_results(path: Path | None, scale: float) -> dict[str, Any]:
    if not (path and path.exists()):
        return {"format": FORMAT, "scale": scale, "sections": {}, "programs": {}, "runs": {}}
    results = json.loads(path.read_text())
    if (results.get("format"), results.get("scale")) != (FORMAT, scale):
        sys.exit(
            f"{path} does not hold this suite's results at --scale {scale}. Name another file."
        )
    return results


def is_whole(name: str, results: dict[str, Any]) -> bool:
    if name in PROGRAMS:
        return name in results["programs"]
    trials = results["sections"].get(name, {})
    return all(one in trials and "failed" not in trials[one] for one in SECTIONS[name].trials)


def save(results: dict[str, Any], path: Path) -> None:
    """Replace the file in one step, so that an interruption loses nothing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps(results, indent=1))
    partial.replace(path)


def measure(name: str, runner: Runner, only: list[str] | None, results: dict[str, Any]) -> bool:
    """Print a section or a program, put it in the results, and return whether nothing failed."""
    print(f"## {name}\n", flush=True)
    if name in PROGRAMS:
        results["programs"].pop(name, None)
        if findings := runner.run_program(name):
            results["programs"][name] = findings
        return findings is not None
    section = SECTIONS[name]
    results["sections"][name] = trials = runner.run(chosen(name, only))
    verdicts = tables.markdown(report.verdicts(section, trials))
    print(report.markdown({name: trials}), verdicts, sep="\n\n", end="\n\n", flush=True)
    return not any("failed" in figures for figures in trials.values())


def chosen(name: str, only: list[str] | None) -> list[str]:
    return [trial for trial in SECTIONS[name].trials if trial.split("/")[1] in (only or CONTENDERS)]


def describe_machine() -> str:
    packages = ("torch", "dask", "numpy")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    cores = f"{os.cpu_count()} {platform.machine()} cores"
    return f"{cores}, Python {platform.python_version()}, {versions}"


def main() -> int:
    arguments = parse_arguments()
    isolation.enter()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the clusters are ended too
    results = earlier_results(arguments.json, arguments.scale)
    results["machine"] = describe_machine()
    failed = []
    names = [
        name
        for name in arguments.sections
        if (name in PROGRAMS or chosen(name, arguments.only))
        and not (arguments.resume and is_whole(name, results))
    ]
    print(f"# Benchmarks\n\n{results['machine']}.\n\n{report.LEGEND}\n")
    if arguments.scale != 1:
        print(
            f"The data has {arguments.scale} times the rows named, and targets assume them all.\n"
        )
    if not isolation.is_isolated():
        print("No network namespace could be made: bytes moved include other programs' traffic.\n")
    with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
        data = (arguments.data or Path(scratch, "data")).resolve()
        data.mkdir(parents=True, exist_ok=True)
        runner = Runner(data, Path(scratch), arguments.repeats, arguments.scale)
        for name in names:
            start = time.monotonic()
            if not measure(name, runner, arguments.only, results):
                failed.append(name)
            seconds = round(time.monotonic() - start)
            print(f"[{seconds:4} s] all of {name}", file=sys.stderr)
            results["runs"][name] = {"date": str(datetime.date.today()), "seconds": seconds}
            if arguments.json:
                save(results, arguments.json)
    if failed:
        print(f"Something failed in {', '.join(failed)}.", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
