"""Selections, runs and incidents in `report`, `diff`, `export` and the Python API."""

import json
import shutil
import sys
from collections import Counter

import kinestream as api
import msgspec
import pytest
from kinestream.stream.config.selection import Selection, selection_of
from kinestream.stream.config.settings import Config
from kinestream.stream.model.batch import Batch
from kinestream.stream.model.digest import Standing
from kinestream.stream.model.incident import Incident
from kinestream.stream.model.rows import NO_ROWS
from kinestream.tools.exporting import export
from kinestream.tools.inputs import study
from kinestream.tools.report.comparison import diff_of

from tests.activities import MS, SECOND
from tests.late_stacks import ITS_LINE, SLOW, LateStacks
from tests.stores import START, Job, size_of, sql
from tests.support import ROOT, Traces, shared, shared_tool

RUDE = "<b>$x$</b>\x1b[2J"


@pytest.fixture(scope="module")
def two_runs(tmp_path_factory):
    """A run of two ranks whose loader slows at step 101, and an hour later another."""
    folder = tmp_path_factory.mktemp("runs")
    for rank in (0, 1):
        job = Job(folder, pid=10 + rank, rank=rank, job="first", command=f"python {RUDE}")
        job.steps(100).steps(100, load_ms=60, final=True)
    Job(folder, start=START + 3600 * SECOND, job="second").steps(50, load_ms=32, final=True)
    return folder


@pytest.fixture(scope="module", params=["store", "trace files"])
def folder(request, two_runs, tmp_path_factory):
    if request.param == "store":
        return two_runs
    exported = tmp_path_factory.mktemp("exported")
    assert export(Config(), [two_runs], Selection(), exported) == 0
    return exported


def numbers(report):
    return [
        (one["rank"], one["steps"][0]["number"], len(one["steps"])) for one in report["processes"]
    ]


