"""The collector's protocol: layout, any split, and any damage."""

import dataclasses
import itertools
import subprocess

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kinestream.sinks.chrome.document import Document
from kinestream.sources.collector import frames
from kinestream.sources.collector.decoder import Decoder
from kinestream.sources.collector.gathering import Gatherer, Pace
from kinestream.stream.link.correlator import Correlator
from kinestream.stream.link.gpu_spans import GpuSpans
from kinestream.stream.model.batch import Batch
from kinestream.stream.model.kinds import Kind
from kinestream.stream.model.process import Process
from kinestream.stream.model.rows import Rows
from kinestream.stream.runtime.totals import Totals
from kinestream.stream.wire.websocket import activity_messages

from tests.support import ROOT


def test_record_dtype_matches_the_c_struct(tmp_path):
    checks = [f'static_assert(sizeof(struct ks_record) == {frames.RECORD.itemsize}, "");']
    checks += [f'static_assert(sizeof(struct ks_shipment) == {frames.SHIPMENT.size}, "");']
    checks += [f'static_assert(sizeof(struct ks_orders) == {frames.ORDERS.size}, "");']
    for name, (_, offset) in frames.RECORD.fields.items():
        checks.append(f'static_assert(offsetof(struct ks_record, {name}) == {offset}, "{name}");')
    (tmp_path / "check.c").write_text(
        "\n".join(["#include <stddef.h>", '#include "wire.h"', *checks])
    )
    command = ["cc", "-fsyntax-only", "-I", ROOT / "sources/collector/native", tmp_path / "check.c"]
    assert subprocess.run(command, capture_output=True, text=True).stderr == ""


def shipment_frame(call_end_ns=20):
    texts = [
        (1, 0, b"op"),
        (2, 2, b"_Z3addPf"),
        (3, 4, bytes(56)),
        (4, 1, b'{"a":1}'),
        (5, 7, b"\2\0\0\0\1\0\0\0"),
    ]
    records = np.zeros(7, frames.RECORD)
    records["kind"] = [
        Kind.CPU_OP,
        frames.EXTERNAL,
        Kind.CUDA_RUNTIME,
        Kind.KERNEL,
        Kind.CUDA_SYNC,
        frames.CUDA_EVENT,
        Kind.USER_ANNOTATION,
    ]
    records["start_ns"], records["end_ns"], records["id"], records["value"] = 10, 20, 5, 5
    records["name"], records["detail"] = [1, 0, 1, 2, 5, 0, 1], [4, 0, 0, 3, 5, 0, 0]
    records["flags"][-1], records["end_ns"][2] = frames.OPEN, call_end_ns
    content = b"".join(text for *_, text in texts)
    head = frames.SHIPMENT.pack(
        30, 0, *[0] * 5, 1, 1, frames.COMPLETE | frames.GPU_ON, 7, len(texts), len(content)
    )
    heads = b"".join(frames.TEXT_HEAD.pack(number, len(text), sort) for number, sort, text in texts)
    return frames.frame(frames.FrameType.SHIPMENT, head + records.tobytes() + heads + content)


def digest(chunks):
    """Take bytes through everything that a shipment's content reaches."""
    process = Process(1, "host", started_ns=1)
    reader, decoder = frames.FrameReader(), Decoder(process, lambda _: None)
    read = [frame for chunk in chunks for frame in reader.feed(chunk)]
    shipments = [decoder.decode(frame, 0) for frame in read if not isinstance(frame, dict)]
    correlator, spans, seen = Correlator(capacity=64), GpuSpans(), []
    for shipment in [*shipments, decoder.finish(reader.unfinished_records(), 0)]:
        rows = correlator.feed(shipment)
        batch = Batch(
            process,
            Rows.concat([rows, spans.feed(rows, shipment)]),
            0,
            shipment.open_spans,
            shipment.losses,
        )
        Totals().add(batch.rows)
        list(activity_messages(batch))
        if len(batch):
            list(Document(batch.snapshot, 0, {}).event_texts(batch.rows))
        seen += batch
    return seen


@pytest.mark.parametrize(("end_ns", "durations"), [(3, [0]), (0, [])])
def test_call_during_which_the_clock_is_set_back_is_kept_but_not_one_with_no_end(end_ns, durations):
    seen = digest([shipment_frame(call_end_ns=end_ns)])
    assert [one.end_ns - one.start_ns for one in seen if one.kind == Kind.CUDA_RUNTIME] == durations


