"""Turns Dask collections into plain graphs with one key for each chunk."""
