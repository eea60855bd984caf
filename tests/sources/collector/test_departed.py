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


def greeted(peers, pid, parent_pid, started_ns):
    facts = {"pid": pid, "parent_pid": parent_pid, "started_ns": started_ns}
    peers.append(peer := Peer({key: str(value) for key, value in facts.items()}, peers, 0))
    return peer


def test_a_child_that_is_greeted_first_gets_its_parent_but_no_later_owner_of_that_pid():
    peers = Peers()
    child, orphan = greeted(peers, 8, 7, 20), greeted(peers, 9, 7, 5)
    parent = greeted(peers, 7, 9, 10)
    assert (child.is_child, parent.is_child, orphan.is_child) == (True, True, False)


def test_two_that_each_name_the_other_as_parent_make_no_circle():
    peers = Peers()
    first, second = greeted(peers, 8, 7, 20), greeted(peers, 7, 8, 10)
    assert (first.is_child, second.is_child) == (False, True)
