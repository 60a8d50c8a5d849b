import dask
import pytest

import dask_torch_data as dtd
from tests.support.rows import LITTLE_READ_AHEAD, ROWS, WIDTH, publish_numbered
from tests.support.shell import shell_cluster


@pytest.fixture(autouse=True)
def _little_read_ahead():
    with dask.config.set(LITTLE_READ_AHEAD):
        yield


@pytest.fixture(scope="module")
def _shell(tmp_path_factory):
    with shell_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.client.amm.stop()  # which would drop the copies that tests make
        yield cluster


@pytest.fixture
def shell(_shell):
    """A cluster with two workers, which the test may harm."""
    _shell.keep_workers(2)
    yield _shell
    for name in _shell.client.list_datasets():
        _shell.client.unpublish_dataset(name)


with_and_without_a_cache = pytest.mark.parametrize("dataset", [False, True], indirect=True)


@pytest.fixture
def dataset(shell, request):
    """It has no cache, or if asked for one, a cache of half its chunks: faults must meet reads."""
    publish_numbered(shell.client)
    cache, half = getattr(request, "param", False), {"torch-data.cache-limit": ROWS * WIDTH * 4}
    with (
        dask.config.set(half),
        dtd.DaskDataset("features", "labels", client=shell.client, cache=cache) as dataset,
    ):
        yield dataset
