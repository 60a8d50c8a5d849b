"""A reader that is cut off from its scheduler waits for it, up to the time-out."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import dask
import pytest
from distributed import Client

import dask_torch_data as dtd
from tests.support import wait_until
from tests.support.proxy import Proxy
from tests.support.rows import ROWS, check, gives_up, numbered, publish_numbered, read_epoch

pytestmark = pytest.mark.slow


@pytest.fixture
def proxy(shell):
    publish_numbered(shell.client)
    with Proxy(shell.address) as proxy:
        yield proxy


@contextlib.contextmanager
def opened(proxy, how):
    with Client(proxy.address, direct_to_workers=how != "relayed"):
        sources = numbered() if how == "on demand" else ("features", "labels")
        dataset = dtd.DaskDataset(*sources, persist=how != "on demand")
    with dataset:
        yield dataset


@pytest.mark.parametrize(
    ("how", "num_workers"),
    [("published", 0), ("relayed", 0), ("on demand", 0), ("published", 1), ("on demand", 1)],
)
def test_an_epoch_goes_on_after_a_partition(proxy, how, num_workers):
    def mend():
        with network:
            wait_until(lambda: proxy.turned_away >= 6)

    def strike():
        network.enter_context(proxy.cut())
        mended.append(thread.submit(mend))

    options = {"num_workers": num_workers, "shuffle": "block"}
    network, mended = contextlib.ExitStack(), []
    with opened(proxy, how) as dataset, ThreadPoolExecutor(1) as thread:
        assert read_epoch(dataset, strike, **options) > 0
        mended[0].result()
        read_epoch(dataset, **options)


def test_a_partition_that_lasts_is_an_error_which_spoils_nothing(proxy):
    with opened(proxy, "on demand") as dataset:
        with proxy.cut(), gives_up("Cannot reach the Dask scheduler", timeout=2):
            dataset[:]
        assert 3 < dataset.stats().retries < 15
        check(dataset[:], range(ROWS))


def test_an_address_that_takes_no_connection_is_waited_for(proxy, monkeypatch):
    async def unanswered(self, address, **options):
        tries.append(address)
        raise TimeoutError

    tries = []
    impatient = dask.config.set({"torch-data.connect-timeout": 1})
    with impatient, opened(proxy, "on demand") as dataset, ThreadPoolExecutor(1) as thread:
        with proxy.cut(), monkeypatch.context() as patch:
            patch.setattr("distributed.comm.tcp.BaseTCPConnector.connect", unanswered)
            read = thread.submit(dataset.__getitem__, slice(None))
            wait_until(lambda: read.done() or (tries and dataset.stats().retries > 2))
        check(read.result(60), range(ROWS))


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="only Linux has the option")
def test_both_ends_of_a_session_outlast_a_silent_network(shell):
    """A proxy cannot show it, since its own host answers the kernel's probes."""

    def seconds(comms, option=(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT)):
        return max(one.stream.socket.getsockopt(*option) for one in comms if one.stream) / 1000

    with dask.config.set({"torch-data.timeout": 500}):
        dataset = dtd.DaskDataset(*numbered(), persist=False, client=shell.client)
    with dataset:
        assert seconds(dataset._reader.rows.on_demand.cluster.session._comms) > 500
        assert (
            shell.client.run_on_scheduler(lambda dask_scheduler: seconds(dask_scheduler._comms))
            > 500
        )
