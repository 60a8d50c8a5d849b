import pickle
import sys
import threading

import pytest

import dask_torch_data as dtd
from dask_torch_data._launch import job
from tests.launch.support import write


def test_a_script_takes_along_the_local_modules_it_imports_and_nothing_else(tmp_path):
    files = {
        "train.py": "import os, first as f\ndef later():\n    from package.a import x\n",
        "first.py": "if True: import spaced.inner, compiled",
        "package/__init__.py": "",
        "package/deep/a.py": "import first",
        "spaced/inner.py": "",
    }
    others = ["unrelated.py", "package/data.csv", "compiled/__init__.py", "compiled/fast.so"]
    for name, text in {**files, **dict.fromkeys(others, "")}.items():
        write(tmp_path / name, text)
    code = pickle.loads(job.pack(tmp_path / "train.py", (), None))["code"]
    assert {root: sorted(found) for root, found in code.items() if found} == {
        str(tmp_path): sorted(files)
    }


def test_a_function_takes_along_the_local_modules_it_uses(tmp_path, monkeypatch):
    for name in ("used_as_global", "used_inside", "used_nowhere"):
        write(tmp_path / f"{name}.py", "")
    monkeypatch.syspath_prepend(tmp_path)
    cell = {"__name__": "__main__"}
    exec("import used_as_global\ndef f():\n    import used_inside\n    return used_as_global", cell)
    code = pickle.loads(job.pack(cell["f"], (), None))["code"]
    del sys.modules["used_as_global"]
    assert sorted(code[str(tmp_path)]) == ["used_as_global.py", "used_inside.py"]


@pytest.mark.parametrize(
    ("target", "options", "error", "message"),
    [
        (None, {}, TypeError, "function or a script's path, but it is None"),
        ("missing.py", {}, ValueError, "'missing.py' is not"),
        (".", {}, ValueError, "readable file"),
        (__file__, {"kwargs": {"a": 1}}, ValueError, "only command-line arguments"),
        (__file__, {"args": [[1]]}, TypeError, "strings, paths or numbers"),
        (print, {"args": "abc"}, TypeError, "args must be a tuple"),
        (print, {"args": [threading.Lock()]}, TypeError, "must be picklable"),
        (print, {"kwargs": [1]}, TypeError, "kwargs must be a mapping"),
        (print, {"world_size": 0}, ValueError, "world_size .* but it is 0"),
        (print, {"world_size": 2.0}, TypeError, "world_size"),
        (print, {"max_restarts": -1}, ValueError, "max_restarts"),
        (print, {"timeout": float("nan")}, ValueError, "timeout"),
        (print, {"timeout": "5"}, TypeError, "timeout"),
        (print, {"backend": 1}, TypeError, "backend"),
        (print, {}, dtd.DataUnavailableError, "needs a Dask cluster"),
    ],
)
def test_misuse_is_refused(target, options, error, message):
    with pytest.raises(error, match=message):
        dtd.launch(target, **options)
