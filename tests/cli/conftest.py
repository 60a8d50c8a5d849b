import json

import dask
import pytest
from click.testing import CliRunner
from distributed import Client

from dask_torch_data._cli import main
from tests.support import local_cluster

BARE = "import sys; sys.modules.update(torch=None, dask_torch_data=None)"


class Shell:
    """Runs ``dask torch-data`` in this process, against one cluster."""

    def __init__(self, client):
        self.client = client

    def run(self, command, *args):
        scheduler = ["--scheduler", self.client.scheduler.address]
        return CliRunner().invoke(main, [command, *scheduler, *map(str, args)])

    def __call__(self, *args):
        result = self.run(*args)
        assert result.exit_code == 0, result.output
        return result

    def json(self, *args):
        return json.loads(self.run(*args, "--json").stdout)

    def error(self, *args):
        result = self.run(*args)
        assert result.exit_code == 1
        (line,) = result.stderr.splitlines()
        assert line.startswith("Error: ")
        return line


@pytest.fixture(scope="package")
def bare_cluster():
    """Its workers can import neither torch nor this package."""
    with local_cluster(preload=[BARE], memory_limit="1GiB") as cluster:
        yield cluster


@pytest.fixture
def shell(bare_cluster):
    patient = {"torch-data.connect-timeout": "60s"}  # a busy worker must not pass for a frozen one
    with dask.config.set(patient), Client(bare_cluster) as client:
        yield Shell(client)
        for name in client.list_datasets():
            client.unpublish_dataset(name)
