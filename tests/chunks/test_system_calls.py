"""Reads and writes larger than a system call takes."""

import errno
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dask_torch_data._shipped.chunks import buffers
from dask_torch_data._shipped.chunks.buffers import transfer
from dask_torch_data._shipped.chunks.sockets import MessageSocket
from dask_torch_data._shipped.launch import task

SIZES = st.lists(st.integers(0, 40), max_size=12)


class MacSocket(socket.socket):
    """Refuses 2 GiB as macOS does, and otherwise only counts the bytes."""

    moved = 0

    def sendmsg(self, views):
        if (size := sum(map(len, views))) >= 2**31:
            raise OSError(errno.EINVAL, "Invalid argument")
        self.moved += size
        return size

    def recvmsg_into(self, views, *options):
        return (self.sendmsg(views),)


def cut(content, sizes):
    return [part.data for part in np.split(content, np.cumsum(sizes, dtype=int))]


def small_calls():
    return mock.patch.multiple(buffers, MOST_BYTES=7, MOST_VIEWS=3)


def test_large_arrays_in_a_message_arrive_whole_and_before_its_bulk_bytes():
    large = np.arange(2**17).reshape(4, -1)
    message = [large, large.T, large[:, ::2], large[:, :3].copy(), large.astype("M8[s]"), "text"]
    bulk = bytearray(4)
    ends = socket.socketpair()
    with ThreadPoolExecutor(1) as thread, ends[0], ends[1]:
        sending, receiving = (MessageSocket(end, ticking=False) for end in ends)
        sending.send_heartbeat()
        thread.submit(sending.send, message, bulk=[memoryview(b"rows")])
        np.testing.assert_equal(received := receiving.receive(), message)
        receiving.receive_bulk([memoryview(bulk)])
    assert bulk == b"rows" and received[0].flags.writeable and received[0].flags.aligned


@pytest.mark.parametrize("count", [1, 3, 300])
def test_3_gib_go_through_a_socket_of_macos(count):
    views = [np.empty(3 * 2**30 // count, np.uint8).data] * count  # never touched, so never mapped
    with MacSocket() as sending, MacSocket() as receiving:
        MessageSocket(sending, ticking=False).send(None, bulk=views)
        MessageSocket(receiving, ticking=False).receive_bulk(views)
    assert sending.moved > receiving.moved == sum(map(len, views))


@given(SIZES, SIZES)
def test_bytes_arrive_in_order_however_the_calls_cut_them(sent, received):
    content, copy = np.arange(200, dtype=np.uint8), np.zeros(200, np.uint8)
    here, there = socket.socketpair()
    with small_calls(), ThreadPoolExecutor(1) as thread, here, there:
        sender, receiver = (MessageSocket(end, ticking=False) for end in (here, there))
        sending = thread.submit(sender.send, "a long message", bulk=cut(content, sent))
        assert receiver.receive() == "a long message"
        receiver.receive_bulk(cut(copy, received))
        sending.result()
    assert copy.tolist() == content.tolist()


@pytest.mark.skipif(not hasattr(os, "preadv"), reason="only Linux uses it")
@given(SIZES, SIZES)
def test_a_file_is_written_and_read_by_calls_that_stop_short(tmp_path, written, read):
    def short(call):
        return lambda file, views, offset: call(file, [views[0][:5]], offset)

    content, copy = np.arange(200, dtype=np.uint8), np.zeros(200, np.uint8)
    with open(tmp_path / "file", "w+b") as file:
        transfer(short(os.pwritev), file.fileno(), cut(content, written), 9)
        transfer(short(os.preadv), file.fileno(), cut(copy, read), 9)
        assert copy.tolist() == content.tolist()
        with pytest.raises(OSError):
            transfer(os.preadv, file.fileno(), [copy.data], 10)


def test_a_ranks_result_is_read_in_pieces(tmp_path, monkeypatch):
    (path := tmp_path / "result").write_bytes(bytes(range(100)))
    monkeypatch.setattr(task, "MOST_BYTES", 7)
    with open(path, "rb") as file, mock.patch.object(os, "pread", wraps=os.pread) as pread:
        assert task._read(file) == bytes(range(100))
    assert max(call.args[1] for call in pread.call_args_list) == 7
