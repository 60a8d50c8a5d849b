"""Everything that runs on a scheduler or a worker.

This code is shipped by value, since the cluster does not have the package. So it imports nothing
of ours from outside this folder, imports names rather than modules, keeps no global state, and
exchanges only built-in and NumPy types with readers.
"""

import hashlib
from importlib import resources


def _protocol() -> str:
    files = sorted(resources.files(__name__).iterdir(), key=lambda file: file.name)
    code = b"".join(file.read_bytes() for file in files if file.name.endswith(".py"))
    return f"torch_data_{hashlib.sha256(code).hexdigest()[:12]}"


# The name of our handlers. It follows the code, so several releases can share one cluster.
PROTOCOL = _protocol()
