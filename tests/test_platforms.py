"""macOS and Windows, as far as they can be imitated here."""

import os
import sys

import pytest

from tests.support import ROOT, run_python

ON_WINDOWS = """
import importlib, os, sys
import click.testing, dask.cli

sys.platform, sys.modules["fcntl"] = "win32", None
del os.register_at_fork
for name in [name for name in sys.modules if name.startswith("dask_torch_data")]:
    del sys.modules[name]
import dask_torch_data as dtd
from dask_torch_data._cli import main

def refusal(function, *arguments):
    try:
        function(*arguments)
    except ImportError as error:
        return str(error)

names = set(dtd.__all__) - {"testing"}  # which only makes Dask arrays
(message,) = {refusal(getattr, dtd, name) for name in names}
assert refusal(importlib.import_module, "dask_torch_data.embedding") == message
run = click.testing.CliRunner().invoke
assert run(main, ["--help"]).exit_code == 0
assert run(main, ["list"]).output == f"Error: {message}\\n"
print(message)
"""


def test_windows_gets_one_error_that_points_to_wsl_and_keeps_the_dask_command():
    assert "(WSL)" in run_python("-c", ON_WINDOWS).stdout


def read_in_every_way(folder):
    import dask.array as da
    import numpy as np
    import zarr
    from torch.utils.data import DataLoader

    import dask_torch_data as dtd
    from tests.support import local_cluster

    def check(source, start="fork", **options):
        with dtd.DaskDataset(source, **options) as dataset:
            sampler = dtd.DaskDistributedSampler(dataset)
            workers = {"num_workers": 1, "multiprocessing_context": start}
            for loader in (
                dtd.DaskDataLoader(dataset, 64, shuffle=True),
                dtd.DaskDataLoader(dataset, 64, shuffle=True, **workers),
                DataLoader(dataset, 64, sampler=sampler),
            ):
                rows = np.concatenate([batch for (batch,) in loader])
                np.testing.assert_array_equal(rows, values[sampler.generate_indices()])
            assert dataset.stats(workers=True).rows == 3 * len(values)

    assert not hasattr(os, "memfd_create")
    values = np.arange(2**21, dtype=np.int32).reshape(512, -1)  # enough to be worth shared memory
    zarr.create_array(folder, data=values, chunks=(64, 4096), shards=(128, 4096))
    check(da.from_zarr(folder), persist=False)
    with local_cluster(1) as cluster, cluster.get_client():
        check(da.from_zarr(folder), persist=False)
        check(da.from_zarr(folder), "spawn")


@pytest.mark.slow
def test_reading_needs_nothing_that_only_linux_has(tmp_path):
    path = os.pathsep.join(map(str, [ROOT / "tests/support/without_linux", ROOT]))
    run_python("-m", __name__, tmp_path / "values.zarr", env={"PYTHONPATH": path})


if __name__ == "__main__":
    read_in_every_way(sys.argv[1])
