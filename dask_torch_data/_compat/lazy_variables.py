"""Whether xarray has read a variable yet, which it does not tell in public."""

from __future__ import annotations

from typing import Any


def is_in_memory(variable: Any) -> bool:
    return bool(variable._in_memory)
