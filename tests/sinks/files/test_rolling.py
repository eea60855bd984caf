"""Rolling, retention, crashes and full disks."""

import errno
import gc
import gzip
import os
import random
import resource
import signal
import sys
import time
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import trio
import trio.testing
from kinestream.sinks.chrome.flight_recorder import FlightRecorder
from kinestream.sinks.chrome.repair import repair_folder
from kinestream.sinks.chrome.retention import Retention
from kinestream.stream.config.trace_ids import TraceIds
from kinestream.stream.model.batch import Batch
from kinestream.stream.model.kinds import Kind
from kinestream.stream.model.process import Process
from kinestream.stream.model.rows import Rows
from kinestream.stream.runtime.history import History

from tests.sinks.files.disk import EPOCH_NS, SECOND, Disk, ids_in
from tests.support import ROOT, Traces, eventually, read_trace, trace_paths


def test_late_record_reaches_its_window_within_the_grace_and_the_open_one_after(tmp_path):
    disk = Disk(tmp_path, roll_seconds=10)
    disk.write(0)
    disk.write(10.5, length_s=5)  # unsplit, in the window where it ends
    disk.write(9, clock_s=11)
    disk.write(8, clock_s=13)
    assert [ids_in(trace) for trace in disk.close().files] == [[1, 3], [2, 4]]


def test_roll_by_size_closes_the_window_for_all_processes_with_no_gap_or_duplicate(tmp_path):
    disk = Disk(tmp_path, roll_mb=0.05)
    for tick in range(10):
        disk.write(tick / 10, rank=1)
        disk.write(tick / 10, count=500)
    traces = disk.close()
    assert sorted(n for trace in traces.files for n in ids_in(trace)) == list(range(1, 5011))
    assert all(len(gzip.decompress(path.read_bytes())) < 55_000 for path in traces.paths)
    assert sum("rank1" in path.name for path in traces.paths) == 10
    bases = {
        (path.parent, trace["baseTimeNanoseconds"])
        for path, trace in zip(traces.paths, traces.files, strict=True)
    }
    assert len(bases) == len({folder for folder, _ in bases}) > 10


def test_nanoseconds_survive_a_year_of_uptime_and_a_span_of_weeks(tmp_path):
    disk, year_s = Disk(tmp_path), 365 * 86400
    disk.write(year_s, count=3)
    disk.write(year_s + 1, length_s=21 * 86400)
    events = disk.close().of("cpu_op")
    assert [one["start_ns"] - EPOCH_NS - year_s * SECOND for one in events] == [
        (1 - 21 * 86400) * SECOND,
        0,
        1,
        2,
    ]
    assert all(0 <= event["ts"] < 4 * 10**12 for event in events)


def test_retention_deletes_the_oldest_and_only_ever_our_own(tmp_path):
    earlier = Disk(tmp_path)
    earlier.write(-100, count=2000)
    (ours_from_before,) = earlier.close().paths
    foreign = [
        ours_from_before.with_name("host-rank9-9.pt.trace.json.gz"),
        tmp_path / "notes.txt",
        tmp_path / "captures" / ours_from_before.relative_to(tmp_path),
    ]
    foreign[2].parent.mkdir(parents=True)
    for path in foreign:
        path.write_bytes(
            ours_from_before.read_bytes()
            if "captures" in path.parts
            else gzip.compress(b'{"traceEvents": []}')
        )
    disk = Disk(tmp_path, roll_seconds=1, keep_mb=0.05)
    for second in range(30):
        disk.write(second, count=1000)
    disk.writer.close()
    kept = [path for path in trace_paths(tmp_path) if path not in foreign]
    assert all(path.exists() for path in foreign) and not ours_from_before.exists()
    assert 30_000 < sum(path.stat().st_size for path in kept) <= 50_000
    assert [n for path in kept for n in ids_in(read_trace(path))] == list(
        range(30_001 - 1000 * len(kept), 30_001)
    )
    assert len(os.listdir(tmp_path)) == len(kept) + 3  # no empty window is left


def test_a_thousand_rolls_leave_memory_and_open_files_flat(tmp_path):
    disk, sizes = Disk(tmp_path, roll_seconds=1, keep_mb=0.005), []
    tracemalloc.start()
    try:
        for second in range(1000):
            disk.write(second, count=5)
            if second in (199, 999):
                gc.collect()  # also empties Python's free lists, which are no leak
                sizes.append((tracemalloc.get_traced_memory()[0], len(os.listdir("/proc/self/fd"))))
    finally:
        tracemalloc.stop()
    disk.close()
    assert disk.writer.finished_files == 1000
    assert sizes[1][0] - sizes[0][0] < 100_000 and sizes[1][1] <= sizes[0][1]


