"""Everything that runs on a scheduler or a worker.

This code is sent as source, since the cluster does not have the package: see `_shipping`. It
exchanges only built-in and NumPy types with readers.
"""

# The version of what readers share on a cluster: the handlers and their messages, each `ChunkMeta`,
# and the holds, pools, leases and writes. It names all of those, so releases with the same version
# share them, and others leave them alone. The code of the first reader serves all of its version,
# so raise it in every release that changes what this package or `_shipped.chunks` does.
PROTOCOL = "torch_data_v2"
CALL = f"{PROTOCOL}_call"  # the scheduler's handler, which workers call too
PARTS = f"{PROTOCOL}_parts"  # a worker's handler for the rows of writes, which the scheduler calls
