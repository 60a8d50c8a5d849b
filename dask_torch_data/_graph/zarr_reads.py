"""Makes a recipe read its Zarr arrays through `DirectArray`. The steps on top stay as they are."""

from __future__ import annotations

import dataclasses
import logging
import sys
from typing import Any

from dask_torch_data._compat.graph import inlined, with_objects_replaced
from dask_torch_data._compat.zarr_holders import with_arrays_replaced
from dask_torch_data._graph.recipe import Recipe
from dask_torch_data._shipping import ByValue

logger = logging.getLogger(__name__)


def with_direct_reads(recipe: Recipe) -> tuple[Recipe, bool]:
    """Also tell whether any of the arrays is on a server, so that its reads wait for replies."""
    if not getattr(sys.modules.get("zarr"), "__version__", "").startswith("3."):
        return recipe, False
    from zarr.storage import FsspecStore, ObjectStore

    from dask_torch_data._chunks.zarr_array import DirectArray, unpickled
    from dask_torch_data._chunks.zarr_files import Unsupported, ZarrFiles, local_root

    on_servers = []

    def replace(array: Any) -> Any:
        if not local_root(array.store):
            if not isinstance(array.store, FsspecStore | ObjectStore):
                logger.info("zarr reads %s, which takes longer, because of its store.", array)
                return array
            on_servers.append(array)
        try:
            ZarrFiles.of(array)
        except Unsupported as reason:
            logger.info("zarr decodes %s, which takes longer, because %s.", array, reason)
        return DirectArray.of(array, ByValue(unpickled))

    graph = with_objects_replaced(recipe.graph, lambda value: with_arrays_replaced(value, replace))
    # As a task of its own, an array would be scheduled, and sent between workers, again and again.
    graph = inlined(graph, {key for key in graph if graph[key] is not recipe.graph[key]})
    return dataclasses.replace(recipe, graph=graph), bool(on_servers)
