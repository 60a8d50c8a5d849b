"""Pools use their memory again, and only for arrays of about the size that it was made for."""

import sys

import numpy as np
import pytest

from dask_torch_data._cluster import shared_memory
from dask_torch_data._shipped.chunks.buffers import BufferPool

BYTE, MIB = np.dtype(np.uint8), 2**20


def test_memory_is_used_again_only_when_no_view_of_it_is_left():
    pool = BufferPool()
    first = pool.empty((MIB,), BYTE)
    first[:] = 1
    address, view = first.ctypes.data, first[5:]
    del first
    second = pool.empty((MIB,), BYTE)
    second[:] = 2
    assert (view == 1).all()
    del view
    assert pool.empty((MIB,), BYTE).ctypes.data == address


def test_growing_arrays_do_not_leave_a_buffer_of_each_size():
    pool = BufferPool(keep=8)
    for size in (1, 8, 10, 12, 15):
        pool.empty((size * MIB,), BYTE)
    assert sorted(len(buffer.memory) // MIB for buffer in pool._free) == [1, 16]


@pytest.mark.skipif(sys.platform != "linux", reason="segments need Linux")
def test_labels_do_not_take_the_segment_of_their_features():
    pool = shared_memory._SharedPool()
    features = pool.empty((32 * MIB,), BYTE).ctypes.data
    labels = pool.empty((MIB,), BYTE).ctypes.data
    assert labels != features
    assert pool.empty((30 * MIB,), BYTE).ctypes.data == features
    assert pool.empty((MIB,), BYTE).ctypes.data == labels
