"""Spares the hundreds of processes that tests start a third of their time."""

import atexit
import gc
import os
import sys

gc.set_threshold(50_000)
atexit.register(gc.freeze)  # or exiting would go through all of torch several times
if os.environ.get("TESTS_WITHOUT_PYDATA_SPARSE"):  # Dask would import it, and Numba with it
    sys.modules["sparse"] = None
