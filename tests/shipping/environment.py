"""An environment with another minor version of Python, and neither torch nor this package.

It is built on first use, in a few seconds, and kept in ``.venv-tests``. To choose the interpreter,
set ``TESTS_OTHER_PYTHON``.
"""

import hashlib
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.support import ROOT

PACKAGES = [
    "dask",
    "distributed",
    "cloudpickle",
    "msgpack",
    "toolz",
    "tornado",
    "numpy",
    "pandas",
    "pyarrow",
]


def find_interpreter():
    """Return the first Python of another supported minor version that runs, or ``None``."""
    if chosen := os.environ.get("TESTS_OTHER_PYTHON"):
        return chosen
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"), "versions")
    for minor in range(11, 20):
        if minor != sys.version_info.minor:
            on_path = shutil.which(f"python3.{minor}")
            for python in filter(None, [on_path, *sorted(pyenv.glob(f"3.{minor}.*/bin/python"))]):
                probe = subprocess.run([python, "-c", "import ensurepip"], capture_output=True)
                if probe.returncode == 0:
                    return python
    return None


def build():
    """Return the environment's Python."""
    if (interpreter := find_interpreter()) is None:
        pytest.skip("needs a second minor version of Python: set TESTS_OTHER_PYTHON")
    pins = [f"{name}=={version(name)}" for name in PACKAGES]
    digest = hashlib.sha256(repr([str(interpreter), pins]).encode()).hexdigest()[:12]
    folder = ROOT / ".venv-tests" / digest
    python, complete = folder / "bin" / "python", folder / ".installed"
    if not complete.exists():
        subprocess.run([interpreter, "-m", "venv", "--clear", folder], check=True)
        install = ["-m", "pip", "install", "--quiet", "--no-compile", "--only-binary=:all:"]
        subprocess.run([python, *install, *pins], check=True)
        complete.touch()
    return python
