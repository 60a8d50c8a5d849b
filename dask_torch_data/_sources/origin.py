"""What a table source remembers of its Dask frame, so that a result can be lined up with it."""

from __future__ import annotations

from typing import Any

import dask

from dask_torch_data._compat import graph as graph_compat


class Origin:
    """It keeps none of the frame's data alive.

    Attributes
    ----------
    index : pandas.Index
        An empty index like the table's.
    divisions, declared : tuple or None
        The divisions as computed, and as the frame gave them before. They are ``None`` for a
        frame that is shuffled when computed, since it may have others each time.
    root_name : str or None
        The name of the step that the frame's partitions come from.
    unjoined : Dask frame or None
        The frame itself, if Dask joined its partitions into fewer ``chunks`` to read them.
    name, files
        For errors: a series' name, and the lazy table of files that it is a column of.
    """

    divisions: tuple[Any, ...] | None = None
    declared: tuple[Any, ...] | None = None
    root_name: str | None = None
    unjoined: Any = None
    files: Any = None

    def __init__(self, data: Any, chunks: int) -> None:
        self.name = data.name if data.ndim == 1 else None
        if not dask.is_dask_collection(data):
            self.index = data.index[:0].copy(deep=True)
            return
        from dask_torch_data._compat import alignment  # which imports dask.dataframe

        self.index = graph_compat.meta_of(data).index
        self.files = alignment.files_beside(data)
        if (root := alignment.root_of(data)) is not None:
            self.root_name = alignment.root_name_of(root)
            self.divisions, self.declared = alignment.untuned_divisions(data), data.divisions
            if len(self.divisions) - 1 > chunks:
                self.unjoined = data

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "unjoined": None, "files": None}
