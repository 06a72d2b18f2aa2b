"""The scheduler's socket."""

import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

from byteps_like._config.environment import read_settings
from byteps_like._control.messages import Waiting
from byteps_like.server.switchboard import Switchboard

CLOSINGS, AT_ONCE, PEERS = 500, 25, 8


def close_while_the_peers_hang_up(number):
    """The peers are bare sockets, since those hang up at once. They speak ZMTP 1.0."""
    board, name = Switchboard(read_settings({})), f"switchboard-{os.getpid()}-{number}"
    board.listen([f"ipc://@{name}"])
    peers = [socket.socket(socket.AF_UNIX) for _ in range(PEERS)]
    for index, peer in enumerate(peers):
        peer.connect(f"\0{name}")
        peer.sendall(b"\x02\x00%d" % index + b"\x02\x00x")  # its address, and a message
    addresses = [board.socket.recv_multipart()[0] for _ in peers]
    for peer in peers:
        peer.close()
    for address in addresses:
        board.send(address, Waiting(""))
    board.close()


def test_closing_never_waits_forever_for_peers_that_hang_up_meanwhile(sandbox):
    output = sandbox.start([sys.executable, "-m", __name__]).expect(0)
    assert f"closed {CLOSINGS} times" in output


if __name__ == "__main__":
    with ThreadPoolExecutor(AT_ONCE) as threads:
        print(f"closed {len([*threads.map(close_while_the_peers_hang_up, range(CLOSINGS))])} times")
