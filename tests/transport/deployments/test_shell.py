"""``dask scheduler`` and ``dask worker`` in new interpreters that lack torch and this package."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import dask_torch_data as dtd
from tests.support import run_python
from tests.support.rows import numbered, publish_numbered, read_epoch
from tests.support.shell import shell_cluster

pytestmark = pytest.mark.slow

BLOCK = "import sys; sys.modules.update(torch=None, dask_torch_data=None, tests=None)"


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bare")
    (directory / "sitecustomize.py").write_text(BLOCK)
    with shell_cluster(directory, 1, env={"PYTHONPATH": str(directory)}, prefix=[]) as shell:
        publish_numbered(shell.client)
        yield shell


@pytest.mark.parametrize("module", ["torch", "dask_torch_data"])
def test_the_cluster_cannot_import(bare, module):
    for run in (bare.client.run, bare.client.run_on_scheduler):
        with pytest.raises(ModuleNotFoundError):
            run(lambda: __import__(module).__name__)


@pytest.mark.parametrize("way", ["address", "file"])
def test_found_by(bare, way):
    read_epoch(dtd.DaskDataset("features", "labels", client=getattr(bare, way)))


def test_found_by_the_environment(bare):
    job = run_python(
        "-m", "tests.transport.deployments.job", env={"DASK_SCHEDULER_ADDRESS": bare.address}
    )
    assert int(job.stdout) > 0 and job.stderr == ""


def test_on_demand(bare):
    read_epoch(dtd.DaskDataset(*numbered(), client=bare.client, persist=False), shuffle="block")


@pytest.mark.parametrize("persist", [True, False])
def test_tables_sparse_rows_and_windows(bare, persist):
    frame = pd.DataFrame({"n": range(9), "word": pd.Categorical(list("abcabcabc"))})
    options = {"client": bare.client, "persist": persist, "overwrite": True}
    dtd.publish("table", dd.from_pandas(frame, npartitions=3), **options)
    dtd.publish("sparse", scipy.sparse.eye_array(9, format="csr"), **options)
    dtd.publish("series", np.arange(10), **options)
    with dtd.DaskDataset(
        "table", "sparse", dtd.windows("series", 2), client=bare.client
    ) as dataset:
        table, sparse, windows = dataset[[7, 2]]
    assert table["n"].tolist() == [7, 2] and list(table["word"]) == ["b", "c"]
    assert sparse.indices.tolist() == [7, 2]
    assert windows.tolist() == [[7, 8], [2, 3]]


def test_worker_that_joins_later_starts_clean_and_serves(bare):
    def strike():
        (first,), (later,) = bare.workers(), bare.add_workers(1)
        handlers = bare.client.run(lambda dask_worker: list(dask_worker.handlers))
        assert "torch_data" in str(handlers[first]) and "torch_data" not in str(handlers[later])
        bare.kill(first)

    assert read_epoch(dtd.DaskDataset("features", "labels", client=bare.client), strike) > 0
