"""What the release wrote is read whole."""

import gzip
import json
import shutil
import threading
from collections import Counter
from pathlib import Path

import kinestream as api
import msgpack
import pytest
from websockets.sync.server import serve

from tests.support import Traces, eventually, read_trace

FILES = Path(__file__).with_name("files")
ACTIVITIES = 426  # in the run that they all come from


def activities_in(events):
    kept = (one for one in events if one["ph"] != "M" and one["cat"] not in ("ac2g", "kinestream"))
    return Counter(
        (one["cat"], one["name"], one["start_ns"], one["end_ns"], repr(sorted(one["args"].items())))
        for one in kept
    )


@pytest.mark.parametrize("folder", ["window", "capture"])
def test_trace_files_replay_with_every_activity_and_argument(kinestream, folder):
    stored = Traces(FILES / folder)
    copy = kinestream("replay", FILES / folder, "--speed", "max").succeeds().traces()
    assert activities_in(copy.events) == activities_in(stored.events)
    counted = sum(one["kinestream_counts"]["activities"] for one in stored.files)
    assert activities_in(copy.events).total() == counted > 300


def test_part_file_is_read_as_it_is_and_finished_by_the_next_agent(kinestream, tmp_path):
    (part,) = (FILES / "part").rglob("*.part")
    (tmp_path / "whole.gz").write_bytes(part.read_bytes() + gzip.compress(b"]}"))
    stored = activities_in(read_trace(tmp_path / "whole.gz")["traceEvents"])
    report = json.loads(kinestream("report", part, "--json").succeeds().stdout)
    assert report["activities"] == stored.total() > 150

    shutil.copytree(FILES / "part", tmp_path / "kinestream-traces")
    assert activities_in(kinestream("run", "--", "true").succeeds().traces().events) == stored


def publish(nats, name):
    async def send(streams):
        await streams.add_stream(name="KINESTREAM", subjects=["kinestream.>"])
        for subject, headers, data in msgpack.unpackb((FILES / name).read_bytes()):
            await streams.publish(subject, data, headers=headers)
        return (await streams.stream_info("KINESTREAM")).state.last_seq

    return nats.use(send)


@pytest.mark.parametrize("name", ["nats.msgpack", "nats_summaries.msgpack"])
def test_a_hub_reads_the_messages(broker, kinestream, name):
    publish(nats := broker(), name)
    hub = kinestream("serve", "--subscribe", nats.url)
    eventually(lambda: hub.metric("activities_total") == ACTIVITIES and not hub.metric("processes"))
    assert hub.metric("kernel_duration_seconds_count", kernel="gemm") == 32
    assert (hub.metric("matched_collectives_total"), hub.metric("dropped_total")) == (16, 0)
    written = activities_in(hub.stop().succeeds().traces().events)
    if name == "nats.msgpack":
        assert written == activities_in(Traces(FILES / "window").events)


def test_a_hub_goes_on_from_the_position_that_the_release_kept(broker, kinestream, tmp_path):
    count = publish(nats := broker(), "nats.msgpack")
    kinestream("serve", "--subscribe", nats.url, "--trace-dir", "first")
    kept = eventually(lambda: next(tmp_path.glob("first/.hub-*.json"), None))
    position = json.loads((FILES / "hub_position.json").read_text())
    assert position["last"] == count
    position["created"] = json.loads(kept.read_text())["created"]  # which names this stream
    (tmp_path / "kinestream-traces").mkdir()
    (tmp_path / "kinestream-traces" / ".hub-12fd2cdf5069.json").write_text(json.dumps(position))
    hub = kinestream("serve", "--subscribe", nats.url)
    eventually(lambda: hub.is_ready() and hub.metric("activities_total") == ACTIVITIES)
    assert hub.stop().succeeds().traces().paths == []  # the earlier hub has written them


def test_subscribe_reads_a_recording_of_the_stream():
    def play(connection):
        with gzip.open(FILES / "ws.msgpack.gz") as file:
            for message in msgpack.Unpacker(file):
                connection.send(msgpack.packb(message))

    with serve(play, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with api.subscribe(f"http://127.0.0.1:{server.socket.getsockname()[1]}/") as stream:
            read = [one for batch in stream for one in batch]
    stored = activities_in(Traces(FILES / "window").events)
    assert Counter((one.category, one.name, one.start_ns, one.end_ns) for one in read) == Counter(
        key[:4] for key in stored.elements()
    )
    assert {(one.op, one.annotation) for one in read if one.name == "gemm"} == {
        ("aten::mm", "forward")
    }
