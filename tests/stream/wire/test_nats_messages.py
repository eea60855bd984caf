"""The messages between hosts. No I/O."""

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from isal import isal_zlib
from kinestream.sinks.chrome.document import Document
from kinestream.sinks.nats.packer import Packer
from kinestream.sinks.websocket.timeline.timeline import Timeline
from kinestream.sources.nats.remote_processes import RemoteProcesses
from kinestream.stream.config.broker import parse_broker
from kinestream.stream.model.batch import Batch
from kinestream.stream.model.digest import Digest
from kinestream.stream.model.losses import Ledger
from kinestream.stream.model.process import Process
from kinestream.stream.model.rows import Rows
from kinestream.stream.model.tally import tally_of
from kinestream.stream.runtime.fanout import Outlet
from kinestream.stream.runtime.history import History
from kinestream.stream.runtime.status import Status
from kinestream.stream.wire.nats.envelopes import MAGIC, decode_message

from tests.activities import MS, SECOND, Driver, annotation, kernel, metrics_sink, span

TIMES = st.integers(-(1 << 60), 1 << 60)


@given(st.lists(st.tuples(st.text(), TIMES, st.integers(0, 1 << 40), st.floats()), min_size=1))
def test_rows_cross_exactly(given_rows):
    names, starts, lengths, speeds = zip(*given_rows, strict=True)
    rows = span(list(names), starts, np.add(starts, lengths), gb_per_s=speeds, metadata=b'"a":1')
    (message,) = Packer(False).pack([Batch(Process(1), rows, 0)])
    (part,) = decode_message(message.data)[1]
    assert part.rows.columns.keys() == rows.columns.keys() | {"category"}  # an older hub needs it
    for name, column in rows.columns.items():
        np.testing.assert_array_equal(part[name], column)


def test_every_message_fits_the_broker_and_what_cannot_is_counted():
    noise = np.random.default_rng(0)
    names = [noise.bytes(size).hex() for size in [2000] * 900 + [600_000]]
    rows = Rows.concat([span(names, 1, 2), span("x", np.arange(20_000), 20_000)])
    messages = list(Packer(False).pack([Batch(Process(1), rows, 0)]))
    assert max(len(one.data) for one in messages) < (1 << 20) - 256
    roster = RemoteProcesses(ledger := Ledger(), print)
    batches = [batch for one in messages if one.data for batch in roster.take(one.data, 0)]
    assert sum(map(len, batches)) == len(rows) - 1 and not ledger.counts()
    assert [loss.count for batch in batches for loss in batch.losses] == [1]


def sample():
    driver = Driver(Process(1, "host", world_size=2, header={"a": 1}))
    rows = Rows.concat(
        [
            annotation("ProfilerStep#1", 0, 9 * MS),
            kernel("ncclKernel_AllReduce", MS, 2 * MS, metadata=b'"bytes":4'),
        ]
    )
    digest = driver.ship(SECOND, rows, final=True).digest
    (message,) = Packer(False).pack([Batch(driver.process, rows, SECOND, rows, digest=digest)])
    return message.data


def leaves(tree):
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield tree, key
        if isinstance(value, dict | list):
            yield from leaves(value)


ODD = st.sampled_from(
    [
        None,
        True,
        -1,
        0,
        3,
        1 << 62,
        -(1 << 62),
        1 << 63,
        1.5,
        float("nan"),
        "",
        '\n"',
        b"",
        b"[",
        [],
        {},
    ]
)


@given(st.integers(0, 10**6), ODD | st.binary(min_size=16, max_size=16), st.booleans())
@settings(max_examples=1500)
@pytest.mark.fuzz
def test_a_damaged_message_is_counted_or_harms_no_sink(at, value, is_summary):
    envelope = msgpack.unpackb(SAMPLE[len(MAGIC) :])
    entries = msgpack.unpackb(isal_zlib.decompress(envelope["entries"]))
    entries[0]["is_summary"] = is_summary
    places = list(leaves(entries))
    holder, key = places[at % len(places)]
    holder[key] = value
    envelope["entries"] = isal_zlib.compress(msgpack.packb(entries))
    status = Status()
    batches = RemoteProcesses(status.ledger, lambda _: None).take(
        MAGIC + msgpack.packb(envelope), 0
    )
    assert len(batches) + sum(status.ledger.counts().values()) == 1
    for batch in batches:
        status.answers.add(batch)
        (metrics := metrics_sink(status)).add(batch)
        metrics.snapshot()()
        (timeline := Timeline(History())).add(batch)
        timeline.flush()
        Document(batch.snapshot, 0, {}).header()


SAMPLE = sample()


def test_a_message_that_inflates_without_end_is_refused():
    envelope = msgpack.unpackb(SAMPLE[len(MAGIC) :])
    envelope["entries"] = isal_zlib.compress(bytes(200 << 20))
    said = []
    assert RemoteProcesses(Ledger(), said.append).take(MAGIC + msgpack.packb(envelope), 0) == []
    assert "holds over" in said[0]


def test_a_flooding_process_leaves_room_for_a_modest_one():
    outlet, flood, modest = Outlet("sink", Ledger(), 1000), Process(1), Process(2)
    for _ in range(5):
        outlet.offer(Batch(flood, span("x", np.arange(600), 600), 0))
        outlet.offer(Batch(modest, span("y", 1, 2), 0))
    assert (outlet.queued, outlet.dropped) == (1205, 1800)


@given(st.text(max_size=12), st.sampled_from(["nats://u:{}@h", "tls://{}@h:1,nats://[::1]", "{}"]))
@pytest.mark.fuzz
def test_a_brokers_url_is_read_or_refused_and_never_prints_its_secret(text, form):
    try:
        shown = repr(parse_broker(form.format(f"SECRET{text}")))
    except ValueError as error:
        shown = str(error)
    assert "secret" not in shown.lower()


def test_a_token_and_a_cluster_are_read():
    broker = parse_broker("nats://t%40k@a, tls://[::1]:5")
    assert (str(broker), broker.user, broker.password) == (
        "nats://a:4222,tls://[::1]:5",
        "t@k",
        None,
    )
    with pytest.raises(ValueError, match="nats://"):
        parse_broker("http://a")


def test_summaries_hold_back_a_helper_and_lose_none_of_its_counts():
    driver, packer, messages = Driver(Process(1, helper=True)), Packer(True), []
    for second in range(1, 71):
        batch = driver.ship(
            second * SECOND, span("op", second * SECOND, second * SECOND), final=second == 70
        )
        messages += packer.pack([batch])
    assert len(messages) == 3 and sum(one.activities for one in messages) == 70


def test_an_idle_cause_of_a_later_release_is_counted_as_unknown():
    idle = tally_of({"gc:": 1, "unknown:": 2, "cause to come:x": 4})
    batch = Batch(Process(1), Rows(), 0, digest=Digest(0, 1, {("idle", 0): idle}))
    (message,) = Packer(False).pack([batch])
    (received,) = decode_message(message.data)[1]
    assert received.digest.tables["idle", 0].column() == {"gc:": 1, "unknown:": 6}


def test_one_huge_name_costs_a_digest_none_of_its_sums():
    times = {"op:" + np.random.default_rng(0).bytes(30_000).hex(): 5, "python:": 7}
    (packer := Packer(False)).limit_to(10_000)
    digest = Digest(0, 1, {("idle", 0): tally_of(times)})
    (message,) = packer.pack([Batch(Process(1), Rows(), 0, digest=digest)])
    idle = decode_message(message.data)[1][0].digest.tables["idle", 0]
    assert idle.renamed(lambda key: key.partition(":")[0]).column() == {"op": 5, "python": 7}
