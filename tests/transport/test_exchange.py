import contextlib
import socket

import pytest

from dask_torch_data._cluster.connections import ConnectionFailed
from dask_torch_data._shipped.chunks.sockets import MessageSocket
from dask_torch_data._stores.exchange import Peer, send_and_receive


@pytest.mark.parametrize("gone", ["a", "b", "c"])
def test_a_connection_that_ends_before_its_reply_is_blamed_on_its_own_peer(gone):
    with contextlib.ExitStack() as stack:
        peers = []
        for address in "abc":
            ours, theirs = map(stack.enter_context, socket.socketpair())
            if address == gone:
                theirs.shutdown(socket.SHUT_WR)  # so it still takes the message
            else:
                MessageSocket(theirs, ticking=False).send("reply")
            peers.append(Peer(address, MessageSocket(ours, ticking=False), [], str, None))
        with pytest.raises(ConnectionFailed) as raised:
            send_and_receive(peers, lambda peer: peer.connection.receive(None))
    assert raised.value.worker == gone
