"""Each finding on a real PyTorch job with that fault, and none on the same job without it."""

import json

from kinestream.stream.config.selection import Selection
from kinestream.stream.config.settings import Config
from kinestream.stream.results.findings import findings_of
from kinestream.tools.inputs import study

from tests.browsing import Tab
from tests.support import JOBS, eventually, shared

FAULTS = (
    *("data_loading", "sync", "launch_bound", "pageable_copies"),
    *("exposed_communication", "gc", "recompilation", "throttling"),
)


def test_each_planted_fault_is_a_finding_and_a_healthy_job_has_none(kinestream, cuda_build):
    script = JOBS / "faulty.py"
    options = "--files", "store", "--stack-hz", 0
    command = cuda_build.python, script, "none", *FAULTS
    job = kinestream("run", *options, "--", *command, LD_LIBRARY_PATH=cuda_build.driver)
    pids = dict(job.line().split() for _ in FAULTS)
    eventually(lambda: job.metric("gpu_throttled", reason="thermal"), "a reading of the heat")
    (job.folder.parent / "overheated").unlink()
    pids |= [job.succeeds().stdout.split()]

    whole = study(Config(), [job.folder], Selection())
    from_activities = study(Config(), [job.folder], Selection(start=whole.period[0] + 10**9))
    for processes in (whole.processes, from_activities.processes):
        found = {
            process.pid: findings_of({process: one.tables}) for process, one in processes.items()
        }
        rules = {fault: {one.rule: one for one in found[int(pid)]} for fault, pid in pids.items()}
        assert rules["none"] == {}
        planted = {fault: rules[fault][fault] for fault in FAULTS}
        assert planted["sync"].within == "aten::item"
        assert planted["exposed_communication"].within == "allreduce"
        assert "thermal" in planted["throttling"].evidence


def test_the_page_top_and_report_show_the_same_findings(kinestream, page):
    trace = shared("traces/kineto_2021_01_array.json.gz")
    report = kinestream("report", trace, "--json")
    replay = kinestream("replay", trace, "--speed", "max", "--no-trace", "--linger", 100)
    findings = json.loads(report.succeeds().stdout)["findings"]
    assert {"launch_bound", "data_loading"} <= {one["rule"] for one in findings}
    replay.says("serving for")
    top = kinestream("top", replay.url, "--once", "--seconds", 100)
    tab = Tab(page, replay.url)
    tab.press("0")
    for one in findings:
        page.locator("#findings").get_by_role("button", name=one["title"]).click()
        tab.shows("#findings", one["evidence"])
        assert one["evidence"] in top.succeeds().stdout
