"""The page never misleads: downloads, stale messages, hatching and the token."""

import contextlib
import json
import urllib.error

import kinestream as api
import pytest
from websockets.sync.client import connect

from tests.browsing import Tab
from tests.support import read_trace, shared
from tests.traces import Trace
from tests.tunnel import Tunnel


def saved(page, path):
    with page.expect_download() as download:
        page.click("#download")
    download.value.save_as(path)
    return path


def measure(tab, from_us, to_us):
    stretch = f"start: model.epoch.local({from_us * 1000}), end: model.epoch.local({to_us * 1000})"
    tab.read(f"model.measured = {{ {stretch} }}")
    tab.until(f"model.summary?.asked_ns?.[0] === {from_us * 1000}")


def test_a_stretch_has_one_length_and_its_download_gives_the_pages_answers(
    replayed, page, tmp_path
):
    trace = Trace()
    for at in range(20):
        trace.launch("aten::mm", "gemm", 1000 + 100 * at, 60)
        trace.events[-1]["ts"] += 9000  # launched long before it runs
    tab = replayed(trace.events)
    measure(tab, 10_270, 10_830)  # from inside a gap to inside a kernel
    tab.shows("#range", "Measured: 560 µs")
    (shown,) = tab.read("model.summary.processes[0].devices")
    (device,) = api.report(saved(page, tmp_path / "part.json.gz"))["processes"][0]["devices"]
    assert device["split_ns"] == shown["split_ns"] and shown["split_ns"]["busy"] == 330_000
    assert device["idle_ns"] == shown["idle_ns"] == {"launch": 230_000}

    measure(tab, 5000, 11_000)
    tab.shows("#range", "Measured: 6 ms")
    tab.shows("#answers", "The time split is for 1 ms of it")


@pytest.mark.parametrize("has_store", [False, True])
def test_a_download_is_whole_or_says_what_it_lacks(replayed, page, tmp_path, has_store):
    trace = Trace()
    for at in range(12_000):
        trace.launch("aten::mm", "gemm", 1000 + 5000 * at, 4000)
    files = ("--files", "store") if has_store else ("--no-trace",)
    tab = replayed(trace.events, "--history-mb", 1, *files)
    tab.press("0")
    path = saved(page, tmp_path / "all.json.gz")
    starts = [one["ts"] for one in read_trace(path)["traceEvents"] if one.get("cat") == "kernel"]
    assert len(starts) == len(set(starts))
    if has_store:
        assert len(starts) == 12_000 and page.locator("#problem").is_hidden()
        return
    assert 0 < len(starts) < 12_000
    tab.shows("#problem", "The download lacks")
    assert "The run wrote no files" in page.inner_text("#problem")
    assert "no_longer_held" in [one["reason"] for one in api.report(path)["dropped"]]


def test_nothing_of_a_run_that_has_ended_stays_in_the_next(replayed, kinestream, page):
    tab = replayed(Trace().launch("aten::mm", "gemm", 100, 50).events)
    page.fill("#search", "gemm")
    tab.press("Enter")
    tab.shows("#found", "1 of 1")
    port = replayed.agent.port
    replayed.agent.stop()
    tab.shows("#notice", "The run wrote no files. This page shows the next run")
    page.click("#download")
    tab.shows("#problem", "Nothing was downloaded")
    kinestream("replay", "t.json", "--no-trace", "--linger", 150, "--listen", f"127.0.0.1:{port}")
    page.locator("#problem").wait_for(state="hidden")
    assert page.locator("#found").is_hidden() and page.locator("#notice").is_hidden()
    tab.shows("#verdict", "No finding here, and no incident")


