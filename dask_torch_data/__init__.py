"""Train PyTorch models on arrays and tables that live in a Dask cluster."""

# Every `dask` command imports this package, so each name is loaded on first use.

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from dask_torch_data import embedding, testing, training
    from dask_torch_data._catalog import (
        list_published,
        named_array,
        named_dataframe,
        named_series,
        named_xarray,
        publish,
        unpublish,
    )
    from dask_torch_data._dataset import DaskDataset, concat
    from dask_torch_data._errors import (
        DaskTorchDataError,
        DataUnavailableError,
        LaunchError,
        NameExistsError,
        NameNotFoundError,
    )
    from dask_torch_data._launch import launch
    from dask_torch_data._loader import DaskDataLoader
    from dask_torch_data._samplers.distributed import DaskDistributedSampler
    from dask_torch_data._samplers.prefetch import PrefetchSampler
    from dask_torch_data._sources.files import read_files, read_tars
    from dask_torch_data._sources.forecast import forecast
    from dask_torch_data._sources.map_rows import map_rows
    from dask_torch_data._sources.packed import pack
    from dask_torch_data._sources.windows import windows
    from dask_torch_data._writer import Writer

__version__ = "0.2.0"

__all__ = [
    "DaskDataLoader",
    "DaskDataset",
    "DaskDistributedSampler",
    "DaskTorchDataError",
    "DataUnavailableError",
    "LaunchError",
    "NameExistsError",
    "NameNotFoundError",
    "PrefetchSampler",
    "Writer",
    "concat",
    "embedding",
    "forecast",
    "launch",
    "list_published",
    "map_rows",
    "named_array",
    "named_dataframe",
    "named_series",
    "named_xarray",
    "pack",
    "publish",
    "read_files",
    "read_tars",
    "testing",
    "training",
    "unpublish",
    "windows",
]

_COMPANIONS = ("embedding", "testing", "training")
_MODULE_OF = {
    "DaskDataLoader": "_loader",
    "DaskDataset": "_dataset",
    "DaskDistributedSampler": "_samplers.distributed",
    "DaskTorchDataError": "_errors",
    "DataUnavailableError": "_errors",
    "LaunchError": "_errors",
    "NameExistsError": "_errors",
    "NameNotFoundError": "_errors",
    "PrefetchSampler": "_samplers.prefetch",
    "Writer": "_writer",
    "concat": "_dataset",
    "forecast": "_sources.forecast",
    "launch": "_launch",
    "list_published": "_catalog",
    "map_rows": "_sources.map_rows",
    "named_array": "_catalog",
    "named_dataframe": "_catalog",
    "named_series": "_catalog",
    "named_xarray": "_catalog",
    "pack": "_sources.packed",
    "publish": "_catalog",
    "read_files": "_sources.files",
    "read_tars": "_sources.files",
    "unpublish": "_catalog",
    "windows": "_sources.windows",
}


def __getattr__(name: str) -> _typing.Any:
    if name in _COMPANIONS:
        return _importlib.import_module(f"{__name__}.{name}")
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    _importlib.import_module(f"{__name__}._platform")
    value = getattr(_importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
