"""Stretches on which two ways of asking once disagreed."""

import gc
import shutil
import tracemalloc

import kinestream
import pytest
from kinestream.sinks.websocket.timeline.selections import EXACT_ROWS, summary_of
from kinestream.sources.store.recording import StoreRecording
from kinestream.sources.store.store import Store
from kinestream.stream.config.selection import Selection
from kinestream.stream.config.settings import Config
from kinestream.stream.model.batch import Batch
from kinestream.stream.model.digest import Digest, Step
from kinestream.stream.model.process import Process
from kinestream.stream.model.rows import NO_ROWS
from kinestream.stream.recording import jobs
from kinestream.stream.recording.memory import MemoryRecording
from kinestream.stream.recording.selection import choose
from kinestream.stream.recording.summarise import jobs_of, summarise
from kinestream.stream.results.trend import step_figures
from kinestream.tools.exporting import export
from kinestream.tools.view.stored_timeline import StoredTimeline

from tests.activities import MS, SECOND, Driver, kernel
from tests.random_jobs import START, Plan, record, shipments_of
from tests.stores import Job
from tests.support import shared
from tests.traces import Trace


def at(seconds):
    return START + round(seconds * SECOND)


def recorded(tmp_path_factory, **plan):
    return record(tmp_path_factory.mktemp("job"), shipments_of(Plan(**plan), seed=1))


def by_cause(rows):
    return {row["cause"]: row["total_ns"] for row in rows}


@pytest.mark.parametrize("gpus", [0, 1])
def test_dropped_time_is_unknown_in_a_selection_as_in_the_whole(tmp_path_factory, gpus):
    job = recorded(tmp_path_factory, ranks=1, steps=120, gpus=gpus, drops=((3, 13),))
    unknown = []
    for selection in ({}, {"start": at(2), "end": at(14)}):
        (process,) = kinestream.report(job.folder, **selection)["processes"]
        unknown += [device["unknown_ns"] for device in process["devices"]]
        unknown += [by_cause(process["main_thread"])["unknown"]] if not gpus else []
    assert unknown[0] == unknown[1] == pytest.approx(10 * SECOND, abs=200 * MS)


def test_paused_time_is_in_no_table_and_is_no_drop(tmp_path_factory, tmp_path):
    job = recorded(tmp_path_factory, ranks=1, steps=120, pauses=((3, 13),))
    files = shutil.copytree(job.folder, tmp_path / "files", ignore=shutil.ignore_patterns("store"))
    for folder in (job.folder / "store", files):
        report = kinestream.report(folder, start=at(2), end=at(14))
        ((device,),) = (process["devices"] for process in report["processes"])
        counted_ns = device["split_ns"]["busy"] + device["split_ns"]["idle"]
        assert counted_ns == pytest.approx(2 * SECOND, abs=500 * MS)
        assert (device["unknown_ns"], report["dropped"]) == (0, [])


def test_gaps_with_no_launch_record_are_unknown_in_a_part_and_in_the_whole():
    path = shared("traces/h100_qwen.json.gz")
    whole = kinestream.report(path)
    middle = (whole["start_ns"] + whole["end_ns"]) // 2
    parts = kinestream.report(path, end=middle), kinestream.report(path, start=middle)
    causes, *halves = (own["processes"][0]["devices"][0]["idle_ns"] for own in (whole, *parts))
    assert causes["unknown"] == 727_643  # the gaps before work whose correlation no call has
    assert causes == {cause: sum(half.get(cause, 0) for half in halves) for cause in causes}


@pytest.fixture(scope="module")
def straggling(tmp_path_factory):
    """Rank 1 is late for over a minute. Step 9 loads for seconds, with no collective."""
    return recorded(tmp_path_factory, steps=330, slow_rank=1, stall_step=9)


def stall_of(job):
    (stall,) = (
        step
        for step in kinestream.report(job.folder)["processes"][0]["steps"]
        if step["number"] == 9
    )
    return stall["start_ns"]


