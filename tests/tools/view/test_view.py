"""The page on the store, in a real Chromium."""

import gzip
import json

from kinestream.tools.bench.long_run import SECOND, START_NS, Plan, write_store

from tests.browsing import Tab
from tests.stores import Job

LABELS = """[...model.scenes.values()]
    .flatMap(one => [...one.lanes.values()]).flatMap(one => one.items).map(one => one.label)"""


def click_strip(tab, time):
    x, y = tab.read(f"""{{
        const {{ historyStrip }} = app, box = historyStrip.surface.canvas.getBoundingClientRect();
        return [box.x + historyStrip.x({time}), box.y + 3];
    }}""")
    tab.page.mouse.click(x, y)


def test_from_the_whole_run_to_a_kernel_of_a_slowdown_and_a_link_to_it(kinestream, page, tmp_path):
    slow_ns = START_NS + 12 * 60 * SECOND
    write_store(
        tmp_path / "run", Plan(2.1, ranks=1, slow_from_ns=slow_ns, launches=100, store_mb=3.1)
    )
    times = "--from", "2026-12-21T00:10Z", "--to", "2026-12-21T00:15Z"
    report, viewer = kinestream("report", "run", *times, "--json"), kinestream("view", "run")
    report = json.loads(report.succeeds().stdout)
    slow = [step for step in report["processes"][0]["steps"] if step["duration_ns"] > 0.15 * SECOND]
    (ended,) = (told for told in report["incidents"] if told["type"] == "slowdown_ended")
    assert ended["start_ns"] == slow[0]["start_ns"] and ended["details"]["cause"] == "data_loading"
    assert ended["end_ns"] == slow[-1]["start_ns"] + slow[-1]["duration_ns"]

    tab = Tab(page, viewer.url)
    tab.shows("#detail", "one value a minute")
    tab.shows("#answers", "busy on GPU 0")
    tab.shows("#simulated", "simulated")
    click_strip(tab, f"model.epoch.local('{slow_ns}')")
    tab.shows("#detail", "exact activities in part")
    tab.shows("#events", "in data loading")
    tab.press(".")
    tab.until("camera.span < 3e8 && model.details[0]?.detail === 'exact'")
    tab.shows("#answers", "data loading")
    page.mouse.click(*tab.spot("load_batch"))
    tab.shows("#details", "load_batch")
    with page.expect_download() as download:
        page.click("#download")
    events = json.loads(gzip.decompress(download.value.path().read_bytes()))["traceEvents"]
    assert sum(one.get("cat") == "kernel" for one in events) >= 100

    seen = tab.read("`${model.epoch.absolute(camera.start)}`")
    link = tab.until(f"location.hash.includes('from={seen}') && location.href")
    page.goto("about:blank")
    tab = Tab(page, link)
    tab.until(f"{LABELS}.some(one => one.startsWith('sim_gemm'))")
    assert abs(int(tab.read("`${model.epoch.absolute(camera.start)}`")) - int(seen)) < 1000

    # The page rewrites the address on its own, also between a change of it and that change's event.
    page.evaluate(f"""{{
        location.hash = 'from={START_NS + 99 * SECOND}&to={START_NS + 100 * SECOND}';
        history.replaceState(null, '', '{link}');
    }}""")
    tab.shows("#detail", "steps; no exact activities are left")
    tab.until(f"{LABELS}.some(one => one.startsWith('ProfilerStep#'))")
    assert viewer.stop().status == 0 and "error" not in viewer.stderr


def test_panel_answers_for_a_rank_that_is_off_the_screen(kinestream, page, tmp_path):
    for rank in range(14):
        Job(tmp_path, pid=rank + 1, rank=rank, job="j").steps(3, kernels=1 + rank, final=True)
    tab = Tab(page, kinestream("view", ".").url)
    tab.until("model.processes.length === 14")
    tab.read("model.chosenKey = model.processes[13].key")
    tab.until("model.summary?.kernels[0]?.count === 3 * 14")


def test_live_page_scrolls_back_into_an_earlier_run_and_returns(kinestream, page, tmp_path):
    Job(tmp_path / "kinestream-traces", command="python before.py").steps(40, final=True)
    agent = kinestream("demo", "--simulated", "--files", "store", "--history-mb", 1)
    tab = Tab(page, agent.url)
    tab.shows("#state", "live")
    page.locator("#runs").select_option("1")
    tab.shows("#detail", "exact activities")
    tab.until("model.summary?.kernels.map(one => [one.name, one.count]).join() === 'gemm,360'")
    page.click("#follow")
    tab.shows("#state", "live")
    tab.until("model.processes.length === 4 && model.history.run === 2 && !location.hash")

    # What memory has let go of this run is loaded under the same process.
    tab.until("model.status.forgotten_ns")
    start_ns = int(tab.read("model.history.from_ns"))
    page.evaluate(f"location.hash = 'from={start_ns + 10**8}&to={start_ns + 10**8 + 10**7}'")
    tab.shows("#detail", "exact activities")
    assert tab.read("model.processes.length") == 4
    agent.stop().succeeds()
