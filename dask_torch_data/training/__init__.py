"""Small tools for training on several ranks: metrics, and federated splits and averaging."""

from dask_torch_data import _platform  # noqa: F401
from dask_torch_data.training._collectives import average_parameters, reduce_dict
from dask_torch_data.training._partition import partition

__all__ = ["average_parameters", "partition", "reduce_dict"]
