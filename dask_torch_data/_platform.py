"""Refuses Windows. Each way into the package imports this before any module that needs POSIX."""

import sys

if sys.platform == "win32":
    raise ImportError(
        "dask-torch-data runs on Linux and macOS, but this is Windows. Install it in the Windows "
        "Subsystem for Linux (WSL), which `wsl --install` sets up."
    )
