"""Writers get a process as it was when its batch was made, and never read the live one."""

import contextlib
import gzip
import json
import pickle
import threading
from collections import deque
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import trio
from kinestream.sinks.chrome.capture import Capture, scheduled_capture
from kinestream.sinks.chrome.excerpt import excerpt
from kinestream.sinks.chrome.file import Destination
from kinestream.sinks.chrome.flight_recorder import FlightRecorder
from kinestream.sinks.chrome.rolling import RollingFiles
from kinestream.sinks.files.free_space import FreeSpace
from kinestream.sinks.nats.packer import Packer
from kinestream.sinks.store.drafts import Drafts
from kinestream.sinks.store.sink import StoreSink
from kinestream.sinks.store.writer import StoreWriter
from kinestream.stream.config.capture_request import Request
from kinestream.stream.config.settings import Config
from kinestream.stream.config.trace_ids import TraceIds
from kinestream.stream.model.batch import Batch, Shipment
from kinestream.stream.model.kinds import Kind
from kinestream.stream.model.losses import Ledger
from kinestream.stream.model.process import MAX_LANE_NAMES, Process
from kinestream.stream.model.rows import Rows
from kinestream.stream.recording.excerpts import Excerpt
from kinestream.stream.runtime.control import Control
from kinestream.stream.runtime.history import History
from kinestream.stream.runtime.observers import Event, Observers
from kinestream.stream.runtime.pipeline import Pipeline
from kinestream.stream.runtime.status import Status
from kinestream.stream.runtime.supervisor import NamedSink
from kinestream.stream.wire.nats.envelopes import decode_message

from tests.sinks.files.disk import EPOCH_NS, Disk
from tests.stores import sql
from tests.support import Traces

AS_IT_WAS = {"rank": 3, "job": "then", "simulated": False, "thread": "worker", "mark": 1}


@pytest.fixture
def observers():
    with contextlib.closing(Observers(lambda _: None)) as observers:
        yield observers


def ops(start=0, end=1, tid=5):
    times = {"start_ns": EPOCH_NS + start, "end_ns": EPOCH_NS + end}
    return Rows.of(kind=Kind.CPU_OP, name="op", pid=1, tid=tid, **times)


def batch_of(process, rows, **more):
    return Batch(process, rows, EPOCH_NS + 100, **more)


def process_with(other_threads, sort=Process):
    process = sort(1, "host", rank=3, job="then", started_ns=EPOCH_NS, header={"mark": 1})
    process.name_thread(1, 5, "worker")
    for tid in range(100, 100 + other_threads):
        process.name_thread(1, tid, f"pool {tid}")
    return process


def thread_names(trace):
    named = (event for event in trace["traceEvents"] if event["name"] == "thread_name")
    return {event["tid"]: event["args"]["name"] for event in named}


def in_trace(trace):
    own, rank = trace["kinestream"] | trace.get("kinestream_role", {}), trace["distributedInfo"]
    assert not own["helper"] and "later" not in trace
    found = rank["rank"], own["job"], own["simulated"], thread_names(trace)[5], trace["mark"]
    return dict(zip(AS_IT_WAS, found, strict=True))


def by_rolling_files(batch, folder, observers):
    (disk := Disk(folder)).writer.write([batch])
    (trace,) = disk.close().files
    return in_trace(trace)


def by_flight_recorder(batch, folder, observers):
    (history := History()).add(batch)
    recorder = FlightRecorder(Destination(folder), 100, history, TraceIds(), Ledger(), observers)
    trio.run(recorder.save, "hang")
    (trace,) = Traces(folder / "captures").files
    return in_trace(trace)


def by_download(batch, folder, observers):
    return in_trace(json.loads(gzip.decompress(excerpt([Excerpt(batch, None, [])], {}))))


def by_store(batch, folder, observers):
    writer = StoreWriter(Drafts(folder / "store", None), 1e9, Ledger(), observers)
    writer.add(batch)
    writer.commit(is_last=True)
    ((*found, details),) = sql(folder, "select rank, job, simulated, details from processes")
    assert sql(folder, "select rank from activities") == [(3,)]
    details = json.loads(details)
    names = {tid: name for _, tid, name in details["threads"]}
    return dict(zip(AS_IT_WAS, (*found, names[5], details["header"]["mark"]), strict=True))


def by_nats(batch, folder, observers):
    (message,) = Packer(False).pack([batch])
    assert message.subject == "kinestream.then.host"
    (process,) = (sent.process for sent in decode_message(message.data)[1])
    found = process.rank, process.job, process.simulated, process.thread_names[1, 5]
    return dict(zip(AS_IT_WAS, (*found, process.header["mark"]), strict=True))


@pytest.mark.parametrize("other_threads", [0, 500])
@pytest.mark.parametrize(
    "write", [by_rolling_files, by_flight_recorder, by_download, by_store, by_nats]
)
def test_what_is_written_is_what_the_batch_had(tmp_path, observers, write, other_threads):
    batch = batch_of(process := process_with(other_threads), ops())
    process.rank, process.job, process.helper, process.simulated = 4, "now", True, True
    process.header.update(mark=2, later=True)
    process.name_thread(1, 5, "renamed")
    assert write(batch, tmp_path, observers) == AS_IT_WAS


