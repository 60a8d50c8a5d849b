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
import time
from pathlib import Path
from typing import Any

from benchmarks import isolation, report
from benchmarks.cluster import ROOT
from benchmarks.contenders import CONTENDERS
from benchmarks.runner import Runner
from benchmarks.sections import SECTIONS

GROUPS = {
    group: [name for name in SECTIONS if name.startswith(f"{group}-")]
    for group in ("loop", "disk", "jpeg")
}
# These print their own tables.
PROGRAMS = ["orders", "embedding", "stitch", "saving", "cost", "forecast", "readers"]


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
    arguments = parser.parse_args()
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
        return {"format": 2, "scale": scale, "sections": {}, "targets": {}, "programs": {}}
    results = json.loads(path.read_text())
    if (results.get("format"), results.get("scale")) != (2, scale):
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
    failed = False

    def save() -> None:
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
            section, start = SECTIONS[name], time.monotonic()
            only = arguments.only or CONTENDERS
            trials = runner.run([trial for trial in section.trials if trial.split("/")[1] in only])
            print(f"[{time.monotonic() - start:4.0f} s] all of {name}", file=sys.stderr)
            if trials:
                failed |= any("failed" in figures for figures in trials.values())
                results["sections"][name] = trials
                results["targets"][name] = report.verdicts(section, trials)
                save()
                print(report.markdown(name, section, trials), end="\n\n", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
