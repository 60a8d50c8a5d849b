"""Every use of a non-public interface of torch, Dask and the frameworks, each pinned by a test."""
