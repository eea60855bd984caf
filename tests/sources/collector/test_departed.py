"""A process that has left is remembered for its children's sake, and its connection is not."""

import weakref

from kinestream.sources.collector.peers import Peer, Peers


class Connection:
    def send(self, frame):
        return True


def test_a_peer_that_has_left_does_not_keep_its_connection():
    peers, connection = Peers(), Connection()
    peers.append(peer := Peer({"pid": "7", "started_ns": "1"}, peers, 0))
    peer.send, held = connection.send, weakref.ref(connection)
    del connection
    assert held()
    peers.remove(peer)
    assert peers.find(None, 7, 2) is peer
    assert not held()
