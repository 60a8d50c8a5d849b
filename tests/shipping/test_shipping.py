import ast
import inspect
import pickle
import traceback

import cloudpickle
import numpy as np
import pytest
from dask.tokenize import tokenize

from dask_torch_data import _shipping, testing
from dask_torch_data._shipped.chunks import zarr
from dask_torch_data._shipped.launch import task
from dask_torch_data._shipped.server import PROTOCOL, reading, scheduler, shards, worker
from dask_torch_data._shipping import ByValue

SENT = [
    scheduler.install,
    worker.install,
    reading.open_file,
    zarr.unpickled,
    task.run_process,
    task.describe,
    reading.stamp,
    shards.new_actor,
    testing._data,
]


class OnlyEval(pickle.Unpickler):
    def find_class(self, module, name):
        assert (module, name) == ("builtins", "eval")
        return eval


def passed_on(function, tmp_path):
    """Return the function as a worker gets it from a scheduler, with no code object on the way."""
    for dumps in (pickle.dumps, cloudpickle.dumps):
        (tmp_path / "pickle").write_bytes(dumps(function))
        with open(tmp_path / "pickle", "rb") as file:
            function = OnlyEval(file).load()
    return function


@pytest.mark.parametrize("function", SENT)
def test_a_function_arrives_as_source_and_looks_the_same_to_dask(function, tmp_path):
    arrived = passed_on(ByValue(function), tmp_path)
    assert arrived.__code__ is not function.__code__
    assert inspect.getfullargspec(arrived).args == inspect.getfullargspec(function).args
    assert inspect.iscoroutinefunction(arrived) == inspect.iscoroutinefunction(function)
    assert tokenize(arrived) == tokenize(ByValue(function))
    ast.parse(inspect.getsource(inspect.getmodule(function)), feature_version=(3, 10))


def test_both_sides_agree_on_the_names_of_handlers(tmp_path):
    namespace = passed_on(ByValue(scheduler.install), tmp_path)._function.__globals__
    assert namespace is not vars(scheduler) and namespace["CALL"] == f"{PROTOCOL}_call"


def test_two_releases_share_a_process(tmp_path, monkeypatch):
    arguments = np.arange(2), (), "unique", 0, 10
    old = passed_on(ByValue(testing._labels), tmp_path)
    text = _shipping.module_texts()[testing.__name__].replace("numbers % classes", "numbers + 5")
    monkeypatch.setitem(_shipping.module_texts(), testing.__name__, text)
    monkeypatch.setattr(_shipping, "_bundle", _shipping._bundle.__wrapped__)
    new = passed_on(ByValue(testing._labels), tmp_path)
    assert (old(*arguments).tolist(), new(*arguments).tolist()) == ([0, 1], [5, 6])
    assert tokenize(old) != tokenize(new)


def test_a_traceback_shows_the_source(tmp_path):
    with pytest.raises(TypeError) as caught:
        passed_on(ByValue(testing._numeric), tmp_path)("text")
    assert "raise TypeError(" in traceback.format_tb(caught.tb)[-1]


def test_imports_are_found_as_pythons_parser_finds_them():
    sources = _shipping.module_texts()
    for module, source in sources.items():
        expected = {
            name if (name := f"{node.module}.{alias.name}") in sources else node.module
            for node in ast.walk(ast.parse(source))
            if isinstance(node, ast.ImportFrom) and node.module in sources
            for alias in node.names
        }
        assert set(_shipping._imports(source)) == expected, module
