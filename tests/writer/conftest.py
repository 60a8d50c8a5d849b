import pytest

from dask_torch_data._writer import values


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    """So that a few rows fill several blocks."""
    monkeypatch.setattr(values, "BLOCK_BYTES", 500)