def test_a_straggler_is_found_where_its_collectives_are_however_long_ago(straggling):
    rules = {}
    stall_ns = stall_of(straggling)
    for name, period in {
        "early": (at(9), at(16)),
        "stall": (stall_ns + MS, stall_ns + SECOND),
    }.items():
        report = kinestream.report(straggling.folder, start=period[0], end=period[1])
        rules[name] = {finding["rule"] for finding in report["findings"]}
        key = straggling.memory.processes()[0].process.key
        ((_, job),) = summary_of(straggling.memory, period, [key], EXACT_ROWS, False).jobs
        assert [late.rank for late in job.stragglers] == [1] * (name == "early")
        assert [list(waited) for waited in job.waited_ns] == [
            list(own) for own in report["jobs"][0]["waited_ns"]
        ]
    assert straggling.memory.processes()[0].end_ns > at(80)
    assert "straggler" in rules["early"] - rules["stall"]
    assert "exposed_communication" not in rules["early"] | rules["stall"]


def test_trace_files_tell_a_straggler_as_it_was_told_live(straggling, tmp_path):
    shutil.copytree(straggling.folder, tmp_path / "files", ignore=shutil.ignore_patterns("store"))
    told = [
        [
            (incident["start_ns"], incident["pid"], incident["text"])
            for incident in kinestream.report(folder)["incidents"]
            if incident["type"] == "straggler"
        ]
        for folder in (straggling.folder, tmp_path / "files")
    ]
    assert told[0] == told[1] and [pid for _, pid, _ in told[0]] == [101]


def test_the_store_has_the_waits_of_ranks_that_end_one_after_another(straggling, monkeypatch):
    (live,) = straggling.agent.status.answers.jobs.values()
    anew = kinestream.report(straggling.folder)["jobs"][0]
    monkeypatch.setattr("kinestream.stream.recording.jobs.MOST_CALLS", 10)
    from_minutes = kinestream.report(straggling.folder)["jobs"][0]
    for job in (anew, from_minutes):
        assert [tuple(own) for own in job["waited_ns"]] == live.summary("").waited_ns
        assert (job["matched"], [late["rank"] for late in job["stragglers"]]) == (330, [1])


@pytest.mark.parametrize(("from_ms", "to_ms"), [(-1000, 1000), (-75, 500), (500, 1000), (700, 710)])
def test_a_stretch_that_ends_inside_a_stall_has_its_line(tmp_path_factory, from_ms, to_ms):
    """The last launches before it are those of autograd's thread, which has no stacks."""
    job = recorded(tmp_path_factory, ranks=1, steps=12, stall_step=9)
    start_ns, end_ns = (stall_of(job) + ms * MS for ms in (from_ms, to_ms))
    (process,) = kinestream.report(job.folder, start=start_ns, end=end_ns)["processes"]
    line = process["devices"][0]["lines"][0]
    assert line["function"] == "read_shard" and line["total_ns"] >= (to_ms - max(from_ms, 0)) * MS


def test_a_download_has_what_crosses_its_ends_and_no_short_steps(straggling, tmp_path):
    steps = kinestream.report(straggling.folder)["processes"][0]["steps"]
    # Rank 0 waits in a collective for most of each step.
    start_ns, end_ns = (
        step["start_ns"] + step["duration_ns"] * 6 // 10 for step in (steps[20], steps[25])
    )
    export(
        Config(), [straggling.folder], Selection(start=start_ns, end=end_ns), tmp_path / "part.json"
    )
    chosen = kinestream.report(straggling.folder, start=start_ns, end=end_ns)["processes"][0]
    saved = kinestream.report(tmp_path / "part.json")["processes"][0]
    assert (saved["devices"], saved["steps"]) == (chosen["devices"], steps[21:26])
    split = saved["devices"][0]["split_ns"]
    assert split["busy"] + split["idle"] == end_ns - start_ns


