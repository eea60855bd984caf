"""Reads a made-up /proc and made-up cgroups, and real children where only the kernel can tell."""

import os
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st
from kinestream.sources.collector.host import reader
from kinestream.sources.collector.host.cgroups import Quota
from kinestream.sources.collector.host.meter import HostMeter, Reading
from kinestream.sources.collector.host.oom_kills import OomWatch
from kinestream.sources.collector.host.processes import Stat, Usage, stat_of, usage_of
from kinestream.sources.collector.host.reader import HostReader, Round
from kinestream.sources.collector.stacks.formats import SeenStack, Thread
from kinestream.sources.collector.stacks.lanes import StackLanes
from kinestream.stream.analysis.tables.view import as_shown
from kinestream.stream.model.batch import Shipment
from kinestream.stream.model.extent import CPU
from kinestream.stream.model.host import WORKERS, Limit, State
from kinestream.stream.model.kinds import Kind
from kinestream.stream.model.process import Process
from kinestream.stream.model.rows import Rows
from kinestream.stream.results.findings import findings_of

from tests.activities import MS, SECOND, Driver, annotation, span, tables_between
from tests.support import eventually

GB = 1 << 30
LOADING = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text if isinstance(text, bytes) else str(text).encode())
    return str(root)


def process(pid, cgroup="0::/job/step", name="python"):
    return {
        f"proc/{pid}/stat": f"{pid} ({name}) R" + " 1" * 49,
        f"proc/{pid}/status": "VmSize:\t900 kB\nRssAnon:\t40 kB\nRssFile:\t500 kB\nVmSwap:\t2 kB\n",
        f"proc/{pid}/cgroup": cgroup,
        "proc/meminfo": f"MemTotal: {64 << 20} kB\nMemAvailable: {50 << 20} kB\n",
    }


VERSION_2 = process(7) | {
    "sys/fs/cgroup/job/step/memory.max": "max\n",
    "sys/fs/cgroup/job/step/cpu.max": "max 100000\n",
    "sys/fs/cgroup/job/memory.max": 8 * GB,
    "sys/fs/cgroup/job/memory.current": 8 * GB,
    "sys/fs/cgroup/job/memory.stat": f"file {4 * GB}\ninactive_file {2 * GB}\nactive_file {GB}\n",
    "sys/fs/cgroup/job/cpu.max": "150000 100000\n",
    "sys/fs/cgroup/job/cpu.stat": "nr_periods 90\nnr_throttled 20\n",
}
# As in a container, which sees its own cgroup at the top.
VERSION_1 = process(7, "4:memory:/docker/a\n2:cpu,cpuacct:/docker/a\n0::/\n") | {
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 8 * GB,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": 8 * GB,
    "sys/fs/cgroup/memory/memory.stat": f"active_file 1\ntotal_active_file {3 * GB}\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "150000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
    "sys/fs/cgroup/cpu/cpu.stat": "nr_throttled 20\n",
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_a_cgroup_or_its_parent_limits_and_neither_cache_nor_mapped_files_count(tmp_path, files):
    reading = Round(write(tmp_path, files)).read({7: []})[7]
    assert reading.limits == {"cgroup": Limit(8 * GB, 3 * GB)}
    assert [*reading.quotas.values()] == [Quota(1.5, 2 * SECOND)]
    assert reading.own.private_bytes == 42 << 10


def test_ranks_share_a_cgroup_and_only_a_loaders_children_are_workers(tmp_path):
    files = VERSION_2 | process(8, "0::/job/other") | process(9, "0::/free")
    files |= process(20, name="pt_data_worker") | process(21, name="a) (b")
    files |= {"proc/7/task/7/children": "20 21 22 "}
    readings = Round(write(tmp_path, files)).read({7: [], 8: [], 9: []})
    assert [*readings] == [7, 8, 9] and [*readings[7].workers] == [20]
    assert readings[8].limits["cgroup"].ranks == 2
    assert readings[9].limits == {"host": Limit(64 * GB, 50 * GB, 3)}


FILES = [*VERSION_2, "proc/7/limits", "proc/7/schedstat", "proc/7/task/7/children", "proc/stat"]
WORDS = st.sampled_from([b"max", b"-1", b"0", b"9" * 30, b"\n", b" ", b")", b"0::/..", b"\0\xff"])


@settings(max_examples=60)
@given(st.dictionaries(st.sampled_from(FILES), st.lists(WORDS).map(b"".join), max_size=3))
def test_files_that_hold_anything_give_a_sane_reading_or_none(tmp_path, odd):
    files = dict.fromkeys(FILES, "") | VERSION_2 | odd
    readings = Round(write(tmp_path, files)).read({7: []})
    assert readings or {"proc/7/stat", "proc/7/status"} & odd.keys()
    for limit in readings[7].limits.values() if readings else ():
        assert 0 <= limit.free_bytes <= limit.limit_bytes


def test_a_process_whose_files_block_is_left_out_and_the_others_are_read(tmp_path, monkeypatch):
    root, got, warnings = write(tmp_path, process(7) | process(8)), [], []
    os.mkfifo(fifo := tmp_path / "proc/7/schedstat")
    meter = SimpleNamespace(add=got.append)
    peers = [
        SimpleNamespace(seen_pid=pid, may_be_rank=True, python=311, rank_peer=None, host=meter)
        for pid in (7, 8)
    ]

    async def read():
        host = HostReader(lambda: peers, lambda: True, root)
        with monkeypatch.context() as patch:
            patch.setattr(reader, "_PATIENCE_SECONDS", 1)
            while not warnings:
                await host.sample(warnings.append)
        await host.sample(warnings.append)

    trio.run(read)
    fifo.open("w").close()
    assert len(got) == len(warnings) == 1 and "pid 7" in warnings[0]


@pytest.mark.parametrize(
    ("state", "code"),
    [
        (State.ASLEEP, "time.sleep(99)"),
        (State.ASLEEP, "(lock := threading.Lock()).acquire(); lock.acquire()"),
        (State.POLLING, "select.select([], [], [], 99)"),
        (State.LOCK, "[fcntl.flock(os.open('.', 0), fcntl.LOCK_EX) for _ in 'ab']"),
        (State.LOCK, "(lock := multiprocessing.Lock()).acquire(); lock.acquire()"),
    ],
)
def test_the_kernel_says_what_a_real_process_waits_for(tmp_path, state, code):
    code = f"import fcntl, multiprocessing, os, select, threading, time; print(flush=True); {code}"
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, stdout=-1) as child:
        try:
            child.stdout.readline()
            eventually(lambda: usage_of("", child.pid, stat_of("", child.pid)).sleep == state)
            assert abs(stat_of("", child.pid).started_ns - time.time_ns()) < 90 * SECOND
        finally:
            child.kill()


