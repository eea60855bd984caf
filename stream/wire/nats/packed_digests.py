"""Digests between hosts, so that a hub shows the answers that the host has computed."""

import itertools
from typing import Any, cast

import msgspec
import numpy as np

from ...analysis.incidents.policy import POLICIES, policy_of
from ...analysis.tables.declarations import STORED, RowKey
from ...analysis.tables.view import coverage_of
from ...analysis.time.idle import CAUSES
from ...analysis.time.split import PARTS
from ...columns.table import Array
from ...model.digest import PHASES, CollectiveCall, Digest, Step, Tables
from ...model.extent import CPU, DevicePeriod, Extent
from ...model.incident import Incident
from ...model.interruption import Interruption, joined
from ...model.metadata import encode_metadata
from ...model.rows import LATEST_NS
from ...model.stacks import ThreadStack
from ...model.tally import OTHER, Tally
from ...model.text import valid_unicode
from .packed_rows import pack_outlines, shared_texts, unpack_outlines
from .schema import MalformedError, PackedDigest, PackedIncident


def _pack_incident(incident: Incident) -> PackedIncident:
    text, details = valid_unicode(incident.text), b"{%b}" % encode_metadata(incident.details)
    return cast(Any, incident.type), incident.start_ns, incident.end_ns, text, details


def pack_digest(digest: Digest) -> PackedDigest:
    tables, longest = list[tuple[str, int, list[str], bytes]](), []
    for key, tally in digest.tables.items():
        if key[0] in STORED:
            if tally.longest is not None:
                longest.append((len(tables), tally.longest.astype("<i8").tobytes()))
            names = list(map(valid_unicode, tally.names))
            tables.append((*key, names, tally.values.astype("<i8").tobytes()))
    steps, incidents = digest.steps, list(map(_pack_incident, digest.incidents))
    paces = [step.gpu_pace_ns for step in steps]
    phases = [[step.phases[name] for name in PHASES if step.phases] for step in steps]
    loads = [step.load for step in steps]
    is_full = ("coverage", CPU) not in digest.tables and all(step.is_full for step in steps)
    return PackedDigest(
        digest.start_ns,
        digest.end_ns,
        tables,
        [(*key, value) for key, value in digest.readings.items()][:1024],
        [
            (*step[:3], [step.split[part] for part in PARTS if step.split], step.is_slow)
            for step in steps
        ],
        [packed for packed in incidents if policy_of(packed[0]).is_in_first_field],
        _pack_incident(digest.hang) if digest.hang else None,
        list(digest.collectives),
        [],
        [(valid_unicode(thread.name)[:1024], *thread[1:]) for thread in digest.stacks],
        longest,
        paces if any(paces) else [],
        [packed for packed in incidents if not policy_of(packed[0]).is_in_first_field],
        [] if is_full else [step.op_coverage for step in steps],
        digest.extent,
        phases if any(phases) else [],
        loads if any(load != 1 for load in loads) else [],
        digest.regular,
        digest.judged_ns,
        digest.is_moving,
        pack_outlines(digest.outlines),
        digest.calls,
        digest.ending,
        [*joined(digest.interruptions, 256)],
    )


def _unpack_incident(packed: tuple[str, int, int, str, bytes]) -> Incident:
    try:
        return Incident(*packed[:4], msgspec.json.decode(packed[4], type=dict[str, Any]))
    except (ValueError, RecursionError):
        raise MalformedError("an incident's details are not a JSON object") from None


def _unpack_tables(packed: PackedDigest) -> Tables:
    tables, longest = {}, dict(packed.longest)
    for at, (table, device, names, data) in enumerate(packed.tables):
        if table not in STORED or not names:  # a later release may have more
            continue
        declared, distinct = STORED[table], set(names)
        if len(data) != 8 * declared.columns.value * len(names) or len(distinct) < len(names):
            raise MalformedError("a table's names and values do not fit")
        values = np.frombuffer(data, "<i8").reshape(len(names), -1)
        is_known = distinct <= (declared.names or distinct)
        if not is_known or values.min() < 0 or values.max() > LATEST_NS >> 8:
            raise MalformedError("a table has a name or a value that it cannot have")
        names = list(map(shared_texts.__getitem__, names))
        tally = Tally(names, values, _unpack_longest(longest.get(at), len(names)))
        tables[table, device] = (
            tally.renamed(_known_cause) if declared.key is RowKey.CAUSE else tally
        )
    return tables


def _unpack_longest(data: bytes | None, rows: int) -> Array | None:
    if data is None:
        return None
    longest = np.frombuffer(data[: len(data) // 16 * 16], "<i8").reshape(-1, 2)
    if len(longest) != rows or longest[:, 0].min() < 0 or np.abs(longest).max() > LATEST_NS:
        raise MalformedError("a table's longest durations do not fit")
    return longest


def _known_cause(key: str) -> str:
    """A later release may have more causes of idle time."""
    return key if key.partition(":")[0] in (*CAUSES, OTHER) else "unknown:"


def unpack_digest(packed: PackedDigest) -> Digest:
    paces = itertools.chain(packed.gpu_paces, itertools.repeat(0))
    known = {name for name, policy in POLICIES.items() if not policy.is_of_job}
    later = (incident for incident in packed.more_incidents if incident[0] in known)
    tables = _unpack_tables(packed)
    overall = coverage_of([tables])  # which is all that an older host says
    coverages = packed.op_coverages or itertools.repeat(1.0 if overall is None else overall)
    steps = [
        Step(number, start, end, dict(zip(PARTS, split, strict=False)), is_slow, pace_ns, coverage)
        for (number, start, end, split, is_slow), pace_ns, coverage in zip(
            packed.steps, paces, coverages, strict=False
        )
    ]
    for at, times in zip(range(len(steps)), packed.phases, strict=False):
        if len(times) >= len(PHASES):
            steps[at] = steps[at]._replace(phases=dict(zip(PHASES, times, strict=False)))
    for at, load in zip(range(len(steps)), packed.loads, strict=False):
        steps[at] = steps[at]._replace(load=load)
    if len(steps) < len(packed.steps):
        raise MalformedError("its steps and their coverages do not fit")
    calls = list(map(CollectiveCall._make, packed.collectives))
    interruptions = list(map(Interruption._make, packed.interruptions))
    periods: list[Any] = [packed, *steps, *calls, *interruptions]
    if not all(0 <= period.end_ns - period.start_ns < LATEST_NS >> 2 for period in periods):
        raise MalformedError("a period of its digest ends before it starts")
    return Digest(
        packed.start_ns,
        packed.end_ns,
        tables,
        {(name, device): value for name, device, value in packed.readings},
        steps,
        list(map(_unpack_incident, [*packed.incidents, *later])),
        _unpack_incident(packed.hang) if packed.hang else None,
        calls,
        packed.calls,
        [ThreadStack(*thread) for thread in packed.stacks if thread[1]],
        packed.extent or _extent_of(tables, packed.start_ns, packed.end_ns),
        packed.regular,
        packed.judged_ns,
        packed.is_moving,
        unpack_outlines(packed.outlines),
        packed.ending,
        interruptions,
    )


def _extent_of(tables: Tables, start_ns: int, end_ns: int) -> Extent:
    """For a host that sends none."""
    devices = (device for table, device in tables if table == "idle")
    return Extent(tuple(DevicePeriod(device, start_ns, end_ns) for device in devices))
