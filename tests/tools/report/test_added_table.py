"""A table that is only declared, and an incident that nobody has listed, are shown everywhere."""

import json
import shutil

import pytest
from kinestream.stream.model.incident import INCIDENT_EVENT

from tests.browsing import Tab
from tests.support import ROOT
from tests.traces import Trace

DECLARED = """_DECLARED = (
    Table(
        "call_verbs",
        summing=time_by("name", frozenset({KIND_BY_LABEL["cuda_runtime"]}), lambda own: own[4:10]),
        heading="CUDA calls by verb",
    ),
    Table("sizes", columns=Columns.BYTES, summing=summing.COPIES, heading="Copies by way"),
"""
SAID = "the learning rate has changed"


@pytest.fixture
def changed(kinestream, tmp_path):
    """Runs a copy of the package that has two more declarations, and no other change."""
    package = tmp_path / "changed" / "kinestream"
    shutil.copytree(ROOT / "api", package)
    for folder in ("stream", "sources", "sinks", "tools"):
        shutil.copytree(ROOT / folder, package / folder)
    path = package / "stream/analysis/tables/declarations.py"
    path.write_text(path.read_text().replace("_DECLARED = (\n", DECLARED))
    return lambda *arguments: kinestream(*arguments, PYTHONPATH=package.parent)


@pytest.fixture
def trace(tmp_path):
    trace = Trace()
    for at in range(7):
        trace.launch("aten::mm", "gemm", 1000 + 1000 * at, 500)
    for at, name in enumerate(("cudaMalloc", "cudaMallocHost", "cudaMallocAsync")):
        trace.add("cuda_runtime", name, 1100 + 1000 * at, 30 + at)
    trace.add("gpu_memcpy", "Memcpy HtoD", 1600, 50, 0, 7, device=0, stream=7, bytes=4096)
    said = [("rate_change", 3000, 3000, SAID)]
    said += [("slow_step", 1000 + 500 * at, 1400 + 500 * at, f"slow {at}") for at in range(11)]
    for sort, start, end, text in said:
        times = {"start_ns": start * 1000, "end_ns": end * 1000}
        args = {"type": sort, "text": text, "details": {}} | times
        trace.events.append({"ph": "M", "name": INCIDENT_EVENT, "pid": 100, "args": args})
    return trace.write(tmp_path / "t.json")


def test_report_has_them(changed, trace):
    as_json, as_text = changed("report", trace, "--json"), changed("report", trace)
    report = json.loads(as_json.succeeds().stdout)
    for tables in (report, *report["runs"]):
        rows = [(row["name"], row["count"], row["total_ns"]) for row in tables["call_verbs"]]
        assert rows == [("Malloc", 3, 93_000), ("Launch", 7, 28_000)]
        assert [row["bytes"] for row in tables["sizes"]] == [4096]
    assert "rate_change" in {incident["type"] for incident in report["incidents"]}
    text = as_text.succeeds().stdout
    assert text.partition("CUDA calls by verb")[2].splitlines()[1].split()[:2] == ["Malloc", "3"]
    assert "4,096" in text.partition("Copies by way")[2]
    assert SAID in text  # though it is the shortest of more than are listed


def test_top_and_the_page_have_them_and_a_row_leads_to_its_calls(changed, trace, page):
    agent = changed("replay", trace, "--speed", "max", "--no-trace", "--linger", 150)
    agent.says("serving for")
    top = changed("top", agent.url, "--once")
    tab = Tab(page, agent.url)
    tab.shows("#events", SAID)
    tab.shows("#answers", tab.read("model.hello.causes.python"))
    page.click("#tabs >> text=Copies by way")
    tab.shows("#top", "50 µs")
    assert not page.locator("#top td:first-child button").count()  # its summing does not say how
    page.click("#tabs >> text=CUDA calls by verb")
    page.locator("#top").get_by_role("button", name="Malloc").click()
    tab.shows("#found", "3 calls")
    tab.press("Enter")
    tab.until("model.selection?.activity?.name === 'cudaMalloc'")
    shown = top.succeeds().stdout.partition("CUDA calls by verb")[2]
    assert shown.splitlines()[1].split()[:2] == ["Malloc", "3"]
