from concurrent.futures import ThreadPoolExecutor

import pytest


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor(2)
    yield pool
    pool.shutdown(wait=False)
