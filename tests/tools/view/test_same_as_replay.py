"""`view` and `replay` of one file, in a real Chromium."""

import statistics

import kinestream as api

from tests.browsing import Tab
from tests.traces import Trace

STEPS, BEGIN_US = 700, 1_735_095_600 * 10**6


def write_trace(path):
    """More steps than the strip can draw. Every third is slower, and each kernel runs late."""
    trace, now, lengths = Trace(), BEGIN_US, []
    for number in range(1, STEPS + 1):
        lengths.append(length := 40_200 if number % 3 == 0 else 10_200)
        trace.add("user_annotation", f"ProfilerStep#{number}", now, length)
        trace.add("python_function", "train.py(3): step", now, length)
        trace.add("python_function", "data.py(7): read_shard", now + 100, length - 6000)
        trace.launch("aten::mm", "rare" if number % 100 == 50 else "gemm", now + length - 5000, 20)
        trace.events[-1]["ts"] += 3000
        now += length
    trace.write(path)
    return statistics.median(lengths) * 1000


def look_around(tab, page, start_ns, end_ns):
    seen = {}

    def go_to(from_ns, to_ns):
        page.evaluate(f"location.hash = 'from={from_ns}&to={to_ns}'")
        asked = "model.epoch.local(model.summary?.asked_ns?.[0] ?? 0)"
        tab.until(
            f"Math.abs({asked} - model.epoch.local('{from_ns}')) < 1e3 && model.summary.flame"
        )
        tab.settle()  # the panels are filled in the next frame
        summary = tab.read("model.summary")
        for process in summary["processes"]:
            del process["key"]
        for row in (*summary["findings"], *summary["spans"]):
            row.pop("process", None), row.pop("buckets", None)
        return summary, page.inner_text("#answers"), page.inner_text("#top")

    tab.until("model.scenes.size")
    page.click("#flame-toggle")
    seen["whole"] = go_to(start_ns - 10**6, end_ns + 10**6)
    seen["part"] = go_to(start_ns + 3 * 10**8, start_ns + 4 * 10**8)
    page.fill("#search", "rare")
    for index in range(1, 4):
        page.press("#search", "Enter")
        tab.shows("#found", f"{index} of 7")
        tab.shows("#details", f"ProfilerStep#{100 * index - 50}")
    seen["op"] = tab.read("model.selection.op?.label")
    seen["details"] = page.inner_text("#details")
    return seen


def test_the_same_steps_show_the_same(kinestream, page, tmp_path):
    median_ns = write_trace(tmp_path / "t.json")
    report = api.report(tmp_path / "t.json")
    period = report["start_ns"], report["end_ns"]
    viewer = kinestream("view", "t.json")
    agent = kinestream("replay", "t.json", "--speed", "max", "--no-trace", "--linger", 150)
    agent.says("serving for")
    viewed = look_around(Tab(page, viewer.url), page, *period)
    replayed = look_around(Tab(page, agent.url), page, *period)
    assert viewed == replayed

    whole, _, _ = viewed["whole"]
    assert whole["processes"][0]["step_times"] == report["processes"][0]["step_times"]
    assert whole["processes"][0]["step_times"]["median_ns"] == median_ns
    assert whole["flame"]["whole"]
    assert [frame["function"] for frame in whole["flame"]["frames"]][-2:] == ["step", "read_shard"]
    assert viewed["op"] == "aten::mm"