def test_the_token_is_asked_for_and_a_wrong_one_is_called_wrong(kinestream, page, tmp_path):
    page.expected_errors.append("401|Authentication failed")
    Trace().launch("aten::mm", "gemm", 100, 50).write(tmp_path / "t.json")
    options, token = ("t.json", "--no-trace", "--linger", 150, "--token"), "ab+cd/ef=="
    first, second = (kinestream("replay", *options, one) for one in (token, "another"))
    with contextlib.closing(Tunnel(first.port)) as tunnel:
        url = f"http://127.0.0.1:{tunnel.port}/gpu/node1/"
        visited = []
        page.on("request", lambda sent: sent.is_navigation_request() and visited.append(sent.url))
        page.goto(url)
        for words, typed in (("needs its token", "ab cd"), ("That token is wrong", token)):
            page.get_by_role("alert").filter(has_text=words).wait_for()
            page.get_by_label("Token").fill(typed)
            page.keyboard.press("Enter")
        page.locator("#top", has_text="gemm").wait_for()
        page.reload()
        page.locator("#top", has_text="gemm").wait_for()
        assert visited == [url, url] and "token" not in page.url
        page.evaluate("sessionStorage.clear()")
        page.goto(f"{url}?a=1&token={token}")
        page.locator("#top", has_text="gemm").wait_for()
        page.keyboard.press("w")
        page.wait_for_url("**#from=*")
        link = page.url
        assert link.startswith(f"{url}?a=1#from=")
        page.reload()
        page.locator("#top", has_text="gemm").wait_for()
        with contextlib.closing(page.context.browser.new_page()) as shared:
            shared.goto(link)
            shared.get_by_label("Token").fill(token)
            shared.keyboard.press("Enter")
            shared.locator("#top", has_text="gemm").wait_for()
            assert shared.url.startswith(f"{url}?a=1#from=")
        assert saved(page, tmp_path / "saved.json.gz").stat().st_size
        tunnel.target_port = second.port
        tunnel.cut()
        page.locator("#notice", has_text="refuses this page's token").wait_for()
        page.close()
    with pytest.raises(urllib.error.HTTPError) as refusal:
        first.get("metrics?token=no")
    with refusal.value as reply:
        assert reply.read() == b"the token is wrong\n"


def test_dropped_and_late_gpu_data_are_hatched(simulate, page):
    script = """
        sim.launch("kept"), sim.flush()
        sim.set_knobs(no_space=1), sim.graph_launch("lost", 7), sim.set_knobs(no_space=0)
        sim.launch("kept"), sim.flush()
        sim.set_knobs(stuck=1), sim.launch("late")
        sim.checkpoint()
        sim.set_knobs(stuck=0)
    """
    job = simulate(script, "--no-trace")
    page.add_init_script("""{
        const { clip } = CanvasRenderingContext2D.prototype;
        window.hatched = new Set();
        CanvasRenderingContext2D.prototype.clip = function () {
            hatched.add(this.strokeStyle);
            clip.call(this);
        };
    }""")
    tab = Tab(page, job.url)
    tab.shows("#health", "7 (cupti, no_buffer_space")
    assert page.locator("#dropped").is_visible()
    tab.until("model.status.gpu_lag_ns > 2e8")
    tab.press("0")
    red, grey = "#cf222e", "#5c6672"
    tab.until(f"hatched.has({red!r}) && hatched.has({grey!r})")
    job.succeeds()


def test_the_verdict_on_ranks_does_not_depend_on_the_speed_of_a_replay(kinestream):
    def verdict(agent):
        with connect(f"ws{agent.url[4:]}view", proxy=None) as socket:
            jobs = (job for message in map(json.loads, socket) for job in message.get("jobs", ()))
            job = next(one for one in jobs if one["matched"] >= 8 * 8)  # laps of one step
        return [one["rank"] for one in job["stragglers"]]

    folder = shared("traces/dlrm_8_ranks")
    agents = [
        kinestream("replay", folder, "--loop", "--no-trace", "--speed", one) for one in (0.2, 0.8)
    ]
    assert [*map(verdict, agents)] == [[7], [7]]


def test_the_strips_median_is_of_all_steps_and_not_of_the_slower_that_it_keeps(replayed, page):
    page.add_init_script("""{
        const context = CanvasRenderingContext2D.prototype, draw = context.fillText;
        context.fillText = function (text, ...place) {
            if (text.startsWith("median")) window.median = text;
            draw.call(this, text, ...place);
        };
    }""")
    trace, start = Trace(), 1000
    for number in range(1, 2001):
        length = 40_000 if number % 3 == 0 else 10_000
        trace.add("user_annotation", f"ProfilerStep#{number}", start, length)
        start += length
    tab = replayed(trace.events)
    tab.press("0")
    tab.until("window.median === 'median 10 ms in view'")
    assert (
        tab.read("model.steps.filter(step => step.time > 20e6).length / model.steps.length") > 0.5
    )


def test_the_list_of_runs_follows_the_store_when_their_number_stays_the_same(replayed, page):
    tab = replayed(
        [{"ph": "X", "cat": "cpu_op", "name": "op", "pid": 1, "tid": 1, "ts": 1, "dur": 9}]
    )
    for numbers in ([1, 2], [2, 3]):  # the oldest is deleted as a new one begins
        runs = [{"run": run, "start_ns": 0, "end_ns": 1, "command": "train"} for run in numbers]
        listed = tab.read(f"""import('./state_panel.js').then(({{ showRuns }}) => {{
            showRuns({{ history: {{ runs: {runs}, run: 2 }}, epoch: model.epoch }});
            return [...document.querySelector('#runs').options].map(option => +option.value);
        }})""")
        assert listed == numbers
