"""Loaded by the processes that tests start, which would spend a fifth of their time collecting."""

import gc

gc.set_threshold(50_000)
