"""Small tools for training on several ranks: metrics, and federated splits and averaging."""

from dask_torch_data import _platform  # noqa: F401
from dask_torch_data.training._average import average_parameters
from dask_torch_data.training._partition import partition
from dask_torch_data.training._reduce import reduce_dict

__all__ = ["average_parameters", "partition", "reduce_dict"]