@pytest.mark.parametrize(
    ("cgroup", "counter"),
    [("0::/job", "job/memory.events"), ("4:memory:/job", "memory/job/memory.oom_control")],
)
def test_only_a_recent_kill_in_its_own_cgroup_counts(tmp_path, cgroup, counter):
    def kills(own, on_host):
        text = f"oom_kill_disable 0\noom_kill {own}\n"
        return write(
            tmp_path, {f"sys/fs/cgroup/{counter}": text, "proc/vmstat": f"oom_kill {on_host}"}
        )

    clock = SimpleNamespace(now=0)
    write(tmp_path, process(7, cgroup))
    watch = OomWatch(7, kills(3, 5), lambda: clock.now)
    kills(3, 6)
    assert watch.struck() is None
    kills(4, 7)
    clock.now = 2
    watch.poll()
    (tmp_path / "proc/7/cgroup").unlink()
    assert watch.struck() == "cgroup"
    clock.now = 60
    assert watch.struck() is None
    kills(5, 8)
    (tmp_path / "sys/fs/cgroup" / counter).unlink()
    assert watch.struck() == "host"


def usage(second, running=0.0, core=0.0, sleep=None, cores=0xFF, started=0):
    stat = Stat(True, b"R", started, int(running * second * SECOND), 0)
    return Usage(stat, second * SECOND, int(core * second * SECOND), sleep, GB, 0, GB, GB, cores)


def test_an_idle_process_gets_no_counters_and_loses_none_of_its_time():
    meter, driver, counts = HostMeter(1), Driver(), []
    for second in range(1, 21):
        meter.add(Reading(usage(second, running=0.01), {}, {}, {}, {}))
        at_ns = second * SECOND
        work = span("op", at_ns - 9, at_ns) if second in (3, 20) else Rows()
        rows = meter.attend(Shipment(driver.process, work, clock_ns=at_ns)).rows
        counts.append(len(rows) - len(work))
        driver.ship(at_ns, rows, final=second == 20)
    assert [second for second, count in enumerate(counts, 1) if count] == [3, 4, 20]
    assert driver.table("host_time", CPU) == {"running": 190 * MS}


