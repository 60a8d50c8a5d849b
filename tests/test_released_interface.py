"""Users' programs call what has been released. If a test here fails, fix the code, never the list.

Each line of `released_signatures.txt` is a public name, with its signature if it has one.
`Windows` and `Concatenation` stand for the classes of what `windows` and `concat` return.
"""

import dataclasses
import functools
import inspect
import operator
from inspect import Parameter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import dask_torch_data as dtd
from dask_torch_data._cli import main
from dask_torch_data._config import DEFAULTS

RELEASED = Path(__file__).with_name("released_signatures.txt").read_text().splitlines()
COMMANDS = {
    "list": "--scheduler --json",
    "describe": "name --scheduler --json",
    "publish": "name path --overwrite --persist --no-persist --chunk-rows --column --scheduler",
    "unpublish": "name --scheduler",
    "check": "names --seconds --batch-size --scheduler --json",
    "run": "script args --world-size --backend --max-restarts --timeout --scheduler",
}
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def breaks(released, current):
    """Return the parameters for which a call written for ``released`` may now fail or differ."""
    old, new = (list(inspect.signature(one).parameters.values()) for one in (released, current))
    by_name = {one.name: one for one in new}

    def is_kept(position, one):
        if one.kind in VARIADIC:
            places = [at for at, now in enumerate(new) if now.kind == one.kind]
            return places == [position] if one.kind == one.VAR_POSITIONAL else bool(places)
        if (now := by_name.get(one.name)) is None or one.default not in (one.empty, now.default):
            return False
        if one.kind == one.KEYWORD_ONLY:
            return now.kind in (one.KEYWORD_ONLY, one.POSITIONAL_OR_KEYWORD)
        return now.kind == one.kind and new.index(now) == position

    broken = [one.name for position, one in enumerate(old) if not is_kept(position, one)]
    required = {one.name for one in new if one.default is one.empty and one.kind not in VARIADIC}
    return broken + sorted(required - {one.name for one in old})


@pytest.fixture(scope="module")
def public():
    dataset = dtd.DaskDataset(np.ones(2))
    return SimpleNamespace(
        **{name: getattr(dtd, name) for name in dtd.__all__},
        Windows=type(dtd.windows(np.ones(2), 1)),
        Concatenation=type(dtd.concat([dataset, dataset])),
    )


@pytest.mark.parametrize("line", RELEASED, ids=lambda line: line.partition("(")[0])
def test_a_released_name_takes_the_calls_that_it_took(public, line):
    name, _, parameters = line.partition("(")
    current = operator.attrgetter(name)(public)
    if parameters:
        assert breaks(eval(f"lambda {parameters[:-1]}: None"), current) == []
    elif name.endswith("Error"):
        assert issubclass(current, dtd.DaskTorchDataError)
    else:
        assert isinstance(current, property | functools.cached_property)


@pytest.mark.parametrize(
    ("changed", "broken"),
    [
        (lambda a, b=1, *, c=2, d=3: None, []),
        (lambda a=None, b=1, c=2, **more: None, []),
        (lambda a, b, *, c=2: None, ["b"]),
        (lambda a, b=2, *, c=2: None, ["b"]),
        (lambda a, d=0, b=1, *, c=2: None, ["b"]),
        (lambda a, *, b=1, c=2: None, ["b"]),
        (lambda a, b=1, *, d: None, ["c", "d"]),
    ],
)
def test_a_breaking_change_is_noticed(changed, broken):
    assert breaks(lambda a, b=1, *, c=2: None, changed) == broken


@pytest.mark.parametrize("command", COMMANDS)
def test_a_released_command_keeps_its_arguments(command):
    parameters = main.commands[command].params
    offered = {word for one in parameters for word in one.opts + one.secondary_opts}
    assert set(COMMANDS[command].split()) <= offered


def test_released_settings_and_statistics_keep_their_names():
    settings = "timeout connect-timeout read-ahead prefetch-limit recipe-limit shared-memory"
    assert set(settings.split()) <= DEFAULTS.keys()
    fields = [one.name for one in dataclasses.fields(dtd.DaskDataset(np.ones(1)).stats())]
    assert fields[:5] == ["rows", "bytes_fetched", "requests", "retries", "wait_seconds"]
    assert {"transform_seconds", "chunk_loads", "slow_batches"} <= set(fields)
