"""Functions for `map_rows`. They are sent by value, as those of a user's script are."""

import os
import sys
import time

import cloudpickle
import numpy as np

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def noisy(row, rng):
    return row, rng.random()


def wide(row):
    return np.full((100, 100), row, np.int32)


def held(folder, at, result=lambda row: row, pause=lambda: time.sleep(0.01)):
    """Return a function that leaves a file for each call, and at one row waits for ``go``."""

    def function(row, rng):
        (folder / f"row-{row}-{os.getpid()}-{time.monotonic_ns()}").touch()
        while row == at and not (folder / "go").exists():
            pause()
        return result(row), rng.random()

    return function


def calls(folder, row="*"):
    """Return the process of each call that `held` has noted."""
    return [int(file.name.split("-")[2]) for file in folder.glob(f"row-{row}-*")]


def noise(batches):
    """Return the random number of each row, from batches of `noisy` rows."""
    pairs = (zip(*batch[0], strict=True) for batch in batches)
    return {int(row): float(value) for rows in pairs for row, value in rows}
