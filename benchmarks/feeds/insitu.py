"""insitubatch over the Zarr store of weather fields, as NumPy arrays with no ``DataLoader``."""

import functools
from collections.abc import Iterator
from typing import Any

from insitubatch import InSituDataset, obstore_store, open_geometries, split_by_chunk

from benchmarks.stores import pool_chunks, stored, write_zarr
from benchmarks.timing import Feed, Setting


def forecast(setting: Setting, keep: bool = False) -> Feed:
    """With windows, insitubatch keeps every decoded chunk in memory, whatever its shuffle buffer.

    Unless ``keep`` is set, it is opened again for each epoch, so that it too reads the store.
    """
    work: Any = setting.work
    store = obstore_store(f"file://{stored(setting, 'zarr', write_zarr)}")
    field = open_geometries(store, ["data"])["data"]
    steps = {f"step-{number}": field.shift(number) for number in range(work.STEPS)}
    open_dataset = functools.partial(
        InSituDataset,
        store,
        split_by_chunk(field, fractions=(1, 0, 0)),
        steps,
        batch_size=work.batch,
        block_chunks=pool_chunks(work),
    )

    kept = open_dataset() if keep else None

    def epoch(number: int) -> Iterator[Any]:
        dataset = kept or open_dataset()
        dataset.set_epoch(number)
        for batch in dataset.train:
            yield [batch.arrays[step] for step in steps], batch.sample_indices

    return Feed(epoch)
