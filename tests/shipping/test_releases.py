"""Trainers with different releases of the package share a cluster, and do each other no harm."""

import contextlib
import shutil

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse

import dask_torch_data as dtd
from dask_torch_data._shipped.chunks.meta import describe_chunk
from dask_torch_data._shipped.compat.scheduler import Tasks
from dask_torch_data._shipped.server import PROTOCOL
from dask_torch_data._sources.opening import open_sources
from tests.support import ROOT, local_cluster, run_python, wait_until

TRAINER = """
import dask_torch_data as dtd
assert "later" in dtd.__file__
with dtd.DaskDataset("steady", "lazy") as dataset:
    print(*(column.tolist() for column in dataset[:]))
try:
    dtd.DaskDataset("noise")[:]
except dtd.DataUnavailableError as error:
    print(error)
"""


def later_release(folder, version):
    copy = shutil.copytree(ROOT / "dask_torch_data", folder / "later/dask_torch_data")
    for module in copy.rglob("*.py"):
        module.write_text(module.read_text().replace(PROTOCOL, version) + "\n# A comment.\n")
    return copy.parent


@pytest.mark.slow
@pytest.mark.parametrize("version", [PROTOCOL, "torch_data_v99"])
def test_another_release_heeds_our_fingerprints_and_leaves_our_chunks(version, tmp_path):
    def noise(block):
        return np.random.default_rng().random(len(block))

    with local_cluster(1) as cluster, cluster.get_client() as client:
        steady = dtd.publish("steady", da.arange(4, chunks=2))
        dtd.publish("noise", da.zeros(4, chunks=2).map_blocks(noise, dtype=float))
        dtd.publish("lazy", da.arange(4, chunks=2) * 10, persist=False)
        client.restart_workers(list(cluster.scheduler.workers))
        steady.compute()
        (ours,) = open_sources([("ours", "lazy")], client, None)
        with contextlib.closing(ours[None].backend) as backend:
            backend.reserve("a sampler", [0, 1], 0)
            tasks = Tasks(cluster.scheduler)
            wait_until(lambda: all(map(tasks.workers_with, backend.keys)))
            owners = set(cluster.scheduler.clients)

            env = {"DASK_SCHEDULER_ADDRESS": cluster.scheduler_address}
            later = run_python("-c", TRAINER, env=env, cwd=later_release(tmp_path, version))
            rows, error = later.stdout.splitlines()
            assert rows == "[0, 1, 2, 3] [0, 10, 20, 30]"
            assert "of 'noise' was computed again" in error
            wait_until(lambda: set(cluster.scheduler.clients) <= owners)
            assert all(map(tasks.workers_with, backend.keys))


LISTS = [[1, 2], [], [3]]


@pytest.mark.parametrize(
    ("chunk", "fingerprint"),
    [
        (np.arange(12, dtype="f4").reshape(4, 3), 1046904184),
        (np.arange(4, dtype=">i4"), 663662505),
        (np.arange(4).astype("M8[s]"), 2432700938),
        (np.ma.masked_equal(np.arange(4), 2), 3325994052),
        (scipy.sparse.csr_array(np.eye(3)), 3330675771),
        (pd.DataFrame({"a": [1, 2], "b": [0.5, np.nan], "c": [True, False]}), 2262493733),
        (pd.Series([1, None], dtype="Int16"), 4094879222),
        (pd.Series(["b", "a", "b"], dtype="category"), 230223835),
        (pd.Series(["a", None, "bc"], dtype=object), 1901378191),
        (pd.Series(["a", None, "bc"], dtype="string[pyarrow]"), 1901378191),
        (pd.Series(LISTS), 2521807272),
        (pd.Series(LISTS, dtype=pd.ArrowDtype(pa.list_(pa.int32()))), 3494682851),
    ],
)
def test_fingerprints_are_those_of_the_first_release(chunk, fingerprint):
    """Or a chunk that another release has published would look changed."""
    assert describe_chunk(chunk)["fingerprint"] == fingerprint
