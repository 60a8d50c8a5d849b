from collections import Counter

import dask.array as da
import numpy as np
import pytest

ROWS, CHUNK, WIDTH = 4000, 100, 16
CHUNK_BYTES = CHUNK * WIDTH * 8
POOL = 8 * CHUNK_BYTES


class Storage:
    """Lazy arrays in which every value is its row's number, and whose reads are counted."""

    def __init__(self, folder):
        self.folder = folder
        self._log = folder / "reads"
        self._log.touch()

    def array(self, name="x", chunk=CHUNK, width=WIDTH, rows=ROWS):
        folder, log = str(self.folder), str(self._log)

        def read(block_info=None):
            import os

            (start, stop), _ = block_info[None]["array-location"]
            if os.path.exists(f"{folder}/broken-{start}"):
                raise OSError(f"bad checksum at row {start}")
            with open(log, "a") as file:
                file.write(f"{name} {start}\n")
            return np.arange(start, stop)[:, None].repeat(width, axis=1)

        chunks = da.core.normalize_chunks((chunk, width), (rows, width))
        return da.map_blocks(read, chunks=chunks, meta=np.empty((0, 0), int))

    def reads(self, name="x"):
        """Return how often each chunk was read since the last call, by its first row."""
        lines = [line.split() for line in self._log.read_text().splitlines()]
        self._log.write_text("".join(f"{n} {start}\n" for n, start in lines if n != name))
        return Counter(int(start) for source, start in lines if source == name)


@pytest.fixture
def storage(tmp_path):
    return Storage(tmp_path)


def rows_of(batches):
    """Check that the sources of every batch agree, and return the rows' numbers."""
    rows = []
    for batch in batches:
        numbers = [np.asarray(source).reshape(len(source), -1)[:, 0] for source in batch]
        assert all((other == numbers[0]).all() for other in numbers)
        rows += numbers[0].tolist()
    return rows


def once_each(chunk=CHUNK):
    return dict.fromkeys(range(0, ROWS, chunk), 1)
