"""AnnData itself reads the example's file, and its lazy counts work as the guide says."""

import runpy

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dask_torch_data as dtd
from tests.support import ROOT

anndata = pytest.importorskip("anndata")


def test_anndata_and_the_example_read_the_same_cells(tmp_path):
    example = runpy.run_path(str(ROOT / "examples/single_cell.py"))
    example["write_cells"](path := tmp_path / "cells.h5ad")
    with h5py.File(path, "r") as file:
        lazy = anndata.experimental.read_elem_lazy(file["X"], chunks=(1000, -1))
    rows = np.arange(len(lazy))[::-97]
    with dtd.DaskDataset(lazy, example["open_counts"](path), persist=False) as dataset:
        batches = dataset[rows]
    cells = anndata.read_h5ad(path)
    assert cells.obs.cell_type.value_counts().to_dict() == example["TYPES"]
    for batch in batches:
        assert_array_equal(batch.toarray(), cells.X[rows].toarray())
