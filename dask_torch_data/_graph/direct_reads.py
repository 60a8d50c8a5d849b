"""Gives a recipe quicker readers of Zarr and Parquet. The steps on top stay as they are."""

from __future__ import annotations

import dataclasses
import logging
import sys
from typing import Any

from dask_torch_data._compat.graph import inlined, with_objects_replaced
from dask_torch_data._compat.readers import with_contents_replaced, with_parquet_opener
from dask_torch_data._errors import redacted
from dask_torch_data._graph.recipe import Recipe
from dask_torch_data._graph.stores import is_zarr
from dask_torch_data._shipped.server.parquet_files import open_file
from dask_torch_data._shipping import ByValue

logger = logging.getLogger(__name__)

_SLOWER = "zarr decodes %s, which takes longer, because %s."


def with_direct_reads(recipe: Recipe) -> tuple[Recipe, bool]:
    """Also tell whether it reads a Zarr array from a server, and so waits for replies."""
    is_remote = False

    def direct(array: Any) -> Any:
        nonlocal is_remote
        if not is_zarr(array):
            return with_parquet_opener(array, opener)
        if sys.modules["zarr"].__version__.startswith("3.0."):
            logger.info(_SLOWER, redacted(str(array)), "it is older than 3.1")
            return array
        from zarr.storage import FsspecStore, ObjectStore

        from dask_torch_data._shipped.chunks.zarr_array import DirectArray, unpickled
        from dask_torch_data._shipped.chunks.zarr_files import Unsupported, ZarrFiles, local_root

        try:
            ZarrFiles.of(array)
        except Unsupported as reason:
            logger.info(_SLOWER, redacted(str(array)), reason)
        if not local_root(array.store):
            if not isinstance(array.store, FsspecStore | ObjectStore):
                return array
            is_remote = True
        return DirectArray.of(array, ByValue(unpickled))

    opener = ByValue(open_file)
    graph = with_objects_replaced(recipe.graph, lambda one: with_contents_replaced(one, direct))
    # As a task of its own, an array is scheduled, and sent between workers, again and again. But a
    # remote store can be too large to send with each task, since it may list all of its chunks.
    if not is_remote:
        graph = inlined(graph, {key for key in graph if graph[key] is not recipe.graph[key]})
    return dataclasses.replace(recipe, graph=graph), is_remote
