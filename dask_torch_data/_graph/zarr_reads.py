"""Makes a recipe read its Zarr arrays through `DirectArray`. The steps on top stay as they are."""

from __future__ import annotations

import dataclasses
import logging
import sys
from typing import Any

from dask_torch_data._compat.graph import with_objects_replaced
from dask_torch_data._compat.zarr_holders import with_arrays_replaced
from dask_torch_data._graph.recipe import Recipe
from dask_torch_data._shipping import ByValue

logger = logging.getLogger(__name__)


def with_direct_reads(recipe: Recipe) -> tuple[Recipe, bool]:
    """Also tell whether any of the arrays is on a server, so that its reads wait for replies."""
    if not getattr(sys.modules.get("zarr"), "__version__", "").startswith("3."):
        return recipe, False
    from zarr.storage import FsspecStore, ObjectStore

    from dask_torch_data._chunks.zarr_array import direct_array
    from dask_torch_data._chunks.zarr_files import Unsupported, ZarrFiles, local_root

    stores = []

    def replace(array: Any) -> Any:
        stores.append(array.store)
        try:
            ZarrFiles.of(array)
        except Unsupported as reason:
            logger.info("zarr decodes %s, which takes longer, because %s.", array, reason)
        return direct_array(array, ByValue(direct_array))

    graph = with_objects_replaced(recipe.graph, lambda value: with_arrays_replaced(value, replace))
    is_remote = any(
        isinstance(store, FsspecStore | ObjectStore) and not local_root(store) for store in stores
    )
    return dataclasses.replace(recipe, graph=graph), is_remote
