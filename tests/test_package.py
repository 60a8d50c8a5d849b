import ast
import pickle

import dask
import pytest
import torch
from torch.utils.data import DataLoader, Subset

import dask_torch_data as dtd
from dask_torch_data import _config
from dask_torch_data._compat import torch_loader
from tests.support import ROOT, run_python

# A module may import only from its own layer and those after it.
LAYERS = [
    "_cli",
    "_launch embedding testing training",
    "_sampling",
    "_dataset _concat _html _catalog",
    "_reading _collate _parcels _rows _progress",
    "_sources",
    "_homes",
    "_cluster _graphs _order _batches",
    "_remote",
    "_arguments _config _errand _errors _forking _frameworks _shipping _torch_internals",
]
LAYER_OF = {name: depth for depth, names in enumerate(LAYERS) for name in names.split()}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("dask_torch_data"):
            inner = node.module.split(".")[1:2] or [alias.name for alias in node.names]
            yield from (name for name in inner if name in LAYER_OF)


def test_imports_point_downwards():
    package, upward = ROOT / "dask_torch_data", []
    for path in set(package.rglob("*.py")) - {package / "__init__.py"}:
        own = path.relative_to(package).parts[0].removesuffix(".py")
        upward += [(own, name) for name in imports_of(path) if LAYER_OF[name] < LAYER_OF[own]]
        if own == "_remote":
            assert set(imports_of(path)) <= {"_remote", "_shipping"}, path
    assert upward == []


def test_importing_starts_nothing_and_publishing_needs_no_torch():
    code = (
        "import sys, threading, dask_torch_data as dtd\n"
        "assert not {'torch', 'distributed'} & sys.modules.keys()\n"
        "dtd.publish, dtd.windows, dtd.NameExistsError\n"
        "assert 'torch' not in sys.modules and threading.active_count() == 1"
    )
    assert run_python("-c", code).stderr == ""


def test_only_the_documented_names_are_public():
    assert [name for name in dir(dtd) if not name.startswith("_")] == sorted(dtd.__all__)
    reference = (ROOT / "docs/api.md").read_text()
    assert [name for name in dtd.__all__ if name not in reference or not getattr(dtd, name)] == []


@pytest.mark.parametrize("name", [name for name in dtd.__all__ if name.endswith("Error")])
def test_errors_survive_pickling_and_a_loader_worker(name):
    kind = getattr(dtd, name)
    error = pickle.loads(pickle.dumps(kind("the cause")))
    assert (type(error), str(error)) == (kind, "the cause")

    def fail(row):
        raise error

    with pytest.raises(kind, match="the cause"):
        next(iter(DataLoader(dtd.DaskDataset(torch.ones(1), transform=fail), num_workers=1)))


@pytest.mark.parametrize("value", ["soon", 0, None])
def test_a_bad_setting_is_named(value):
    with dask.config.set({"torch-data.timeout": value}), pytest.raises(ValueError, match="60s"):
        _config.seconds("timeout")


def test_torchs_fetcher_still_shows_where_rows_go():
    class Probe:
        def __getitems__(self, indices):
            return [bool(torch_loader.goes_to_default_collate())]

    options = {"batch_sampler": [[0]]}
    for dataset in (Probe(), Subset(Probe(), [0])):
        assert next(iter(DataLoader(dataset, **options))).item() is True
    assert list(DataLoader(Probe(), collate_fn=list, **options)) == [[False]]
    assert Probe().__getitems__([0]) == [False]


def test_torchs_loader_worker_still_shows_that_it_fetches():
    class Probe:
        def __getitems__(self, indices):
            return [torch_loader.goes_to_the_parent()]

    def read(dataset, **options):
        return next(iter(DataLoader(dataset, batch_sampler=[[0]], **options))).item()

    class Nesting:
        def __getitems__(self, indices):
            return [read(Probe())]

    in_a_worker = {"num_workers": 1, "multiprocessing_context": "fork"}
    assert read(Probe(), **in_a_worker) and read(Subset(Probe(), [0]), **in_a_worker)
    assert not read(Probe()) and not read(Nesting(), **in_a_worker)


def test_default_collate_still_dispatches_through_its_table(monkeypatch):
    monkeypatch.setitem(torch_loader.handlers(), complex, lambda rows, collate_fn_map: "ours")
    assert torch.utils.data.default_collate([1j]) == "ours"
