"""Measure this package beside what people would use instead, on Linux.

Tables go to standard output as Markdown, and progress to standard error. The exit status is 1 if
a contender failed or delivered a wrong row. A missed target is only reported.
"""

import argparse
import importlib.metadata
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import isolation, report
from benchmarks.cluster import ROOT
from benchmarks.contenders import CONTENDERS
from benchmarks.runner import Runner
from benchmarks.sections import SECTIONS

PROGRAMS = ["orders", "embedding"]  # these print their own tables, at one size


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add, names = parser.add_argument, [*SECTIONS, *PROGRAMS]
    add("sections", nargs="*", metavar="SECTION", help=f"default all: {', '.join(names)}")
    add("--scale", type=float, default=1.0, help="multiplies the number of rows")
    add("--repeats", type=int, default=3, help="timed epochs: more if short, two if long")
    add("--only", nargs="+", choices=CONTENDERS, metavar="CONTENDER", help="any of %(choices)s")
    add("--data", type=Path, help="keeps the data sets' files, about 22 GB, for later runs")
    add("--json", type=Path, help="takes the figures, and keeps those that are not measured again")
    arguments = parser.parse_args()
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
        return {"format": 1, "scale": scale, "trials": {}, "targets": {}, "programs": {}}
    results = json.loads(path.read_text())
    if (results.get("format"), results.get("scale")) != (1, scale):
        sys.exit(f"{path} does not hold results at --scale {scale}. Name another file.")
    return results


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
    trials, fresh, failed = results["trials"], set(), False

    def save() -> None:
        results["targets"] = {name: report.verdicts(one, trials) for name, one in SECTIONS.items()}
        if arguments.json:
            arguments.json.parent.mkdir(parents=True, exist_ok=True)
            arguments.json.write_text(json.dumps(results, indent=1))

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
        for name in arguments.sections:
            if name in PROGRAMS:
                command = [sys.executable, "-m", f"benchmarks.{name}"]
                program = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
                failed |= program.returncode != 0 and "MISSED" not in program.stdout
                results["programs"][name] = program.stdout
                save()
                print(f"## {name}\n\n{program.stdout}", flush=True)
                continue
            wanted = [
                trial
                for trial in SECTIONS[name].trials
                if trial not in fresh and trial.split("/")[1] in (arguments.only or CONTENDERS)
            ]
            for trial, figures in runner.run(wanted):
                trials[trial] = figures
                fresh.add(trial)
                failed |= "failed" in figures
                save()
            print(report.markdown(name, SECTIONS[name], trials, fresh), end="\n\n", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