def test_full_disk_is_reported_and_counted_and_writing_resumes(tmp_path, monkeypatch):
    def torn_write(fd, data, offset):
        os.lseek(fd, offset, os.SEEK_SET)
        os.write(fd, data[:9])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    disk = Disk(tmp_path, roll_seconds=10)
    disk.write(0)
    with monkeypatch.context() as full:
        full.setattr(os, "pwrite", torn_write)
        for second in (1, 11, 15):  # in an open file, in a new one, and past the first one's end
            disk.write(second, count=10)
        assert trace_paths(tmp_path) == []
    disk.write(16)
    traces = disk.close()
    assert [ids_in(trace) for trace in traces.files] == [[1], [32]]
    assert disk.ledger.counts() == {("trace_file", "disk_full"): 30}
    assert traces.dropped() == {"disk_full": 30}
    assert sum("No space left" in (text or "") for text in disk.said) == 1
    assert "writing traces again" in disk.said and not list(tmp_path.rglob("*.part"))


TICKING = """
    import nvtx
    while word := input():
        nvtx.mark(word)
"""


def test_agent_that_cannot_write_goes_on_serving_and_then_resumes(run):
    job = run(TICKING, "--activities", "instant")
    job.get("healthz")
    resource.prlimit(job.agent_pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
    job.tell("lost")
    job.says("cannot write traces in kinestream-traces: File too large")
    assert job.metric("activities_total", kind="instant") == 1
    assert eventually(lambda: job.metric("dropped_total", stage="trace_file")) == 1
    resource.prlimit(job.agent_pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    job.tell("kept\n")
    assert job.succeeds().traces().names("instant") == ["kept"]


def test_live_windows_are_aligned_across_processes_and_each_file_stands_alone(kinestream):
    ranks = 'for rank in 0 1; do RANK=$rank WORLD_SIZE=2 "$0" -c "$1" & done; wait'
    script = "import nvtx, time\nfor n in range(300): nvtx.mark(str(n)); time.sleep(0.005)"
    job = kinestream("run", "--roll-seconds", 0.5, "--", "sh", "-c", ranks, sys.executable, script)
    traces = job.succeeds().traces()
    assert Counter(traces.names("instant")) == {str(n): 2 for n in range(300)}
    windows = {path.relative_to(job.folder).parts[0] for path in traces.paths}
    assert len(windows) > 2 and all(name.endswith((".000000Z", ".500000Z")) for name in windows)
    for trace in traces.files:
        assert trace["distributedInfo"]["world_size"] == 2 and trace["group_trace_id"]
        assert "thread_name" in [event["name"] for event in trace["traceEvents"]]


def test_unwritable_folder_is_named_at_once_and_the_job_never_starts(run):
    job = run("print('ran')", "--trace-dir", "/proc/self/traces").finish()
    assert (job.status, job.stdout) == (
        1,
        "",
    ) and "cannot write traces in /proc/self/traces" in job.stderr


def part_text(folder):
    try:
        return b"".join(gzip.decompress(path.read_bytes()) for path in folder.rglob("*.part"))
    except (OSError, EOFError):
        return b""


def test_next_start_repairs_a_killed_agents_files_and_not_a_running_ones(run, kinestream, tmp_path):
    dead, alive = run(TICKING, "--roll-seconds", 10**6), run(TICKING, "--roll-seconds", 10**6)
    dead.tell("flushed")
    alive.tell("running")
    eventually(lambda: all(word in part_text(dead.folder) for word in (b"flushed", b"running")))
    dead.kill()
    replay = kinestream("replay", dead.folder, "--speed", "max", "--trace-dir", "copy").succeeds()
    assert sorted(Traces(tmp_path / "copy").names("instant")) == ["flushed", "running"]
    assert "is cut short" in replay.stderr

    assert kinestream("run", "--", "true").succeeds().stderr.count("repaired") == 1
    assert [
        (t["kinestream_repaired"], e["name"])
        for t in dead.traces().files
        for e in t["traceEvents"]
        if e["ph"] == "i"
    ] == [(True, "flushed")]
    alive.tell("still running\n")
    assert alive.succeeds().traces().names("instant").count("still running") == 1


def test_part_cut_at_any_byte_is_repaired_up_to_its_last_whole_write(tmp_path):
    disk, ends = Disk(tmp_path / "whole"), []
    for second in range(3):
        disk.write(second)
        (part,) = tmp_path.rglob("*.part")
        ends.append(part.stat().st_size)
    whole = disk.close().paths[0].read_bytes()
    cut = tmp_path / "cut" / part.relative_to(tmp_path / "whole")
    cut.parent.mkdir(parents=True)
    for size in [*range(ends[0], len(whole), 7), len(whole)]:
        cut.write_bytes(
            whole[:size] + b"\xaa" * (size % 3)
        )  # a crash of the host can leave garbage
        list(repair_folder(tmp_path / "cut", pytest.fail))
        assert ids_in(read_trace(cut.with_suffix(""))) == [
            n for n, end in enumerate(ends, 1) if end <= size
        ]
        cut.with_suffix("").unlink()


def test_fifty_kills_at_random_moments_leave_no_invalid_finished_file(start, tmp_path):
    # Forked from one interpreter, since fifty fresh ones would spend their time importing.
    job = start(
        sys.executable,
        "-c",
        "from tests.sinks.files.test_rolling import kill_writers; kill_writers()",
        PYTHONPATH=ROOT,
    )
    job.succeeds()
    finished, parts = trace_paths(tmp_path), list(tmp_path.rglob("*.part"))
    assert len(finished) > 50 and len(parts) >= 50
    assert all(ids_in(read_trace(path)) for path in finished)
    for part in parts:
        os.utime(part, (0, 0))
    list(repair_folder(tmp_path, pytest.fail))
    assert not list(tmp_path.rglob("*.part"))
    by_writer = {}
    for trace in Traces(tmp_path).files:
        by_writer.setdefault(trace["trace_id"], []).extend(ids_in(trace))
    assert all(Counter(ids) == Counter(range(1, len(ids) + 1)) for ids in by_writer.values())


def kill_writers():
    moments = random.Random(1)
    for _ in range(50):
        reading, writing = os.pipe()
        if (pid := os.fork()) == 0:
            disk = Disk(Path(), roll_seconds=1)
            for tick in range(100_000):
                disk.write(tick / 2, count=50)
                if tick == 8:
                    os.write(writing, b".")
            os._exit(1)
        os.read(reading, 1)
        time.sleep(moments.uniform(0, 0.03))
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def test_capture_last_saves_recent_history_also_with_no_trace(run, kinestream, cli, tmp_path):
    job = run(TICKING, "--no-trace")
    viewer = job.viewer()
    job.tell("old")
    (old,) = viewer.wait_for(lambda: viewer.activities("instant"))
    viewer.wait_for(lambda: viewer.batches[-1].clock_ns > old.end_ns + 4 * SECOND)
    job.tell("recent")
    viewer.wait_for(lambda: len(viewer.activities("instant")) == 2)
    cli("capture", job.url, "--last", 3.5, "-o", "short").succeeds()  # which starts at once
    kinestream("capture", job.url, "--last", 600, "-o", "long").succeeds()
    assert Traces(tmp_path / "short").names("instant") == ["recent"]
    assert Traces(tmp_path / "long").names("instant") == ["old", "recent"]
    job.tell()
    assert not job.succeeds().folder.exists()


def test_capture_last_shows_where_a_job_is_stuck_and_is_safe_from_retention(run, kinestream):
    script = """
        import kinestream
        kinestream.mark("long ago")
        with kinestream.span("stuck"):
            input()
        raise RuntimeError
    """
    job = run(script, "--keep-mb", 0.01)
    viewer = job.viewer()
    (mark,) = viewer.wait_for(lambda: viewer.activities("instant"))
    viewer.wait_for(lambda: viewer.batches[-1].clock_ns > mark.end_ns + SECOND)
    folders = job.folder, job.folder / "captures" / "mine"
    saved = [
        kinestream("capture", job.url, "--last", 0.5, "-o", one).succeeds().stdout.strip()
        for one in folders
    ]
    assert "saved the flight recorder" in job.finish().stderr
    for of_captures in (False, True):
        assert Retention(job.folder, 0, of_captures).enforce()
    for trace in map(read_trace, saved):
        events = [
            one for one in trace["traceEvents"] if one.get("cat") not in (None, "python_stack")
        ]
        assert [(event["name"], event["args"]["unfinished"]) for event in events] == [
            ("stuck", True)
        ]


@pytest.mark.parametrize("ending", ["raise RuntimeError", "sim.flush(); os.abort()"])
def test_crash_saves_the_flight_recorder(simulate, ending):
    script = (
        f"import os\nwith sim.annotation('fatal'):\n    sim.launch('last'); sim.wait(); {ending}"
    )
    job = simulate(script, "--no-trace").finish()
    assert (
        job.status
        and "crash: saved the flight recorder in kinestream-traces/captures/crash/" in job.stderr
    )
    assert Traces(job.folder / "captures").names("user_annotation", "kernel") == ["fatal", "last"]
    assert trace_paths(job.folder) == []


def test_flight_recorder_has_a_quota_of_its_own(tmp_path):
    disk = Disk(tmp_path, keep_mb=0.1)
    history = History()
    recorder = FlightRecorder(
        disk.destination, 0.1, history, TraceIds(), disk.ledger, disk.observers
    )

    async def main():
        for second in range(0, 600, 80):
            ends = EPOCH_NS + second * SECOND + np.arange(1500)
            rows = Rows.of(
                kind=Kind.CPU_OP, name="op", id=range(1, 1501), start_ns=ends, end_ns=ends
            )
            history.add(Batch(disk.processes[0], rows, int(ends[-1])))
            await recorder.save("hang")

    trio.run(main)
    kept = trace_paths(tmp_path / "captures")
    assert 0 < len(kept) < 8 and sum(path.stat().st_size for path in kept) <= 25_000
    assert read_trace(kept[-1])["traceEvents"][-1]["start_ns"] > EPOCH_NS + 560 * SECOND


def test_history_is_bounded_whether_rows_share_their_text_or_not():
    process, history = Process(1), History(limit_bytes=1 << 20)
    for number in range(200):
        history.add(Batch(process, Rows.of(name=[f"{number} {n:01000}" for n in range(100)]), 0))
    assert 5 < len(history.batches()) <= 11 and history.forgotten_ns == 0
