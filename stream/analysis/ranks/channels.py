"""Which ranks a call is between. A channel is a group, or one way between two of its ranks."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ...columns.memo import Memo
from ...model.catalog import CAPTURE_FIELD
from ...model.kinds import Kind
from ...model.metadata import decode_metadata, whole
from ...model.process import Process
from ...model.rows import Rows
from ..tables.classify import POINT_TO_POINT, collective_name
from .collective_names import transfer_of

GLOO = "gloo"  # begins the channels of that backend
IN_GRAPH = " in a graph"  # ends the group of calls that no PyTorch can number
GLOO_THREADS = 2  # of one group
CALL_COLUMNS = "launch_ns", "start_ns", "end_ns", "name", "kind", "tid", "metadata"


class Identity(NamedTuple):
    group: str  # empty if it is not known
    size: int
    sequence: int  # -1 if PyTorch gave none
    name: str
    peers: tuple[tuple[str, int], ...]  # each with "send" or "recv"
    bytes: int
    elements: int  # that go in
    repeats: tuple[tuple[str, int], ...]  # for each call of a batch, if it has a peer twice


def _peers(values: Mapping[str, Any], name: str, key: str) -> list[tuple[str, int]]:
    listed = values.get(f"{key}s")
    ranks = listed if isinstance(listed, list) else [values.get(key)]
    return [(name, rank) for rank in ranks if type(rank) is int and 0 <= rank < 1 << 31]


def _identify(members: bytes) -> Identity:
    values, group = decode_metadata(members), ""
    if "Process Group Name" in values:  # disjoint groups can share a name
        group = f"{values['Process Group Name']} {values.get('Process Group Ranks', '')}"[:256]
        group += IN_GRAPH * (CAPTURE_FIELD in values)
    peers = *_peers(values, "send", "Dst Rank"), *_peers(values, "recv", "Src Rank")
    size, sequence = whole(values, "Group size"), whole(values, "Seq", -1)
    name = collective_name[str(values.get("Collective name"))]
    repeats = *_peers(values, "send", "Send"), *_peers(values, "recv", "Receive")
    sizes = transfer_of(values).size, whole(values, "In msg nelems")
    return Identity(group, size, sequence, name, peers, *sizes, repeats)


identities = Memo(_identify, limit=1024)


def gloo_channel(group: str, name: str) -> str:
    """Its threads can begin two calls in either order, so each collective is counted apart."""
    return f"{GLOO} {group} {name}" if group else f"{GLOO} {name}"


class Call(NamedTuple):
    launch_ns: int
    start_ns: int
    end_ns: int
    name: str
    channel: str  # empty if it is not known
    size: int
    number: int  # on its channel, in its step
    sequence: int
    peer: int
    bytes: int
    calls: int = 1  # that it stands for. 2 for a send or a receive whose kernel does both
    earlier_ns: int = 0  # how long the others of those held the rank up


def calls_in(process: Process, rows: Rows, records: Rows) -> list[Call]:
    """Of one step, in order of launch. A batch of sends and receives gives a call for each."""
    found: list[Identity] = [identities[members] for members in rows["metadata"]]
    places = zip(rows.tuples("kind", "tid"), found, strict=True)
    lanes = {lane for lane, identity in places if not identity.group}
    streams = sum(kind == Kind.KERNEL for kind, _ in lanes)
    # With no names, only a single group can be told: that of all ranks.
    is_one_group = streams <= 1 and len(lanes) - streams <= GLOO_THREADS
    counts, calls, before_ns = Counter[str](), [], 0
    for row, identity in zip(rows.tuples(*CALL_COLUMNS[:5]), found, strict=True):
        launch_ns, start_ns, end_ns, name, kind = row
        is_unlinked = name == "sendrecv" and not identity.group
        batch = _batch_between(records, before_ns, launch_ns) if is_unlinked else []
        for own in batch or [identity]:
            for called, channel, size, peer in _ends(process, own, name, kind, is_one_group):
                numbers = size, counts[channel], own.sequence if peer < 0 else -1, peer, own.bytes
                ways = 2 if peer >= 0 and name == "sendrecv" else 1
                calls.append(Call(launch_ns, start_ns, end_ns, called, channel, *numbers, ways))
                counts[channel] += 1
        before_ns = launch_ns
    return calls


def _ends(
    process: Process, identity: Identity, name: str, kind: int, is_one_group: bool
) -> Iterator[tuple[str, str, int, int]]:
    """The name, the channel, its size and the peer or -1 of each call."""
    group, rank = identity.group, process.rank
    if identity.peers and (name in POINT_TO_POINT or name == "sendrecv"):
        for direction, peer in identity.peers:
            source, target = (rank, peer) if direction == "send" else (peer, rank)
            yield direction, f"{group} {source}>{target}", 2, peer
    elif name in POINT_TO_POINT or not (group or is_one_group):
        yield name, "", 0, -1
    else:
        channel = (group or "all") if kind == Kind.KERNEL else gloo_channel(group, name)
        yield name, channel, identity.size or process.world_size or 0, -1


def _batch_between(records: Rows, after_ns: int, launch_ns: int) -> list[Identity]:
    """Kineto links no batch of sends and receives. Their records come just before its launch."""
    own = records.where((records["start_ns"] > after_ns) & (records["start_ns"] <= launch_ns))
    found = (identities[members] for members in own.sorted_by("start_ns")["metadata"])
    return [identity for identity in found if identity.name in POINT_TO_POINT and identity.peers]
