"""Spares the processes that tests start an import that they do not need."""

import os
import sys

if os.environ.get("TESTS_WITHOUT_PYDATA_SPARSE"):  # Dask would import it, and Numba with it
    sys.modules["sparse"] = None
