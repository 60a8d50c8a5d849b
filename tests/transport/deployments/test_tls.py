"""A cluster that admits only those who have its certificate."""

import pickle

import dask
import pytest
from distributed import Client, Security

import dask_torch_data as dtd
from tests.support.rows import ROWS, check, gives_up, publish_numbered, read_epoch
from tests.support.shell import frozen, shell_cluster

IN_MEMORY = Security.temporary()


def saved(security, directory):
    """Write a certificate and its key, and return the configuration that names them."""
    (cert := directory / "cert.pem").write_text(security.tls_client_cert)
    (key := directory / "key.pem").write_text(security.tls_client_key)
    settings = {"ca-file": cert, "client.cert": cert, "client.key": key}
    return {f"distributed.comm.tls.{name}": str(path) for name, path in settings.items()}


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    """The cluster. No client stays connected, or its credentials would serve."""
    directory = tmp_path_factory.mktemp("tls")
    settings = saved(IN_MEMORY, directory)
    flags = ["--protocol=tls", "--tls-ca-file=cert.pem", "--tls-cert=cert.pem", "--tls-key=key.pem"]
    with shell_cluster(directory, flags=flags, security=IN_MEMORY) as shell:
        publish_numbered(shell.client)
        shell.settings, shell.holder = settings, shell.busiest()
        shell.client.close()
        yield shell


@pytest.fixture
def client(secure):
    with Client(secure.address, security=IN_MEMORY, set_as_default=False) as client:
        yield client


@pytest.mark.parametrize("start", [None, "fork", "spawn"])
def test_security_on_the_client(client, start):
    options = {"num_workers": 1, "multiprocessing_context": start} if start else {}
    with dtd.DaskDataset("features", "labels", client=client) as dataset:
        read_epoch(dataset, **options)


def test_address_borrows_the_security_of_a_client(secure, client):
    check(dtd.DaskDataset("features", "labels", client=secure.address)[:], range(ROWS))


def test_security_in_the_configuration(secure):
    with dask.config.set(secure.settings):
        dataset = dtd.DaskDataset("features", "labels", client=secure.file)
        read_epoch(dataset, num_workers=1)
        check(pickle.loads(pickle.dumps(dataset))[:], range(ROWS))


def test_through_the_scheduler(secure):
    with Client(secure.address, security=IN_MEMORY, direct_to_workers=False):
        check(dtd.DaskDataset("features", "labels")[:], range(ROWS))


@pytest.mark.slow
def test_frozen_worker(secure, client):
    with dtd.DaskDataset("features", "labels", client=client) as dataset:
        check(dataset[:], range(ROWS))
        with frozen(secure.process(secure.holder)), gives_up("may be frozen", timeout=2):
            dataset[:]
        check(dataset[:], range(ROWS))


@pytest.mark.parametrize("credentials", ["none", "foreign", "only the authority"])
def test_no_row_without_the_certificate(secure, client, tmp_path, credentials):
    with dtd.DaskDataset("features", client=client) as dataset:
        stored = pickle.dumps(dataset)
    assert b"PRIVATE KEY" not in stored
    client.close()
    settings = {"torch-data.connect-timeout": "1s"}
    if credentials != "none":
        settings |= saved(Security.temporary(), tmp_path)
    if credentials == "only the authority":
        authority = "distributed.comm.tls.ca-file"
        settings[authority] = secure.settings[authority]
    with dask.config.set(settings):
        with pytest.raises(dtd.DataUnavailableError, match="certificate"):
            dtd.DaskDataset("features", client=secure.address)
        with pytest.raises(dtd.DataUnavailableError, match="certificate"):
            pickle.loads(stored)[0]
