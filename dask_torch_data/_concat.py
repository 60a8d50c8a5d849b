"""What ``dataset + dataset`` gives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.utils.data import ConcatDataset, Dataset

from dask_torch_data._compat.torch_loader import goes_to_default_collate, goes_to_the_parent
from dask_torch_data._indexing import as_array, as_indices
from dask_torch_data._pipeline.collate import Collated
from dask_torch_data._pipeline.nested import Nested
from dask_torch_data._pipeline.packing import pack
from dask_torch_data._pipeline.stages import NestedBatch


class BatchedConcatDataset(ConcatDataset[Any]):
    """A ``ConcatDataset`` that reads a whole batch at once, not row by row."""

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        chosen = as_array(as_indices(list(indices), len(self)))
        nested = Nested(self, for_many_rows=False)
        flat = nested.flatten(chosen)
        read = nested.read(flat, by_loader=True)
        batch = NestedBatch(nested, chosen, flat, read.result())
        collates = goes_to_default_collate()
        result = batch.collated() if collates else batch.rows()
        batch.count_if_slow(read)
        if not collates:
            return result
        return [Collated([pack(result) if goes_to_the_parent() else result])]

    def __add__(self, other: Dataset[Any]) -> BatchedConcatDataset:
        return BatchedConcatDataset([*self.datasets, other])
