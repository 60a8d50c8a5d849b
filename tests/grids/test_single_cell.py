"""The example gives a cell type one number, whatever code a file has for it."""

import runpy

import h5py
import pytest

from tests.support import ROOT


@pytest.fixture
def read(tmp_path):
    example = runpy.run_path(str(ROOT / "examples/single_cell.py"))

    def read(categories, codes):
        with h5py.File(tmp_path / "cells.h5ad", "w") as file:
            file.update({"obs/cell_type/categories": categories, "obs/cell_type/codes": codes})
        numbers = example["read_types"](tmp_path / "cells.h5ad")
        return [list(example["TYPES"])[one] if one >= 0 else None for one in numbers]

    return read


def test_files_with_other_categories_give_the_same_types(read):
    assert read(["B", "NK", "T"], [2, 1, -1]) == ["T", "NK", None]
    assert read(["NK", "T"], [1, 0, -1]) == ["T", "NK", None]


def test_a_type_that_is_not_listed_is_refused(read):
    with pytest.raises(ValueError, match=r"platelet.*Add them to TYPES"):
        read(["T", "platelet"], [0, 1])
