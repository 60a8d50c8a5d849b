"""A Dask task, and the programs that it starts, which import nothing from this package."""