def advice(workers, idle=0.5, quota=None, first_ms=80, usual_ms=80, restarts=False, name=LOADING):
    """Ten batches a second, which is an epoch. `workers` has the arguments of `usage` for each."""
    meter, driver, parts = HostMeter(1), Driver(), []
    for second in range(1, 13):
        at_ns, spans = (second - 1) * SECOND, []
        if restarts:
            meter.waits.note_start(at_ns + 1)
        for wait_ms in (first_ms, *[usual_ms] * 9):
            spans.append(annotation(name, at_ns, at_ns + wait_ms * MS))
            at_ns += (wait_ms + 10) * MS
        quotas = {"job": Quota(quota, second * SECOND)} if quota else {}
        seen = {pid: usage(second, **own) for pid, own in enumerate(workers)}
        idle_ns = dict.fromkeys(range(8), int(idle * second * SECOND))
        meter.add(Reading(usage(second), seen, {}, quotas, idle_ns))
        shipment = Shipment(driver.process, Rows.concat(spans), clock_ns=second * SECOND)
        parts.append(meter.attend(shipment).rows)
        driver.ship(second * SECOND, parts[-1], final=second == 12)
    (finding,) = findings_of({driver.process: as_shown(driver.total.tables)})
    later = tables_between(driver.process, parts, 0, 12 * SECOND, [CPU])
    assert [finding] == findings_of({driver.process: as_shown(later)})
    return f"{finding.evidence}. {finding.remedy}"


BUSY, QUEUED, ASLEEP = {"running": 1}, {"sleep": State.LOCK}, {"sleep": State.ASLEEP}


@pytest.mark.parametrize(
    ("job", "seen", "remedy"),
    [
        ({"workers": [BUSY] * 2}, "2 workers computed for 100%", "more workers"),
        ({"workers": [ASLEEP]}, "one worker slept", "more workers"),
        (
            {"workers": [], "name": LOADING.replace("MultiProcessing", "SingleProcess")},
            "no workers",
            "num_workers",
        ),
        (
            {"workers": [{"running": 0.25, "core": 0.75, "cores": 1}] * 4},
            "had 1 core",
            "more cores",
        ),
        ({"workers": [BUSY | {"cores": 1}], "idle": 0}, "none free", "more cores"),
        ({"workers": [{"running": 0.5}] * 4, "quota": 2}, "quota of 2 cores", "CPU limit"),
        ({"workers": [QUEUED, ASLEEP]}, "queued for a lock for about 50%", "faster storage"),
        ({"workers": [{"running": 0.2, "sleep": State.DISK}]}, "storage for about 80%", "SSD"),
        ({"workers": [{"sleep": State.POLLING}]}, "network or for a task", "not known"),
        (
            {"workers": [BUSY], "restarts": True, "first_ms": 500, "usual_ms": 1},
            "anew 11 times",
            "persistent_workers",
        ),
        # Its first batch takes no longer than the others, so workers that stay would gain nothing.
        ({"workers": [BUSY], "restarts": True}, "computed", "more workers"),
        ({"workers": []}, "", "too few readings"),
    ],
)
def test_the_advice_follows_what_the_workers_did(job, seen, remedy, monkeypatch):
    monkeypatch.setattr(Stat, "started_ns", 0)
    said = advice(**job)
    assert seen in said and remedy in said
    for other in {"more workers", "more cores", "persistent_workers"} - {remedy}:
        assert other not in said or (other, remedy) == ("more cores", "CPU limit")


@pytest.mark.parametrize("members", [b"", b'"count":-1', b'"period ns":1e99', b'"count":"x"'])
def test_a_files_odd_counter_is_no_evidence(members):
    odd = span(WORKERS, 1, 1, Kind.COUNTER, category="host", metadata=members)
    tables = tables_between(Process(1), [odd, span("op", 0, 9)], 0, 9, [CPU])
    assert {table for table, _ in tables} & {"loader", "host_time", "cpu_ops"} == {"cpu_ops"}


@pytest.mark.parametrize(("function", "kept"), [("get", 0), ("Queue.get", 0), ("Fetcher.fetch", 1)])
def test_a_worker_that_has_no_task_shows_no_line(function, kept):
    lanes = StackLanes(Process(1), {})
    stack = f"/lib/worker.py(1): _worker_loop\n/lib/other.py(2): {function}"
    assert lanes.add_worker(0, [SeenStack(Thread(1), 1, 9, stack)], hz=20)
    assert len(lanes.take(10)[0]) == kept