@pytest.mark.parametrize(
    ("selection", "steps"),
    [
        ({"start": "03:00:05Z", "end": "03:00:06Z"}, [(0, 51, 10), (1, 51, 10)]),
        ({"steps": "99-102", "rank": 1}, [(1, 99, 4)]),
        ({"end": START // SECOND + 1, "rank": 0}, [(0, 1, 10)]),
        ({"job": "second"}, [(0, 1, 50)]),
        ({"run": "last", "steps": "41-"}, [(0, 41, 10)]),
        ({"run": 1, "start": "2024-12-25T03:00:10Z"}, [(0, 101, 100), (1, 101, 100)]),
    ],
)
def test_selection_gives_exactly_its_steps_and_their_kernels(folder, selection, steps):
    report = api.report(folder, **selection)
    count = 9 * sum(count for *_, count in steps)
    assert numbers(report) == steps and report["detail"] == "exact"
    assert [(one["name"], one["count"]) for one in report["kernels"]] == [("gemm", count)]
    read = Counter(one.name for batch in api.read(folder, **selection) for one in batch)
    assert read["gemm"] == count


def test_long_stretch_in_slices_gives_what_it_gives_at_once(tmp_path, monkeypatch):
    job = Job(tmp_path)
    for at in range(6):
        job.steps(30, kernels=300, final=at == 5)
    at_once = api.report(tmp_path, steps="3-170")
    monkeypatch.setattr("kinestream.stream.recording.exact._CHUNK_ROWS", 10_000)
    sliced = api.report(tmp_path, steps="3-170")
    assert at_once["kernels"][0]["count"] == 168 * 300
    for key in ("activities", "kernels", "cpu_ops"):
        assert sliced[key] == at_once[key]
    assert sliced["processes"][0]["devices"] == at_once["processes"][0]["devices"]


def test_report_lists_the_runs_after_its_findings_and_shows_them_apart(folder, kinestream):
    said = kinestream("report", folder, TZ="CET-1").succeeds().stdout
    findings, _, runs = said.partition("Run  Time")
    # The job has no launch calls, which alone tie a kernel to its thread in a trace file.
    if (folder / "store").exists():
        assert "1. Waiting for data" in findings and ", run 1" in findings
    first, second = (line.split() for line in runs.splitlines()[1:3])
    assert first[:5] == ["1", "2024-12-25", "04:00:00", "to", "04:00:25"] and first[-2] == "125.0"
    assert second[2] == "05:00:00" and second[-2] == "122.0"
    assert "Times are in CET (UTC+01:00)" in said and "\x1b" not in said
    one, two = said.partition("Run 1")[2].split("Run 2")
    assert one.index("Step time from") < one.index("Time split") and "150.0 ms" in one
    assert "122.0 ms" in two and "150.0 ms" not in two


def test_diff_compares_two_stretches_of_one_run_and_refuses_to_guess_a_run(folder, kinestream):
    sides = "--before-steps", "10-50", "--after-from", "03:00:12Z", "--after-to", "03:00:20Z"
    compared = kinestream("diff", folder, "--run", 1, *sides, "--json", "--fail-over", 40)
    unsure = kinestream("diff", folder, folder, "--after-run", 2)
    found = json.loads(compared.finish().stdout)
    assert compared.status == 1 and found["totals"]["step"]["change_ns"] == 50 * MS
    assert found["steps"][0] == 82 and abs(found["totals"]["gpu"]["percent"]) < 0.1
    assert unsure.finish().status == 1
    assert "BEFORE holds 2 runs" in unsure.stderr and "--before-run" in unsure.stderr


def test_diff_of_a_stretch_inside_one_step_or_of_summaries_says_what_it_compared(
    two_runs, tmp_path
):
    def compared(folder, **selection):
        found = study(Config(), [folder], selection_of(selection | {"run": 1}), by_step=True)
        return msgspec.to_builtins(diff_of(found, found, None, 10))

    assert not compared(two_runs, start="03:00:01.06Z", end="03:00:01.08Z")["per_step"]
    shutil.copytree(two_runs, tmp_path / "old", ignore=shutil.ignore_patterns("activities"))
    summed, exact = compared(tmp_path / "old"), compared(two_runs)
    assert (summed["sides"][0]["detail"], summed["totals"]) == ("summaries", exact["totals"])


def test_empty_selection_says_what_there_is_and_a_bad_one_is_refused(two_runs, kinestream):
    empty, bad = (
        kinestream("report", two_runs, "--from", when, TZ="UTC") for when in ("-2h", "soon")
    )
    assert empty.finish().status == 1 and not empty.stdout
    empty.says(
        r"run 1 \(2024-12-25 03:00:00 to 03:00:25, ranks 0-1, steps 1-200, job first\); run 2"
    )
    assert bad.finish().status == 2 and "--from: 'soon' is not a time" in bad.stderr
    for selection in ({"rank": 5}, {"job": "third"}, {"steps": 900}, {"run": 3}):
        with pytest.raises(api.KinestreamError, match="There are run 1"):
            api.report(two_runs, **selection)
    with pytest.raises(api.KinestreamError, match="ends before it starts"):
        api.report(two_runs, start="03:00:20Z", end="03:00:10Z")


def test_summaries_alone_say_so_and_export_says_what_is_left(two_runs, kinestream, tmp_path):
    shutil.copytree(two_runs, tmp_path / "old")
    for path in sorted((tmp_path / "old/store/activities").iterdir())[:2]:
        path.unlink()
    report = api.report(tmp_path / "old", steps="5-8", run=1)
    assert report["detail"] == "summaries" and "from summaries alone" in str(report)
    assert (report["start_ns"], report["kernels"][0]["count"]) == (START, 3600)
    assert numbers(report) == [(0, 5, 4), (1, 5, 4)]
    gone = kinestream("export", "old", "--run", 1, "-o", "out")
    inside = kinestream("export", "old", "-o", "old/out")
    kinestream("export", "old", "--run", 2, "--steps", 7, "-o", "new/one.json.gz").succeeds()
    assert len(Traces(tmp_path / "new").of("kernel")) == 9
    shutil.copytree(ROOT / "tests/release/files/window", tmp_path / "used")
    again = kinestream("export", "old", "--run", 2, "-o", "used")
    assert again.finish().status == 1 and "has trace files already" in again.stderr
    assert gone.finish().status == 1 and "no exact activities of that time are left" in gone.stderr
    assert inside.finish().status == 1 and "part of the input" in inside.stderr


def test_python_gives_what_the_command_prints(two_runs, kinestream):
    printed = json.loads(kinestream("report", two_runs, "--json").succeeds().stdout)
    for one, other in zip(printed["processes"], api.report(two_runs)["processes"], strict=True):
        assert one | {"key": 0} == other | {"key": 0}


def test_report_shows_as_tables_in_a_notebook_and_names_stay_text(two_runs):
    html = api.report(two_runs)._repr_html_()
    assert html.count("<table>") > 6 and "&lt;b&gt;$x$" in html and "<b>$" not in html


def test_profile_reports_on_itself_alone(start):
    script = """
import asyncio, kinestream
for name, count in (("first", 2), ("second", 3)):
    with kinestream.profile(files="store") as profile:
        for _ in range(count):
            with kinestream.span(name):
                kinestream.step()
async def in_a_notebook():
    return profile.report()
report = asyncio.run(in_a_notebook())
(process,) = report["processes"]
print([one["name"] for one in process["main_thread"] if one["name"]], len(report["runs"]))
"""
    assert start(sys.executable, "-c", script).succeeds().stdout == "['second'] 1\n"


def test_hang_that_was_seen_live_is_in_every_report_of_it(run, kinestream, tmp_path):
    script = """
        import sys, kinestream
        with kinestream.span("before"):
            pass
        with kinestream.span("load_batch"):
            sys.stdin.readline()
    """
    job = run(
        script, "--hang-seconds", 0.5, "--roll-seconds", 0.25, KINESTREAM_FILES="chrome,store"
    )
    live = job.says("(hung for .*)\n")[1]
    job.says("saved the flight recorder")
    kinestream("capture", job.url, "--last", 30, "-o", "asked").succeeds()
    job.succeeds()
    shutil.copytree(job.folder, tmp_path / "chrome", ignore=shutil.ignore_patterns("store"))
    for path, ends in (
        ("kinestream-traces", 1),
        ("chrome", 1),
        ("chrome/captures", 0),
        ("asked", 0),
    ):
        hang, *rest = api.report(tmp_path / path)["incidents"]
        assert (hang["type"], hang["text"]) == ("hang", live)
        assert len(rest) <= ends and {one["type"] for one in rest} <= {"hang_ended"}
    whole, (first,) = api.report(job.folder), api.report(tmp_path / "chrome")["runs"]
    assert whole["activities"] == api.report(tmp_path / "chrome")["activities"]
    assert whole["detail"] == api.report(job.folder, end=first["end_ns"] - 1)["detail"] == "exact"


def test_older_trace_files_beside_a_store_are_read_too(two_runs, tmp_path):
    shutil.copytree(two_runs, tmp_path, dirs_exist_ok=True)
    released = ROOT / "tests/release/files/window"
    shutil.copytree(released, tmp_path, dirs_exist_ok=True)
    counts = [api.report(path)["activities"] for path in (tmp_path, two_runs, released)]
    assert counts[0] == counts[1] + counts[2]


@pytest.mark.parametrize("name", ["a100_ddp_nccl.json.gz", "viztracer_multiprocess.json.gz"])
def test_real_trace_goes_through_the_store_unchanged(kinestream, tmp_path, name):
    original = shared(f"traces/{name}")
    folder = (
        kinestream("replay", original, "--speed", "max", "--files", "chrome,store")
        .succeeds()
        .folder
    )
    kinestream("export", folder, "-o", "out").succeeds()
    assert shared_tool("check_trace").check(tmp_path / "out", original)[0] == []
    if name.startswith("a100"):
        assert size_of(folder / "store") <= sum(map(size_of, folder.glob("2*"))) / 4


def test_incident_belongs_to_its_own_time_and_rank_and_late_rows_leave_no_gap(tmp_path):
    first, second = (Job(tmp_path, pid=1 + rank, rank=rank, job="j") for rank in (0, 1))
    second.writer = first.writer
    first.writer.add(Batch(first.process, NO_ROWS, START + 50 * MS))
    first.writer.commit()
    first.steps(20).steps(1, load_ms=900), second.steps(20)
    said = Incident("straggler", START, START, "the others wait for rank 1", {"rank": 1})
    first.writer.add(
        Batch(
            first.process,
            NO_ROWS,
            first.now,
            incidents=(said,),
            standings={second.process: Standing(rank=1)},
        )
    )
    first.steps(5, final=True), second.steps(5, final=True)
    for selection, types in (
        ({"rank": 1}, ["straggler"]),
        ({"steps": "10-20"}, []),
        ({"steps": 21}, ["slow_step"]),
        ({"steps": "1-2", "rank": 0}, []),
    ):
        report = api.report(tmp_path, **selection)
        assert ([one["type"] for one in report["incidents"]], report["detail"]) == (types, "exact")


def test_a_straggler_that_ends_before_its_verdict_is_stored_with_it_and_once(tmp_path):
    ranks, writer = LateStacks(START).steps(30), Job(tmp_path).writer
    for rank in (SLOW, 0, 2):
        ranks.send_stacks(rank, final=True)
        for driver in ranks.drivers:
            while driver.batches:
                writer.add(driver.batches.pop(0))
        writer.commit()
    (straggler,) = api.report(tmp_path)["jobs"][0]["stragglers"]
    assert (straggler["rank"], straggler["line"]) == (SLOW, ITS_LINE)
    assert not [*(tmp_path / "store/.writers").iterdir()]
    assert sql(tmp_path, "select count(*) from processes") == [(3,)]


def test_ranks_of_a_real_job_compare_in_the_store_as_in_their_files(kinestream):
    ranks = [shared(f"traces/dlrm_8_ranks/rank{rank}.json.gz") for rank in range(8)]
    folder = kinestream("replay", *ranks, "--speed", "max", "--files", "store").succeeds().folder
    stored, read = api.report(folder), api.report(ranks[0].parent)
    for key in ("jobs", "activities", "kernels", "ops"):
        assert stored[key] == read[key]
    for one, other in zip(stored["processes"], read["processes"], strict=True):
        assert (one["devices"], one["steps"]) == (other["devices"], other["steps"])
