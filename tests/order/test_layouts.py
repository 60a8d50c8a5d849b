"""A grid of boxes that is never listed acts as the list of its rows would."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dask_torch_data._order.blocks import Grid, Layout, join


@st.composite
def grids(draw):
    """Return a grid, and the block of each of its rows."""
    widths = draw(st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=3), max_size=2))
    widths.append(draw(st.lists(st.integers(1, 3), min_size=1, max_size=3)))
    blocks = np.arange(np.prod([len(own) for own in widths])).reshape(*map(len, widths))
    nbytes = blocks.ravel() + 1
    for axis, own in enumerate(widths):
        blocks = blocks.repeat(own, axis)
    cuts = [np.cumsum([0, *own]) for own in widths]
    return Grid(cuts, nbytes, range(blocks.size)), blocks.ravel()


def assert_has(layout, blocks):
    rows = np.arange(len(blocks))
    assert layout.sizes.tolist() == np.bincount(blocks, minlength=len(layout.sizes)).tolist()
    assert layout.rows_at(rows).tolist() == blocks.argsort(kind="stable").tolist()
    assert layout.blocks_of(rows).tolist() == blocks.tolist()


@given(grids(), st.data())
def test_a_grid_and_its_slices(grid, data):
    layout, blocks = grid
    for _ in range(3):
        assert_has(layout, blocks)
        part = data.draw(st.slices(len(blocks)))
        part = slice(part.start, part.stop) if data.draw(st.booleans()) else part
        layout, blocks = layout.select(range(len(blocks))[part] or range(0)), blocks[part]


@given(grids(), grids(), st.data())
def test_grids_joined_with_ranges_and_a_subset_of_them(one, other, data):
    layout = join([one[0], Layout([2, 0, 1], [1, 1, 1]), other[0]])
    first = len(one[0].sizes)
    blocks = np.concatenate([one[1], np.array([0, 0, 2]) + first, other[1] + first + 3])
    assert_has(layout, blocks)
    chosen = np.array(data.draw(st.lists(st.integers(0, len(blocks) - 1))), int)
    assert_has(layout.select(chosen), blocks[chosen])