def test_a_later_batch_brings_a_change_to_its_file_even_if_it_is_empty(tmp_path):
    disk, process = Disk(tmp_path), process_with(0)
    disk.writer.write([batch_of(process, ops())])
    process.helper, process.header = True, {"later": True}
    disk.writer.write([batch_of(process, Rows())])
    traces = disk.close()
    assert traces.files[0]["later"] and traces.files[0]["kinestream_role"]["helper"]
    assert [path.parent.name for path in traces.paths] == ["helpers"]


def test_a_saved_history_has_one_file_for_a_process_that_learned_its_rank(tmp_path, observers):
    history, process = History(), process_with(500)
    history.add(batch_of(process, ops(tid=100)))
    process.rank = 6
    history.add(batch_of(process, ops(tid=101)))
    recorder = FlightRecorder(Destination(tmp_path), 100, history, TraceIds(), Ledger(), observers)
    trio.run(recorder.save, "hang")
    (trace,) = Traces(tmp_path / "captures").files
    assert trace["distributedInfo"]["rank"] == 6
    assert thread_names(trace) == {100: "pool 100", 101: "pool 101"}


def test_batches_of_thousands_of_threads_stay_small_and_lose_no_name(tmp_path):
    disk, process = Disk(tmp_path), process_with(MAX_LANE_NAMES - 1)
    batches = [batch_of(process, ops(tid=tid)) for tid in (100, 4000, 8000)]
    assert all(len(pickle.dumps(batch.snapshot)) < 1000 for batch in batches)
    disk.writer.write(batches)
    assert thread_names(disk.close().files[0]) == {tid: f"pool {tid}" for tid in (100, 4000, 8000)}


def test_an_extra_lane_is_not_shared_with_a_replayed_one_that_comes_later(tmp_path):
    disk, process = Disk(tmp_path), process_with(500)
    process.name_thread(1, 10**9, "replayed +1")
    disk.writer.write([batch_of(process, Rows.concat([ops(0, 10), ops(5, 15)]))])
    disk.writer.write([batch_of(process, ops(1, 9, tid=10**9))])
    names = thread_names(disk.close().files[0])
    assert sorted(names.values()) == ["replayed +1", "worker", "worker +1"]


def test_a_batch_for_another_process_describes_that_one():
    batch = batch_of(process_with(0), ops())
    assert replace(batch, final=True).snapshot is batch.snapshot
    assert replace(batch, process=Process(9, rank=7)).snapshot.rank == 7


STRAYS = []


class Watched:
    """Notes each use by another thread than the pipeline's. A process's `key` is its identity."""

    def __getattribute__(self, name):
        if name != "key" and threading.current_thread() is not threading.main_thread():
            STRAYS.append(name)
        return super().__getattribute__(name)


def test_no_writer_thread_touches_a_process_the_ids_or_the_notes(tmp_path, observers):
    process = process_with(0, type("WatchedProcess", (Watched, Process), {}))
    ids = type("WatchedIds", (Watched, TraceIds), {})()
    notes = type("WatchedNotes", (Watched, deque), {})()
    config, status, history = Config(), Status(live=False), History()
    ledger, control, traces = status.ledger, Control(config.collection), Destination(tmp_path)
    files = RollingFiles(config, traces, ledger, observers, live=False, notes=notes)
    store = StoreSink(tmp_path / "store", 1e9, FreeSpace(tmp_path, 0), status, observers)
    asked = Destination(tmp_path / "captures/asked"), Request(seconds=1)
    capture = partial(scheduled_capture, Capture(*asked, "group", ledger, observers), control)

    async def nats(batches):
        async for batch in batches:
            assert await trio.to_thread.run_sync(list, Packer(False).pack([batch]))

    async def main():
        sinks = {"trace": files.sink, "store": store.sink, "capture": capture, "nats": nats}
        named = [NamedSink(*sink) for sink in sinks.items()]
        pipeline = Pipeline(config, control, status, observers, named, history=history, ids=ids)
        send, receive = trio.open_memory_channel(1)
        with send:
            send.send_nowait(Shipment(process, ops(), clock_ns=EPOCH_NS + 100, final=True))
        await pipeline.run(receive)
        await FlightRecorder(traces, 100, history, ids, ledger, observers).save("hang")
        assert list(tmp_path.glob("captures/hang/*/*.gz"))

    ids.trace_id = "ours"
    notes.append(Event("message", {"level": "warning", "text": "look"}))
    trio.run(main)
    assert not STRAYS and not ledger.listed()
    (trace,) = Traces(tmp_path).files
    assert trace["trace_id"] == "ours" and in_trace(trace) == AS_IT_WAS
    assert "warning: look" in [event["name"] for event in trace["traceEvents"]]
    assert sql(tmp_path, "select trace_id from processes") == [("ours",)]
    assert len(Traces(tmp_path / "captures/hang").files) == 1


def test_a_header_with_nan_reaches_a_hub():
    process = Process(1, header={"loss": float("nan"), "mark": 1})
    (message,) = Packer(False).pack([batch_of(process, ops())])
    assert decode_message(message.data)[1][0].process.header == {"loss": "NaN", "mark": 1}


def test_a_name_of_a_subclass_of_str_is_written(tmp_path):
    rows = ops().replace(name=np.array([np.str_("from NumPy")], object))
    assert type(rows["name"][0]) is np.str_
    (disk := Disk(tmp_path)).writer.write([batch_of(Process(1), rows)])
    assert disk.close().names("cpu_op") == ["from NumPy"]
