"""insitubatch over the Zarr store of weather fields, as NumPy arrays with no ``DataLoader``."""

from collections.abc import Iterator
from typing import Any

from insitubatch import InSituDataset, obstore_store, open_geometries, split_by_chunk

from benchmarks.stores import pool_chunks, stored, write_zarr
from benchmarks.timing import Feed, Setting


def forecast(setting: Setting) -> Feed:
    work: Any = setting.work
    store = obstore_store(f"file://{stored(setting, 'zarr', write_zarr)}")
    field = open_geometries(store, ["data"])["data"]
    steps = {f"step-{number}": field.shift(number) for number in range(work.STEPS)}
    dataset = InSituDataset(
        store,
        split_by_chunk(field, fractions=(1, 0, 0)),
        steps,
        batch_size=work.batch,
        block_chunks=pool_chunks(work),
    )

    def epoch(number: int) -> Iterator[Any]:
        dataset.set_epoch(number)
        for batch in dataset.train:
            yield [batch.arrays[step] for step in steps], batch.sample_indices

    def cached(seconds: float) -> dict[str, float]:
        return {"cached": 100 * dataset.cache_hits / (dataset.cache_hits + dataset.cache_misses)}

    return Feed(epoch, afterwards=cached)
