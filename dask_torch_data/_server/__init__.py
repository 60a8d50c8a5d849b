"""Everything that runs on a scheduler or a worker.

This code is sent as source, since the cluster does not have the package: see `_shipping`. It
exchanges only built-in and NumPy types with readers.
"""

from dask_torch_data._shipping import release

# The name of our handlers. It follows the code, so several releases can share one cluster.
PROTOCOL = release.NAME
CALL = f"{PROTOCOL}_call"  # the scheduler's handler, which workers call too
