import dask
import pytest

from tests.support.rows import LITTLE_READ_AHEAD


@pytest.fixture(autouse=True)
def _little_read_ahead():
    with dask.config.set(LITTLE_READ_AHEAD):
        yield
