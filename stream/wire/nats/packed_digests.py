"""Digests between hosts, so that a hub shows the answers that the host has computed."""

from typing import Any, cast

import numpy as np
import orjson

from ...analysis.idle import CAUSES, UNOBSERVED
from ...analysis.split import PARTS
from ...model.digest import WIDTHS, CollectiveCall, Digest, Incident, Step, Tables
from ...model.kinds import KIND_BY_LABEL
from ...model.rows import LATEST_NS
from ...model.stacks import ThreadStack
from ...model.tally import OTHER, Tally
from ...model.text import valid_unicode
from .schema import MalformedError, PackedDigest, PackedIncident

_OWN_NAMES = {
    "activities": set(KIND_BY_LABEL),
    "links": {"linked", "unlinked"},
    "split": set(PARTS),
    "delays": {""},
    "cost": {"overhead", "own", "observed"},
    "coverage": {"observed", UNOBSERVED},
}


def _pack_incident(one: Incident) -> PackedIncident:
    details = orjson.dumps(one.details, option=orjson.OPT_SERIALIZE_NUMPY)
    return cast(Any, one.type), one.start_ns, one.end_ns, valid_unicode(one.text), details


def pack_digest(digest: Digest) -> PackedDigest:
    return PackedDigest(
        digest.start_ns,
        digest.end_ns,
        [
            (*key, list(map(valid_unicode, one.names)), one.values.astype("<i8").tobytes())
            for key, one in digest.tables.items()
            if key[0] in WIDTHS
        ],
        [(*key, value) for key, value in digest.readings.items()],
        [
            (*one[:3], [one.split[part] for part in PARTS if one.split], one.is_slow)
            for one in digest.steps
        ],
        list(map(_pack_incident, digest.incidents)),
        _pack_incident(digest.hang) if digest.hang else None,
        list(digest.collectives),
        list(digest.entered.values()),
        [(valid_unicode(one.name)[:1024], *one[1:]) for one in digest.stacks],
    )


def _unpack_incident(packed: PackedIncident) -> Incident:
    try:
        details = orjson.loads(packed[4])
    except orjson.JSONDecodeError:
        details = None
    if not isinstance(details, dict):
        raise MalformedError("an incident's details are not a JSON object")
    return Incident(*packed[:4], details)


def _unpack_tables(packed: PackedDigest) -> Tables:
    tables = {}
    for table, device, names, data in packed.tables:
        if table not in WIDTHS or not names:  # a later release may have more
            continue
        if len(data) != 8 * WIDTHS[table] * len(names) or len(distinct := set(names)) < len(names):
            raise MalformedError("a table's names and values do not fit")
        values = np.frombuffer(data, "<i8").reshape(len(names), -1)
        is_known = distinct <= _OWN_NAMES.get(table, distinct)
        if not is_known or values.min() < 0 or values.max() > LATEST_NS >> 8:
            raise MalformedError("a table has a name or a value that it cannot have")
        tally = Tally(names, values)
        tables[table, device] = tally.renamed(_known_cause) if table.endswith("idle") else tally
    return tables


def _known_cause(key: str) -> str:
    """A later release may have more causes of idle time."""
    return key if key.partition(":")[0] in (*CAUSES, OTHER) else "unknown:"


def unpack_digest(packed: PackedDigest) -> Digest:
    steps = [
        Step(number, start_ns, end_ns, dict(zip(PARTS, split, strict=False)), is_slow)
        for number, start_ns, end_ns, split, is_slow in packed.steps
    ]
    calls = list(map(CollectiveCall._make, packed.collectives))
    periods: list[Step | CollectiveCall | PackedDigest] = [packed, *steps, *calls]
    if not all(0 <= one.end_ns - one.start_ns < LATEST_NS >> 2 for one in periods):
        raise MalformedError("a period of its digest ends before it starts")
    return Digest(
        packed.start_ns,
        packed.end_ns,
        _unpack_tables(packed),
        {(name, device): value for name, device, value in packed.readings},
        steps,
        list(map(_unpack_incident, packed.incidents)),
        _unpack_incident(packed.hang) if packed.hang else None,
        calls,
        {one[0]: CollectiveCall(*one) for one in packed.entered},
        [ThreadStack(*one) for one in packed.stacks if one[1]],
    )
