import pytest
from distributed import Client

from tests.support import wait_until
from tests.support.companions import BareCluster


@pytest.fixture(scope="package")
def bare_cluster():
    cluster = BareCluster()
    try:
        cluster.add_workers(2)
        yield cluster
    finally:
        cluster.close()


@pytest.fixture
def client(bare_cluster):
    """The default client, on a cluster that has neither torch nor the package."""
    with Client(bare_cluster.scheduler_address) as client:
        yield client
        for name in client.list_datasets():
            client.unpublish_dataset(name)


@pytest.fixture
def spare_worker(bare_cluster, client):
    """The address of a third worker, which the test may kill."""
    [address] = bare_cluster.add_workers(1)
    yield address
    if address in bare_cluster.processes:
        bare_cluster.kill(address)
    wait_until(lambda: address not in client.nthreads())
