"""The page, in a real Chromium. Each test also fails if the console shows an error."""

import contextlib
import json
import re

import pytest

from tests.browsing import Tab
from tests.support import eventually, read_trace, shared
from tests.tunnel import Tunnel

EVIL = "<img src=x onerror=alert(1)>"


def event(category, name, ts, dur, tid=1, pid=1, **args):
    return {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid} | {
        "ts": ts,
        "dur": dur,
        "args": args,
    }


def launch(op, kernel, ts, number, **args):
    ids = {"External id": number, "correlation": number}
    return [
        event("cpu_op", op, ts, 30, **{"External id": number}),
        event("cuda_runtime", "cudaLaunchKernel", ts + 10, 5, **ids),
        event("kernel", kernel, ts + 52, 20, 7, 0, device=0, stream=7, **ids, **args),
    ]


def many_launches():
    """Four seconds of them, with three needles."""
    names = dict.fromkeys((500, 2000, 3500), ("aten::needle", "needle_kernel"))
    return [
        one
        for n in range(1, 4000)
        for one in launch(*names.get(n, ("aten::hay", "hay_kernel")), 1000 * n, n, grid=[n, 1, 1])
    ]


def test_it_follows_pauses_while_capture_goes_on_and_leads_back(kinestream, page):
    demo = kinestream("demo", "--simulated", "--no-trace", "--seconds", 150)
    tab = Tab(page, demo.url)
    tab.shows("#top", "sim_fused_adamw")
    tab.shows("#findings", "the others wait for rank 2")
    tab.shows("#answers", "data loading")
    assert page.locator("#simulated").is_visible() and page.inner_text("#state") == "live"
    picture = "timeline.surface.canvas.toDataURL()"
    tab.until(f"{picture} !== {tab.read(picture)!r} && model.steps.length > 15")

    tab.press("Space")
    tab.shows("#state", "paused")
    start, now = tab.read("[camera.start, camera.held.end]")
    tab.until(f"camera.held.end > {now} + 5e8")
    assert tab.read("camera.start") == start

    strip = tab.box("#steps")
    page.mouse.click(strip["x"] + 172, strip["y"] + 20)
    tab.until("camera.start < model.steps[0].start && camera.end < model.steps[1].end")
    tab.press(".", ".")
    assert tab.read("camera.start > model.steps[1].start && camera.end > model.steps[2].end")
    page.mouse.move(*tab.spot("sim_gemm_bf16_256x128"))
    assert re.search("kernel · .*\nop: aten::addmm", page.text_content("#tooltip"))
    page.locator("#minimap").click(position={"x": strip["width"] - 30, "y": 20})
    tab.until("camera.start > model.steps[8].end")

    tab.press("Space")
    tab.until(f"camera.following && camera.start > {now}")
    tab.drag(500, 400, 700)
    tab.shows("#state", "paused")
    demo.stop()
    tab.shows("#state", "ended")


def test_zooming_from_everything_to_one_kernel_and_along_its_link(replayed, page):
    tab = replayed(many_launches())
    assert tab.read("timeline.near.at(-1).lanes[0].items.some((item) => item.count > 1)")
    while tab.read("camera.span") > 4e5:
        x = tab.read("camera.x(model.epoch.local(2_000_060_000))")
        page.mouse.move(x, 300)
        page.mouse.wheel(0, -300)
        tab.settle()
    page.mouse.click(*tab.spot("needle_kernel"))
    tab.shows("#details", "Launch delay")
    details = page.inner_text("#details")
    for text in ("needle_kernel", "42 µs", "aten::needle", "cudaLaunchKernel", "[2000, 1, 1]"):
        assert text in details
    arrows = "timeline.arrows.map(({ from, to }) => [from.label, to.label])"
    assert tab.read(arrows) == [["cudaLaunchKernel", "needle_kernel"]]

    page.get_by_role("button", name="aten::needle").first.click()
    tab.shows("#details", "Launched 1, for 20 µs")
    assert tab.read(arrows) == [["aten::needle", "needle_kernel"]]
    tab.press("ArrowDown")
    tab.until("model.selection.activity?.label === 'cudaLaunchKernel'")
    tab.press("f")
    assert tab.read("camera.span") == 10_000
    page.keyboard.down("w")
    tab.until("camera.span === 10")
    page.keyboard.up("w")
    start = tab.read("camera.start")
    tab.press("d")
    assert tab.read("camera.start") > start
    tab.press("0")
    assert tab.read("camera.span") > 3.9e9


