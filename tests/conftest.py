import os

# Set before Dask and torch load, and inherited by every process that a test starts.
os.environ.pop("DASK_SCHEDULER_ADDRESS", None)
os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.path.exists("/sys/class/net/lo") else "lo0"
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["MPLBACKEND"] = "Agg"
if not os.environ.get("TESTS_WITH_GPUS"):  # which `make gpu` sets
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["NUMBA_DISABLE_JIT"] = "1"  # or pydata sparse would compile in every process
os.environ["PYTHONPATH"] = os.path.join(os.path.dirname(__file__), "support", "startup")
# Left as they are, the timers of idle clusters take nearly half of a small machine.
os.environ["DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL"] = "1s"
os.environ["DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL"] = "3s"
os.environ["DASK_DISTRIBUTED__WORKER__MEMORY__MONITOR_INTERVAL"] = "1s"
os.environ["DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED"] = "False"

import gc
import multiprocessing

import dask
import pytest
from distributed import Client
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support")

from dask_torch_data._cluster.client import _ours, current_client  # noqa: E402
from dask_torch_data._sources.row_reader import RowReader  # noqa: E402
from tests.support import local_cluster  # noqa: E402

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=50,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")
# The default of Linux before Python 3.14. Tests of the other start methods ask for them.
multiprocessing.set_start_method("fork", force=True)
multiprocessing.set_forkserver_preload(["tests.support.shell", "dask.dataframe", "torch"])


def pytest_collection_finish():
    gc.freeze()  # or each full collection would go through all that the tests import


@pytest.fixture(scope="session")
def cluster():
    """Two worker processes of one thread, shared by the tests that do them no harm."""
    with local_cluster() as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    """The default client, on the shared cluster. Names are unpublished afterwards."""
    with Client(cluster) as client:
        yield client
        for name in client.list_datasets():
            client.unpublish_dataset(name)


@pytest.fixture(params=["cluster", "no cluster"])
def anywhere(request):
    if request.param == "cluster":
        request.getfixturevalue("client")


@pytest.fixture
def asked_for(monkeypatch):
    """The indices of every fetch."""
    fetches, read = [], RowReader.read

    def noting(self, indices, *arguments):
        fetches.append(indices.tolist())
        return read(self, indices, *arguments)

    monkeypatch.setattr(RowReader, "read", noting)
    return fetches


@pytest.fixture(autouse=True)
def _close_the_packages_clients():
    yield
    while _ours:
        _ours.popitem()[1].close()
    if not current_client():  # Dask leaves this set when clients close out of order
        dask.config.config.pop("scheduler", None)


@pytest.fixture(autouse=True)
def _end_loader_workers():
    """An error from a loader worker leaves torch's iterator in a reference cycle.

    Collecting it blocks for five seconds, which a later test would meet in some background thread.
    """
    before = set(multiprocessing.active_children())
    yield
    if set(multiprocessing.active_children()) - before:
        gc.collect()
