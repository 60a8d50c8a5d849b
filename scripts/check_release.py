"""Install the committed package in clean environments, and run the README's example in each.

python scripts/check_release.py [wheel] [git] [oldest]

wheel    a wheel built from the last commit
git      pip install git+file://...
oldest   the wheel with the oldest Dask, NumPy, pandas and other libraries that pyproject.toml
         admits, and the oldest torch if --oldest-torch is given (a download of several GB)
"""

import argparse
import re
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import oldest

ROOT = Path(__file__).resolve().parent.parent
WAYS = ("wheel", "git", "oldest")
LOAD_ENTRY_POINTS = """
from importlib.metadata import distribution
for entry_point in distribution("dask-torch-data").entry_points:
    entry_point.load()
"""


def readme_example() -> str:
    return re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[0]


def check(way: str, folder: Path, oldest_torch: bool) -> None:
    venv.create(folder / "env", with_pip=True)

    def python(*arguments: object) -> None:
        subprocess.run([folder / "env/bin/python", *map(str, arguments)], cwd=folder, check=True)

    package: object = f"git+{ROOT.as_uri()}"
    if way != "git":
        python("-m", "pip", "wheel", "--quiet", "--no-deps", package)
        (package,) = folder.glob("*.whl")
    pins = oldest.pins(oldest_torch) if way == "oldest" else [oldest.tested_torch()]
    python("-m", "pip", "install", "--quiet", "--no-compile", package, *pins)
    (folder / "example.py").write_text(readme_example())
    python("example.py")
    python("-m", "dask", "torch-data", "--help")
    python("-c", LOAD_ENTRY_POINTS)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("ways", nargs="*", default=WAYS)
    parser.add_argument("--oldest-torch", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.ways) - set(WAYS):
        parser.error(f"choose from {', '.join(WAYS)}, not {unknown.pop()!r}")
    for way in arguments.ways:
        with tempfile.TemporaryDirectory() as folder:
            try:
                check(way, Path(folder), arguments.oldest_torch)
            except subprocess.CalledProcessError as error:
                sys.exit(f"{way}: failed: {error}")
        print(f"{way}: passed", flush=True)


if __name__ == "__main__":
    main()
