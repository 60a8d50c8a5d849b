"""Talking to a Dask cluster: finding it, holding chunks on it and reaching its workers."""
