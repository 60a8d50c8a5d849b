"""Write the tables of docs/performance.md from the suite's JSON file.

Each lies between a comment that names a section or a program, and one that says "end".
"""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from benchmarks import report
from benchmarks.cluster import ROOT
from benchmarks.contenders import OURS
from benchmarks.sections import SECTIONS

_PLACE = re.compile(r"<!-- (?!end)([\w-]+) -->\n(.*?)<!-- end -->", re.DOTALL)


def filled(page: str, results: dict[str, Any]) -> str:
    """Return the page with new tables, wherever the results have their figures."""

    def fill(place: re.Match[str]) -> str:
        name = place[1]
        if name in results["sections"]:
            text = report.markdown(name, SECTIONS[name], results["sections"][name], brief=True)
        elif not (text := results["programs"].get(name)):
            return place[0]
        elif "|" not in text:
            text = f"```text\n{text.strip()}\n```"
        return f"<!-- {name} -->\n\n{text.replace(f'{OURS}, ', '').strip()}\n\n<!-- end -->"

    return _PLACE.sub(fill, page)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.page", description=__doc__)
    parser.add_argument("file", type=Path)
    results = json.loads(parser.parse_args().file.read_text())
    if results["scale"] != 1:
        parser.error(f"the page is for full scale, but these figures are for {results['scale']}")
    page = ROOT / "docs/performance.md"
    page.write_text(filled(page.read_text(), results))


if __name__ == "__main__":
    main()