def test_search_highlights_matches_and_steps_through_them(replayed, page):
    tab = replayed(many_launches())
    tab.press("/")
    page.keyboard.type("NEEDLE_k")
    tab.until("timeline.near.flatMap((band) => band.lanes[0]?.matches ?? []).length === 3")
    for key, index, grid in (
        ("Enter", 1, 500),
        ("Enter", 2, 2000),
        ("Shift+Enter", 1, 500),
        ("Shift+Enter", 3, 3500),
    ):
        tab.press(key)
        tab.shows("#found", f"{index} of 3")
        tab.shows("#details", f"[{grid}, 1, 1]")
    x, y = tab.spot("needle_kernel")
    eventually(lambda: tab.pixel(x, y + 6) == [0xE8, 0x59, 0x0C, 255], "the match's underline")
    page.fill("#search", "no such name")
    tab.press("Enter")
    tab.shows("#found", "no match")


def test_measuring_sorting_pinching_and_downloading(replayed, page, tmp_path):
    tab = replayed(many_launches())
    tab.shows("#top", "needle_kernel")
    names = page.locator("#top td:first-child")
    assert names.all_text_contents() == ["hay_kernel", "needle_kernel"]
    page.get_by_role("button", name="Total").click()
    assert names.all_text_contents() == ["needle_kernel", "hay_kernel"]

    ruler_y = tab.box("#timeline")["y"] + 10
    left, right = tab.read("[1.5e9, 2.5e9].map((ns) => camera.x(model.epoch.local(ns)))")
    tab.drag(left, ruler_y, right)
    tab.shows("#range", "Measured")
    start, end = tab.read("[model.measured.start, model.measured.end]")
    assert end - start == pytest.approx(1e9, rel=0.02)
    with page.expect_download() as download:
        page.click("#download")
    download.value.save_as(tmp_path / "saved.json.gz")
    events = read_trace(tmp_path / "saved.json.gz")["traceEvents"]
    assert sorted(one["start_ns"] for one in events if one.get("cat") == "kernel") == [
        at for n in range(4000) if start <= (at := n * 10**6 + 52_000) + 20_000 and at <= end
    ]

    span, touch = tab.read("camera.span"), page.context.new_cdp_session(page)
    for sort, apart in (("touchStart", 50), ("touchMove", 100), ("touchMove", 200)):
        points = [{"x": 600 + side * apart, "y": 400, "id": side + 1} for side in (-1, 1)]
        touch.send("Input.dispatchTouchEvent", {"type": sort, "touchPoints": points})
    tab.until(f"Math.abs({span} / camera.span - 4) < 0.1")


def test_markup_in_any_name_stays_text(replayed, page):
    counter = {"ph": "C", "name": EVIL, "pid": 1, "tid": 1, "ts": 5, "args": {"value": 3}}
    named = [
        {"ph": "M", "name": what, "pid": 1, "tid": 1, "args": {"name": EVIL}}
        for what in ("process_name", "thread_name")
    ]
    tab = replayed([*launch(EVIL, EVIL, 0, 1, **{EVIL: EVIL}), counter, *named])
    page.mouse.click(*tab.spot(EVIL))
    page.mouse.move(*tab.spot(EVIL))
    for place in ("#details dt", "#details dd", "#top", "#tooltip", ".group"):
        tab.shows(place, "<img src=x")
    assert page.locator("img").count() == 0