def test_ranks_are_compared_for_the_same_time_when_each_has_its_own_for_a_step(tmp_path):
    """Rank 0's host is far ahead of its GPU."""
    for rank in (0, 1):
        trace = Trace(pid=100 + rank)
        for step in range(1, 41):
            said = {"Collective name": "allreduce", "Group size": 2, "Seq": step}
            said |= {"Process Group Name": "0", "device": 0, "stream": 7}
            began_us, waited_us = step * 100_000, 10_000 if rank else 70_000
            on_host = (began_us, 100_000) if rank else (step * 1000, 1000)
            trace.add("user_annotation", f"ProfilerStep#{step}", *on_host)
            trace.add(
                "kernel", "ncclKernel", began_us + 90_000 - waited_us, waited_us, 0, 7, **said
            )
        trace.write(tmp_path / f"{rank}.json", distributedInfo={"rank": rank, "world_size": 2})
    (job,) = kinestream.report(tmp_path, steps="20-24")["jobs"]
    assert [late["rank"] for late in job["stragglers"]] == [1]


def test_memory_counts_all_steps_after_it_has_forgotten_single_ones(monkeypatch):
    monkeypatch.setattr("kinestream.stream.recording.memory._ROWS", 0)
    memory, process, now = MemoryRecording(), Process(1, started_ns=START), START
    for first in range(1, 2000, 10):
        length = 20 * MS if first < 1200 else 10 * MS
        steps = [
            Step(first + n, now + n * length, now + (n + 1) * length, {}, False) for n in range(10)
        ]
        digest = Digest(now, now := now + 10 * length, steps=steps)
        memory.add(Batch(process, NO_ROWS, now, digest=digest), None)
    own = summarise(memory, choose(memory, Selection())).processes[process]
    assert (len(own.steps), step_figures(own.periods).count) == (0, 2000)


def test_the_page_compares_ranks_that_each_had_an_agent_as_a_report_does(tmp_path):
    shipments = shipments_of(Plan(slow_rank=1), seed=1)
    for rank in (0, 1):
        record(tmp_path, [own for own in shipments if own[0].process.rank == rank])
    (shown,) = StoredTimeline(Store([tmp_path / "store"], pytest.fail)).history(None).jobs
    (reported,) = kinestream.report(tmp_path)["jobs"]
    assert [late.rank for late in shown.stragglers] == [1]
    assert shown.waited_ns == [tuple(own) for own in reported["waited_ns"]]


def test_comparing_the_ranks_of_a_long_run_reads_only_its_latest_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "MOST_CALLS", 2 * 100)
    for rank in range(2):
        job = Job(tmp_path, pid=rank + 1, rank=rank, world_size=2, job="j")
        for part in range(10):
            job.steps(30, load_ms=910, kernels=1, final=part == 9)
    recording, read = StoreRecording(Store([tmp_path / "store"], print)), []
    steps = recording.steps
    recording.steps = lambda periods: read.append(steps(periods)) or read[-1]
    (compared,) = jobs_of(recording, choose(recording, Selection()), 0).values()
    assert compared.job.ranks == 2
    for own in read[0].values():
        assert own["number"][-1] == 300 and 100 <= len(own) <= 100 + 61  # in whole minutes


def test_jobs_that_come_and_go_keep_their_totals_and_little_memory():
    def run_job(number):
        driver = Driver(Process(number, started_ns=at(100 * number)))
        for second in range(100 * number, 100 * number + 60):
            starts = [at(second) + n * MS for n in range(100)]
            work = kernel([f"k{n}" for n in range(100)], starts, [start + 9 for start in starts])
            memory.add(driver.ship(at(second + 1), work, final=second % 100 == 59), None)

    memory, sizes = MemoryRecording(), []
    tracemalloc.start()
    try:
        for number in range(8):
            run_job(number)
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert sizes[7] - sizes[3] < sizes[2] - sizes[1]  # four more take less than one did
    summary = summarise(memory, choose(memory, Selection(run="1")))
    assert summary.activities == 6000