@given(st.lists(st.integers(0, 2 * len(shipment_frame())), max_size=8))
def test_any_split_of_the_bytes_decodes_alike(cuts):
    data, cuts = shipment_frame() * 2, [0, *sorted(cuts), None]
    seen = digest(data[first:last] for first, last in itertools.pairwise(cuts))
    assert [(one.name, one.op) for one in seen if one.kind == Kind.KERNEL] == [
        ("add(float*)", "op")
    ] * 2


@settings(max_examples=600)
@given(st.randoms(use_true_random=True))
@pytest.mark.fuzz
def test_damaged_frame_is_refused_or_gives_sound_activities(random):
    data = bytearray(shipment_frame())
    for _ in range(random.randint(1, 6)):
        data[random.randrange(len(data))] = random.choice(
            [0, 1, 4, 9, 127, 128, 255, random.randrange(256)]
        )
    try:
        seen = digest([data])
    except frames.ProtocolError:
        return
    assert all(0 < one.start_ns <= one.end_ns for one in seen)


def test_records_of_a_frame_that_was_cut_short_are_counted():
    reader, decoder = frames.FrameReader(), Decoder(Process(1), print)
    assert list(reader.feed(shipment_frame()[:-1])) == []
    (loss,) = decoder.finish(reader.unfinished_records(), 0).losses
    assert (loss.reason, loss.count) == ("job_died_mid_frame", 7)


def test_oversized_frame_is_refused_by_its_header():
    with pytest.raises(frames.ProtocolError, match="is over"):
        list(
            frames.FrameReader().feed(
                frames.FRAME.pack(frames.MAGIC, 1, 2, frames.MAX_FRAME_BYTES + 1)
            )
        )


def busy_shipment(number, **changes):
    """300 ops, and one span that is open."""
    records = np.zeros(301, frames.RECORD)
    records["kind"], records["start_ns"], records["end_ns"] = Kind.CPU_OP, 10, 20
    records["id"], records["flags"][0] = np.arange(301) + 1000 * number, frames.OPEN
    raw = frames.RawShipment(100 + number, 0, (0,) * 5, 0, 0, frames.COMPLETE, records, [])
    return dataclasses.replace(raw, **changes)


def test_watched_shipments_are_joined_only_while_several_collectors_are_busy():
    own, other = Gatherer(pace := Pace(lambda: True)), Gatherer(pace)
    assert len(other.add(busy_shipment(1), 0.0)) == 1
    assert own.add(busy_shipment(1), 0.0) == own.add(busy_shipment(2), 0.03) == []
    (joined,) = own.add(busy_shipment(3), own.due_s)
    shipment = Decoder(Process(1), print).decode(joined, 0)
    assert len(shipment.rows) == 900 and shipment.watermark_ns == 103
    assert shipment.open_spans["id"].tolist() == [3000]
    assert len(own.add(busy_shipment(4), 5.0)) == 1


def test_a_busy_process_comes_in_blocks_until_someone_watches_or_it_goes_quiet():
    watchers = []
    own = Gatherer(Pace(lambda: bool(watchers)))
    assert not any(own.add(busy_shipment(at), at / 10) for at in range(10))
    (block,) = own.add(busy_shipment(10), 1.0)
    assert len(Decoder(Process(1), print).decode(block, 0).rows) == 3300
    quiet = busy_shipment(12, records=np.zeros(0, frames.RECORD))
    assert not own.add(busy_shipment(11), 1.1) and own.add(quiet, 1.2)
    assert not own.add(busy_shipment(13), 1.3)
    watchers.append("a page")
    assert own.add(busy_shipment(14), 1.4) and own.add(busy_shipment(15), 1.5)


@pytest.mark.parametrize(
    "change",
    [
        {"dropped": (1, 0, 0, 0, 0)},
        {"serial": 2},
        {"flags": 0},
        {"flags": frames.COMPLETE | frames.GOODBYE},
        {"watermark_ns": 1},
        {"texts": [(frames.TEXT_IDS, 0, b"good for one frame")]},
    ],
)
def test_unusual_shipment_is_neither_held_nor_joined(change):
    own, other = Gatherer(pace := Pace(lambda: True)), Gatherer(pace)
    other.add(busy_shipment(1), 0.0)
    first, second = busy_shipment(1), busy_shipment(2, **change)
    assert own.add(first, 0.0) == []
    assert list(map(id, own.add(second, 0.0))) == [id(first), id(second)]