def test_groups_collapse_by_keyboard_in_both_themes_at_laptop_width(replayed, page):
    page.set_viewport_size({"width": 1024, "height": 640})
    tab = replayed(launch("aten::op", "kernel", 0, 1))
    lanes = "timeline.near.filter((band) => !band.group).length"
    before, light = tab.read(lanes), tab.pixel(600, 600)
    page.get_by_role("button", name="CPU", expanded=True).focus()
    tab.press("Enter")
    assert tab.read(lanes) == before - 1
    page.emulate_media(color_scheme="dark")
    eventually(lambda: sum(tab.pixel(600, 600)[:3]) < 200 < sum(light[:3]))
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_it_reconnects_through_a_tunnel_a_prefix_and_another_name(kinestream, page):
    options = "--simulated", "--no-trace", "--allow-host", "gpu.localhost"
    first, second = (kinestream("demo", *options, "--trace-id", name) for name in "ab")
    with contextlib.closing(Tunnel(first.port)) as tunnel:
        tab = Tab(page, f"http://gpu.localhost:{tunnel.port}/nodes/3/")
        tab.shows("#top", "sim_gemm")
        for agent, name in ((first, "a"), (second, "b")):
            tunnel.is_open.clear()
            tunnel.cut()
            tab.shows("#state", "disconnected")
            reached = tab.read("camera.held.end")
            tunnel.target_port = agent.port
            tunnel.is_open.set()
            tab.shows("#state", "live")
            newest = "[...model.scenes.values()][0]?.reached"
            tab.until(f"model.hello.trace_id === {name!r} && {newest} > {reached}")
        page.close()


def test_waiting_no_gpu_open_spans_and_a_hang_that_leads_to_its_moment(simulate, kinestream, page):
    script = """
        sim.checkpoint()
        with sim.op("aten::stuck"):
            sim.checkpoint()
    """
    job = simulate(script, "--hang-seconds", 1, "--stack-hz", 0)
    tab = Tab(page, job.url)
    tab.shows("#state", "waiting for activity")
    job.line(), job.tell(), job.line()
    tab.shows("#hang", "aten::stuck has not ended")
    page.locator("#events button").click()
    tab.shows("#state", "paused")
    page.mouse.move(*tab.spot("aten::stuck"))
    assert "open for" in page.text_content("#tooltip")
    # A view that reaches back before the agent's memory is drawn from the store.
    tab.until("model.history?.runs.length")
    hang = tab.read("model.incidents[0]")  # which begins when the agent learns of the op
    began_ns = int(hang["end_ns"]) - int(hang["details"]["threads"][0]["spans"][0]["open_ns"])
    page.goto("about:blank")
    tab = Tab(page, f"{job.url}#from={began_ns - 10**8}&to={began_ns + 10**8}")
    tab.until("model.details.length && model.summary")
    tab.read("timeline.reveal({ process: model.focus.key, lane: '', start_ns: 0, end_ns: 0 })")
    page.mouse.move(*tab.spot("aten::stuck"))
    assert "open for" in page.text_content("#tooltip")
    kinestream("pause", job.url).succeeds()
    tab.shows("#state", "collection paused")
    job.succeeds()


def test_a_real_trace_shows_the_numbers_of_report(kinestream, page):
    trace = shared("traces/a100_ddp_nccl.json.gz")
    agent = kinestream("replay", trace, "--speed", "max", "--no-trace", "--linger", 150)
    (process,) = json.loads(kinestream("report", trace, "--json").succeeds().stdout)["processes"]
    agent.says("serving for")
    shown = Tab(page, agent.url).until("model.summary?.processes[0]?.devices[0]")
    for part in ("split_ns", "idle_ns", "classes"):
        assert shown[part] == process["devices"][0][part]
