"""The budget of the files: what is written, what is left out, and what readers make of it."""

import random
import shutil
from collections import Counter, defaultdict
from unittest import mock

import pytest
from kinestream.sinks.chrome.windows import Windows
from kinestream.sinks.files import appending
from kinestream.stream.config.declaring import options_of
from kinestream.stream.config.settings import Config
from kinestream.stream.model.incident import Incident
from kinestream.stream.model.periods import shared, without

from tests.activities import MS, SECOND
from tests.sinks.files.node import PER_STEP, Node, Rank
from tests.stores import START, size_of, sql
from tests.support import Traces, read_trace, trace_paths

SLOW = 300  # the step that takes a second
KINDS = "cpu_op", "cuda_runtime", "kernel"


def ranks(count, seconds, **more):
    return [Rank(rank, seconds, world_size=count, job="a", **more) for rank in range(count)]


def windows_in(folder):
    """For each window and rank, how many activities it has of each step and kind."""
    windows = defaultdict(dict)
    for path in (path for path in trace_paths(folder) if path.parent.name != "helpers"):
        trace = read_trace(path)
        windows[path.parent][trace["distributedInfo"]["rank"]] = Counter(
            (event["args"].get("correlation", event["args"].get("External id")) // PER_STEP, kind)
            for event in trace["traceEvents"]
            if (kind := event.get("cat")) in KINDS
        )
    return dict(sorted(windows.items()))


def steps_of(counts):
    return sorted({step for step, _ in counts})


def left_out(node):
    return {own.stage: own.count for own in node.status.ledger.left_out()}


def stored_steps(folder, rank):
    """Those of which the store has all kernels, launches and ops."""
    query = f"""SELECT greatest(correlation, id) // {PER_STEP} AS step FROM activities
        WHERE rank = {rank} AND kind IN {KINDS} GROUP BY ALL HAVING count(*) = 450 ORDER BY ALL"""
    return [step for (step,) in sql(folder, query)]


@pytest.fixture(scope="module")
def chrome_thinned(tmp_path_factory):
    """The host is three steps ahead of the GPU, and the history too short for the slow step."""
    job = ranks(3, 50, lead_ms=300, slow={SLOW: 1000})
    node = Node(tmp_path_factory.mktemp("node"), job, 0.036, history_mb=0.3)
    killed = node.killed = tmp_path_factory.mktemp("killed") / "traces"
    node.after_tick = lambda second: second == 48 and shutil.copytree(node.folder, killed)
    return node.run()


@pytest.fixture(scope="module")
def both_thinned(tmp_path_factory):
    job = ranks(2, 70, launches=150, slow={SLOW: 1000})
    return Node(tmp_path_factory.mktemp("node"), job, 0.016, history_mb=8).run()


@pytest.fixture
def only_chrome(chrome_thinned, tmp_path):
    return shutil.copytree(chrome_thinned.folder / "job-a", tmp_path / "chrome")


def test_below_the_budget_both_forms_are_gapless(tmp_path):
    node = Node(tmp_path, ranks(2, 12, slow={80: 1000}), 0.1).run()
    made = node.status.totals.activities
    assert not left_out(node) and not [text for text in node.said if "--write-mb" in text]
    assert sql(tmp_path, "SELECT count(*) FROM activities") == [(made,)]
    files = Traces(tmp_path).files
    assert len(files) == 2 and sum(f["kinestream_counts"]["activities"] for f in files) == made


def test_windows_have_the_same_whole_steps_on_all_ranks(chrome_thinned):
    windows, seen = windows_in(chrome_thinned.folder), []
    assert len(windows) >= 5
    for by_rank in windows.values():
        assert by_rank[0] == by_rank[1] == by_rank[2]
        steps = steps_of(by_rank[0])
        assert by_rank[0] == {(step, kind): 40 for step in steps for kind in KINDS}
        seen += steps
    assert len(seen) == len(set(seen)) < len(chrome_thinned.ranks[0].steps) * 0.8
    assert sum("--write-mb-per-s" in text for text in chrome_thinned.said) == 1


def test_each_short_window_has_the_annotation_around_it(chrome_thinned):
    for folder in list(windows_in(chrome_thinned.folder))[1:]:
        assert Traces(folder).names("user_annotation").count("epoch") == 3


def test_short_windows_join_each_kernel_to_its_launch_though_the_gpu_is_behind(chrome_thinned):
    for folder in list(windows_in(chrome_thinned.folder))[1:]:
        traces = Traces(folder)
        ends = Counter(event["ph"] for event in traces.events if event.get("cat") == "ac2g")
        assert ends["s"] == ends["f"] == len(traces.of("kernel")) > 0


def test_a_write_that_raises_counts_nothing_as_both_dropped_and_left_out(tmp_path):
    node, write, failures = Node(tmp_path, ranks(2, 60), 0.02, ["chrome"]), Windows.write, []
    node.after_tick = lambda second: second in range(10, 50, 7) and failures.append(second)

    def failing(*arguments):
        if failures:
            raise RuntimeError(failures.pop())
        write(*arguments)

    with mock.patch.object(Windows, "write", failing):
        node.run(may_drop=True)
    traces, dropped = Traces(tmp_path), sum(own.count for own in node.status.ledger.listed())
    written = sum(event["ph"] == "X" for event in traces.events)
    assert written + dropped + left_out(node)["trace_file"] == node.status.totals.activities
    assert traces.dropped() == {"write_failed": dropped} and dropped


def test_the_store_keeps_all_while_chrome_traces_give_way(chrome_thinned, report_on):
    made = chrome_thinned.status.totals.activities
    assert sql(chrome_thinned.folder, "SELECT count(*) FROM activities") == [(made,)]
    report = report_on(chrome_thinned.folder)
    assert (report["activities"], report["detail"]) == (made, "exact")
    assert report["dropped"] == report["left_out"] == []


@pytest.mark.parametrize("name", ["chrome_thinned", "both_thinned"])
def test_every_activity_is_written_or_counted_as_left_out(request, name):
    node = request.getfixturevalue(name)
    made, traces, out = node.status.totals.activities, Traces(node.folder), left_out(node)
    counts = [trace["kinestream_counts"] for trace in traces.files]
    assert sum(event["ph"] == "X" for event in traces.events) + out["trace_file"] == made
    told = sum(loss["count"] for own in counts for loss in own.get("left_out", ()))
    assert told - sum(own.get("recalled", 0) for own in counts) == out["trace_file"]
    assert not traces.dropped()
    assert all(all(by_rank.values()) for by_rank in windows_in(node.folder).values())
    ((stored, distinct),) = sql(
        node.folder, "SELECT count(*), count(DISTINCT (rank, kind, name, start_ns)) FROM activities"
    )
    assert stored == distinct == made - out.get("store", 0)
    if "store" in out:
        query = "SELECT reason, sum(count) FROM losses GROUP BY ALL"
        assert sql(node.folder, query) == [("left_out", out["store"])]


@pytest.mark.parametrize("name", ["chrome_thinned", "both_thinned"])
def test_an_incident_has_a_window_from_the_store_or_from_the_history(request, name):
    node = request.getfixturevalue(name)
    windows = windows_in(node.folder)
    (folder,) = (folder for folder, by_rank in windows.items() if SLOW in steps_of(by_rank[0]))
    assert [steps_of(own) for own in windows[folder].values()] == [[SLOW]] * len(node.ranks)
    assert all(set(own.values()) == {node.ranks[0].launches} for own in windows[folder].values())
    told = [event for event in Traces(folder).events if event["name"] == "kinestream_incident"]
    (details,) = (event["args"]["details"] for event in told)
    assert (details["step"], len(details["seen_by"])) == (SLOW, len(node.ranks))


def test_what_the_history_lacks_of_an_incident_is_left_out_and_not_idle(tmp_path, report_on):
    job = ranks(1, 40, lead_ms=2000, slow={SLOW: 1000})
    Node(tmp_path / "traces", job, 0.003, ["chrome"], history_mb=0.001).run()
    report = report_on(tmp_path / "traces")
    assert [told["details"]["step"] for told in report["incidents"]] == [SLOW]
    start_ns, _ = job[0].steps[SLOW]
    counts = [trace["kinestream_counts"] for trace in Traces(tmp_path / "traces").files]
    assert not [own for own in counts for a, b in own.get("whole_ns", ()) if a <= start_ns < b]
    assert [own for own in counts for gap in own.get("left_out", ()) if gap["end_ns"] > start_ns]
    assert_not_idle(report)


@pytest.mark.parametrize("history_mb", [64, 0.05])
def test_incidents_that_overlap_other_windows_repeat_no_step(tmp_path, history_mb):
    job, times = ranks(1, 40), [START + second * SECOND for second in range(10, 38, 2)]
    job[0].process.recorded = [Incident("out_of_memory", at, at, "full", {}) for at in times]
    node = Node(tmp_path, job, 0.013, history_mb=history_mb).run()
    traces = Traces(tmp_path)
    steps = Counter(traces.names("user_annotation"))
    assert steps.pop("epoch") and set(steps.values()) == {1}
    assert {f"ProfilerStep#{number}" for number in range(82, 369)} <= set(steps)
    launches = Counter(event["args"]["correlation"] for event in traces.of("kernel"))
    assert set(launches.values()) == {1} and len(launches) == 40 * len(steps)
    assert left_out(node)["trace_file"]


def assert_not_idle(report):
    for process in report["processes"]:
        (gpu,) = process["devices"]
        slow_ns = 900 * MS * (SLOW in [step["number"] for step in process["steps"]])
        assert (gpu["split_ns"]["idle"] - slow_ns) / gpu["split_ns"]["busy"] < 0.27
        assert gpu["unknown_ns"] > 5 * SECOND


@pytest.mark.parametrize("options", [(), ("--hang-seconds", 1, "--slow-step-factor", 2)])
def test_report_on_windows_takes_the_time_between_for_unknown(
    chrome_thinned, only_chrome, report_on, options
):
    report = report_on(only_chrome, *options)
    assert_not_idle(report)
    assert {(told["type"], told["details"]["step"]) for told in report["incidents"]} == {
        ("slow_step", SLOW)
    }
    assert report["dropped"] == []
    assert [own["count"] for own in report["left_out"]] == [left_out(chrome_thinned)["trace_file"]]
    for step in report["processes"][0]["steps"]:
        if step["number"] > 1 and not SLOW - 4 < step["number"] < SLOW + 4:
            assert (step["gpu_pace_ns"] or step["duration_ns"]) == pytest.approx(100 * MS, rel=0.02)


def test_a_replay_of_windows_is_never_thinned_and_keeps_their_gaps(only_chrome, cli, report_on):
    copy = only_chrome.with_name("copy")
    options = "--trace-dir", copy, "--write-mb-per-s", 0.001, "--listen", "127.0.0.1:0"
    said = cli("replay", only_chrome, "--speed", "max", "--files", "chrome", *options).succeeds()
    assert "dropped: nothing" in said.stderr and "left out by plan" in said.stderr
    assert len(Traces(copy).of("kernel")) == len(Traces(only_chrome).of("kernel"))
    assert_not_idle(report_on(copy))


def test_windows_that_were_cut_short_still_have_unknown_time_between(chrome_thinned, report_on):
    assert list(chrome_thinned.killed.rglob("*.part"))
    assert_not_idle(report_on(chrome_thinned.killed / "job-a"))


def test_recovery_from_windows_counts_nothing_twice(chrome_thinned, report_on):
    report = report_on(chrome_thinned.killed)
    assert report["runs"][0]["unfinished"]
    for process in report["processes"]:
        numbers, (gpu,) = [step["number"] for step in process["steps"]], process["devices"]
        assert len(numbers) == len(set(numbers)) > 400
        assert (gpu["split_ns"]["idle"] - 900 * MS) / gpu["split_ns"]["busy"] < 0.27
    kernels = sum(row["count"] for row in report["kernels"])
    assert 3 * 40 * 400 < kernels <= 3 * 40 * 471


def test_the_store_gives_up_the_same_whole_steps_but_no_answer(both_thinned, report_on):
    folder, total = both_thinned.folder, len(both_thinned.ranks[0].steps)
    held = stored_steps(folder, 0)
    assert held == stored_steps(folder, 1) and SLOW in held and held[-1] > SLOW
    assert sql(folder, "SELECT count(*) FROM activities WHERE kind = 'cpu_op'") == [
        (300 * len(held),)
    ]
    assert len(held) < total * 0.8
    report = report_on(folder)
    assert report["activities"] == both_thinned.status.totals.activities
    assert (report["detail"], report["dropped"]) == ("summaries", [])
    assert report["left_out"] == [{"stage": "store", "count": left_out(both_thinned)["store"]}]
    for process in report["processes"]:
        assert len(process["steps"]) == total and not process["devices"][0].get("unknown_ns")
    for rank, start_ns, end_ns in sql(folder, "SELECT rank, start_ns, end_ns FROM kept"):
        steps = both_thinned.ranks[rank].steps
        assert {n for n, own in steps.items() if start_ns <= own[0] < end_ns} <= set(held)


def a_gap_in(node):
    held = stored_steps(node.folder, 0)
    return next(number for number in node.ranks[0].steps if number not in held)


def test_report_says_whether_a_step_was_left_out(both_thinned, report_on, cli):
    exact = report_on(both_thinned.folder, "--steps", SLOW)
    assert (exact["detail"], exact["left_out"]) == ("exact", [])
    assert [row["count"] for row in exact["kernels"]] == [300]
    gap = "--steps", a_gap_in(both_thinned) + 1
    text = " ".join(cli("report", both_thinned.folder, *gap).succeeds().stdout.split())
    assert "dropped: nothing" in text and "left out by plan" in text and "summaries alone" in text


def test_export_says_what_the_store_lacks(both_thinned, cli, report_on, tmp_path):
    folder, gap = both_thinned.folder, a_gap_in(both_thinned)
    said = cli("export", folder, "--steps", gap + 1, "-o", tmp_path / "gap").stderr
    assert "left out by plan" in said and "were not stored; the store has" in said
    assert not Traces(tmp_path / "gap").of("kernel")
    for output in (tmp_path / "all", tmp_path / "all.json.gz"):
        assert "left out by plan" in cli("export", folder, "-o", output).succeeds().stderr
        report = report_on(output)
        assert report["dropped"] == [] and report["left_out"]
        assert_not_idle(report)


def test_export_makes_any_window_that_the_chrome_traces_lack(chrome_thinned, cli, tmp_path):
    written = {n for own in windows_in(chrome_thinned.folder).values() for n in steps_of(own[0])}
    step = min(set(range(1, SLOW)) - written) + 5
    said = cli("export", chrome_thinned.folder, "--steps", step, "-o", tmp_path / "out").succeeds()
    assert "warning" not in said.stderr
    (by_rank,) = windows_in(tmp_path / "out").values()
    assert [by_rank[rank][step, "kernel"] for rank in range(3)] == [40] * 3


@pytest.mark.parametrize("files", [["store"], ["chrome", "store"]])
def test_the_bytes_written_keep_to_the_budget_and_use_it(tmp_path, files):
    written, write = [], appending.os.pwrite

    def counting(fd, data, at):
        written.append(len(data))
        return write(fd, data, at)

    job = [Rank(0, 100, launches=2500, step_ms=500)]
    with mock.patch.object(appending.os, "pwrite", counting):
        Node(tmp_path, job, 0.03, files).run()
    assert size_of(tmp_path) <= sum(written)
    assert 0.03e6 * 90 < sum(written) < 0.03e6 * (100 + 25 * len(files) + 10)


def test_a_job_with_no_steps_gets_windows_of_time_and_a_quiet_one_stays_gapless(tmp_path):
    server = [Rank(rank, 45, steps=False, job="server") for rank in (0, 1)]
    quiet = Rank(2, 45, launches=1, step_ms=1000, job="quiet")
    Node(tmp_path, [*server, quiet], 0.02, ["chrome"]).run()
    assert len(Traces(tmp_path / "job-quiet").of("kernel")) == len(quiet.steps)
    windows = list(windows_in(tmp_path / "job-server"))[1:]
    assert len(windows) >= 3
    for folder in windows:
        first, second = (trace["kinestream_counts"]["whole_ns"] for trace in Traces(folder).files)
        assert first[0][1] == second[0][1]


def test_ranks_with_steps_of_their_own_get_whole_ones_at_one_time(tmp_path):
    job = [Rank(0, 60), Rank(1, 60, step_ms=330)]
    Node(tmp_path, job, 0.015, ["chrome"]).run()
    windows = list(windows_in(tmp_path).values())[2:]
    assert len(windows) >= 3
    for by_rank in windows[:-1]:
        assert all(set(own.values()) == {40} for own in by_rank.values())
        first, second = (job[rank].steps[steps_of(by_rank[rank])[0]][0] for rank in (0, 1))
        assert abs(first - second) < SECOND


def test_steps_too_long_for_the_budget_are_cut_into_windows_of_time(tmp_path):
    Node(tmp_path, [Rank(0, 80, launches=9000, step_ms=15_000)], 0.01, ["chrome"]).run()
    assert len(windows_in(tmp_path)) > 5 and size_of(tmp_path) < 0.01e6 * (90 + 35)


def test_traces_are_gapless_again_once_the_load_has_fallen(tmp_path, report_on):
    busy, light = Rank(0, 25, launches=200), Rank(1, 80, launches=4)
    Node(tmp_path, [busy, light], 0.02, ["chrome"]).run()
    steps = [n for own in windows_in(tmp_path).values() for n in steps_of(own.get(1, ()))]
    assert len(set(steps)) < len(light.steps)
    assert set(range(450, len(light.steps) + 1)) <= set(steps)
    (gpu,) = report_on(tmp_path, "--rank", 1)["processes"][0]["devices"]
    assert gpu["split_ns"]["idle"] / gpu["split_ns"]["busy"] == pytest.approx(0.25, abs=0.02)


def test_hta_opens_a_window(chrome_thinned, hta):
    folder = list(windows_in(chrome_thinned.folder))[-1]
    assert sorted(hta(folder).get_temporal_breakdown(visualize=False)["rank"]) == [0, 1, 2]


def test_view_shows_a_gap_as_left_out_and_not_as_dropped(both_thinned, kinestream, page):
    server = kinestream("view", both_thinned.folder)
    page.add_init_script("""
        const fill = CanvasRenderingContext2D.prototype.fillText;
        window.painted = new Set();
        CanvasRenderingContext2D.prototype.fillText = function (text, ...rest) {
            painted.add(text);
            fill.call(this, text, ...rest);
        };""")
    page.goto(server.url)
    page.wait_for_function("() => painted.has('left out by plan')")
    assert page.inner_text("#left-out") == "some activities left out by plan"
    assert page.is_hidden("#dropped")
    assert not [text for text in page.evaluate("[...painted]") if "dropped" in text]


BUSY = """
    import select, sys, kinestream
    print("ready", flush=True)
    while not select.select([sys.stdin], [], [], 0.02)[0]:
        for _ in range(100):
            with kinestream.span("work"):
                pass
        kinestream.step()
"""


def test_an_agent_says_what_it_leaves_out_and_its_captures_stay_whole(run, cli, tmp_path):
    job = run(BUSY, "--write-mb-per-s", 0.001)
    assert job.line() == "ready"
    job.says("Chrome traces are now short windows")
    assert job.metric("left_out_activities_total", stage="trace_file") > 0
    assert job.metric("dropped_total") == 0
    cli("capture", job.url, "--next", 0.5, "-o", tmp_path / "capture").succeeds()
    assert len(Traces(tmp_path / "capture").of("user_annotation", name="work")) >= 100
    job.tell()
    assert "dropped: nothing" in job.succeeds().stderr
    assert "left out by plan (--write-mb-per-s)" in job.stderr


def test_the_option_takes_none_and_refuses_what_is_no_rate(cli):
    (option,) = (own for own in options_of(Config) if own.name == "write_mb_per_s")
    assert (option.default, option.parse("None"), option.parse("0.5")) == (2, None, 0.5)
    for bad in ("0", "-1", "nan", "fast"):
        assert "is neither none nor a number" in cli("serve", f"--write-mb-per-s={bad}").stderr


def test_periods_agree_with_sets_of_moments():
    chance = random.Random(0)

    def moments(periods):
        return {at for start, end in periods for at in range(start, end)}

    for _ in range(2000):
        some, others = (
            [(chance.randrange(30), chance.randrange(30)) for _ in range(chance.randrange(5))]
            for _ in range(2)
        )
        assert moments(without(some, others)) == moments(some) - moments(others)
        assert moments(shared(some, others)) == moments(some) & moments(others)


def test_a_process_that_ends_with_no_window_of_its_own_makes_no_folder(tmp_path):
    class Passing(Rank):
        """It is first heard of as it ends, long after its work."""

        def shipment(self, now_ns):
            return super().shipment(now_ns) if now_ns > START + 30 * SECOND else None

    passing = Passing(0, 1, job="a", helper=True)
    Node(tmp_path, [*ranks(2, 40), passing], 0.03, files=("chrome",)).run()
    (own,) = (path for path in trace_paths(tmp_path) if read_trace(path)["kinestream"]["helper"])
    assert read_trace(own)["kinestream_counts"]["left_out"]
    assert own.parent.parent in windows_in(tmp_path)
