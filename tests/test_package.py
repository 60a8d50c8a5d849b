import pickle
import re
import subprocess
import sys
import textwrap
import typing

import dask
import pytest
import torch
from torch.utils.data import DataLoader, Subset

import dask_torch_data as dtd
from dask_torch_data import _config
from dask_torch_data._compat.torch import (
    default_collate_fn_map,
    fetcher_that_collates,
    returns_to_the_parent,
)
from tests.support import ROOT, run_python


def test_importing_starts_nothing_and_publishing_needs_no_torch():
    code = (
        "import sys, threading, dask_torch_data as dtd\n"
        "assert not {'torch', 'distributed'} & sys.modules.keys()\n"
        "dtd.publish, dtd.windows, dtd.NameExistsError\n"
        "assert 'torch' not in sys.modules and threading.active_count() == 1"
    )
    assert run_python("-c", code).stderr == ""


def test_only_the_documented_names_are_public():
    public = {name for name in dir(dtd) if not name.startswith("_")}
    assert public - {"integrations"} == set(dtd.__all__)  # a subpackage is listed once imported
    code = re.findall(r"```.*?```|`[^`]+`", (ROOT / "docs/api.md").read_text(), re.DOTALL)
    reference = re.findall(r"\w+", " ".join(code))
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
            return [bool(fetcher_that_collates())]

    options = {"batch_sampler": [[0]]}
    for dataset in (Probe(), Subset(Probe(), [0])):
        assert next(iter(DataLoader(dataset, **options))).item() is True
    assert list(DataLoader(Probe(), collate_fn=list, **options)) == [[False]]
    assert Probe().__getitems__([0]) == [False]


def test_torchs_loader_worker_still_shows_that_it_fetches():
    class Probe:
        def __getitems__(self, indices):
            return [returns_to_the_parent(fetcher_that_collates())]

    def read(dataset, **options):
        return next(iter(DataLoader(dataset, batch_sampler=[[0]], **options))).item()

    class Nesting:
        def __getitems__(self, indices):
            return [read(Probe())]

    in_a_worker = {"num_workers": 1, "multiprocessing_context": "fork"}
    assert read(Probe(), **in_a_worker) and read(Subset(Probe(), [0]), **in_a_worker)
    assert not read(Probe()) and not read(Nesting(), **in_a_worker)


def test_default_collate_still_dispatches_through_its_table(monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, complex, lambda rows, collate_fn_map: "ours")
    assert torch.utils.data.default_collate([1j]) == "ours"


@pytest.mark.parametrize(
    "name", ["DaskDataLoader", "DaskDataset", "DaskDistributedSampler", "PrefetchSampler"]
)
def test_a_constructors_annotations_resolve_as_configuration_tools_need(name):
    constructor = getattr(dtd, name).__init__
    assert typing.get_type_hints(constructor).keys() > {"return"}


@pytest.mark.slow
def test_a_users_type_checker_accepts_ordinary_use_of_results(tmp_path):
    pytest.importorskip("mypy")
    (program := tmp_path / "program.py").write_text(
        textwrap.dedent("""
            import dask_torch_data as dtd
            from torch.distributed.checkpoint.stateful import Stateful
            from torch.utils.data import Subset, default_collate

            dtd.publish("a", [1]).mean()
            dtd.windows("a", 2).stitch([1]).compute()
            dtd.windows("a", 2).source.shape
            dataset = dtd.DaskDataset("a")
            default_collate(dataset.__getitems__([0]))
            members = [dataset, Subset(dataset, [0])]
            sampler: Stateful = dtd.DaskDistributedSampler(dtd.concat(members))
            dtd.DaskDistributedSampler(dataset).state_dict()["step"] = 1
            dtd.training.reduce_dict({"loss": 1})["loss"]
            dtd.Writer("a", like=dataset).remaining.stats()
        """)
    )
    command = [sys.executable, "-m", "mypy", program]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
