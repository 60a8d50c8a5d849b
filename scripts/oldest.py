"""Print the oldest versions that pyproject.toml admits, as pins for pip.

Torch is the release that the other tests use, since its oldest is a download of several GB.
"""

import tomllib
from pathlib import Path

PYPROJECT = Path(__file__).resolve().parent.parent / "pyproject.toml"


def _requirements() -> list[str]:
    project = tomllib.loads(PYPROJECT.read_text())["project"]
    extras = project["optional-dependencies"].values()
    requirements = project["dependencies"] + [one for extra in extras for one in extra]
    return [one.partition(";")[0] for one in requirements]  # without their markers


def tested_torch() -> str:
    return next(one for one in _requirements() if one.startswith("torch=="))


def pins(oldest_torch: bool = False) -> list[str]:
    oldest = [one.replace(">=", "==") for one in _requirements() if ">=" in one]
    return [
        tested_torch() if one.startswith("torch==") and not oldest_torch else one for one in oldest
    ]


if __name__ == "__main__":
    print(*pins(), sep="\n")
