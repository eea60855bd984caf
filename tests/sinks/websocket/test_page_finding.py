"""Finding things on the page: the longest call, a row's calls, ranks and the keys."""

import pytest

from tests.browsing import Tab
from tests.support import shared
from tests.traces import Trace

LONG = (
    "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x{}x64_warpgroupsize1x1x1_execute_kernel"
)
# What a reader can see of each name: the letters whose boxes are not cut off.
READABLE = """[...document.querySelectorAll('#top td:first-child .elided')].map((name) =>
    [...name.children].map((part) => [...part.textContent].filter((_, at) => {
        const range = new Range();
        range.setStart(part.firstChild, at), range.setEnd(part.firstChild, at + 1);
        const isCut = part.scrollWidth > part.clientWidth;
        const right = part.getBoundingClientRect().right - 10 * isCut;
        return range.getBoundingClientRect().right <= right + 0.5;
    }).join('')).join('…'))"""


@pytest.fixture(autouse=True)
def laptop(page):
    page.set_viewport_size({"width": 1280, "height": 720})


def row(page, text):
    return page.locator("#top tr").filter(has=page.get_by_text(text, exact=True))


def test_the_longest_call_of_a_real_trace_is_one_click_away(kinestream, page):
    trace = shared("traces/b200_eager_overlap.json.gz")
    agent = kinestream("replay", trace, "--speed", "max", "--no-trace", "--linger", 150)
    agent.says("serving for")
    tab = Tab(page, agent.url)
    page.click("#columns >> text=Longest")
    page.locator("#top tr").first.get_by_role("button", name="223.2 µs").click()
    tab.shows("#details", "multimem_all_reduce_kernel")
    assert "223.2" in page.inner_text("#details") and tab.read("camera.span") < 10**6
    assert 0 < tab.box("#details-section")["y"] < 100
    assert tab.spot(tab.read("model.selection.activity.label"))[1] < 720


def test_a_row_stands_for_exactly_its_calls_and_similar_names_read_apart(replayed, page):
    trace = Trace()
    for at in range(24):
        start = 1000 + 10_000 * at
        trace.launch("aten::mm", "gemm", start, 900 if at == 17 else 100 + at)
        trace.launch("aten::mm_backward", "backward_gemm", start + 2000, 50)
        trace.add("kernel", LONG.format(128 << at % 2), start + 4000, 30, 0, 7, device=0, stream=7)
    tab = replayed(trace.launch("none_such", "fill", 500, 1).events)
    tab.shows("#top", "backward_gemm")
    readable = page.evaluate(READABLE)
    assert len(set(readable)) == 5 and sum("tilesize128x256" in one for one in readable) == 1

    row(page, "gemm").get_by_role("button").first.click()
    tab.shows("#found", "24 calls")
    assert page.locator("#durations button").count() >= 3
    for index in (1, 2):
        tab.press("Enter")
        tab.shows("#found", f"{index} of 24")
        tab.until("model.selection.activity?.label === 'gemm'")
    page.locator("#durations button").last.click()
    tab.shows("#details", "900 µs")

    tab.press("Escape", "0")
    assert page.input_value("#search") == "" and not tab.read("model.isSearching")
    page.click("#tabs >> text=GPU by op")
    row(page, "none").get_by_role("button").first.click()
    tab.shows("#found", "24 calls")
    tab.press("Enter")
    tab.shows("#details", "tilesize128x128")

    edge, before = tab.box("#edge"), tab.box("#side")
    tab.drag(edge["x"] + 2, 400, edge["x"] - 298)
    assert tab.box("#side")["width"] == pytest.approx(before["width"] + 300, abs=9)


def test_keys_measure_and_step_through_merged_kernels(replayed, page):
    trace = Trace().launch("aten::mm", "first", 100, 200_000)
    for at in range(5):
        trace.launch("aten::add", f"tiny{at}", 300_000 + 20 * at, 5)
    tab = replayed(trace.launch("aten::mm", "last", 500_000, 200_000).events)
    page.mouse.click(*tab.spot("first"))
    tab.shows("#details", "first")
    tab.press("m")
    tab.shows("#range", "Measured: 200 ms")
    for label in ("tiny0", "tiny1"):
        tab.press("ArrowRight")
        tab.until(f"model.selection.activity?.label === {label!r}")
        tab.spot(label)
    tab.press("m")
    tab.shows("#range", "Measured: 299.9 ms")


def test_the_demo_shows_what_is_wrong_and_each_click_lands(kinestream, page):
    demo = kinestream("demo", "--simulated", "--no-trace", "--seconds", 150)
    tab = Tab(page, demo.url)
    tab.shows("#findings", "wait for rank 2")
    demo.says(r"wait for rank 2 .* data loading, at `augment` \(data.py:47\)")  # as in the README
    tab.shows("#events", "in `save_checkpoint` (train.py:88)")
    for first_screen in ("#findings", "#events", ".headline"):
        box = tab.box(first_screen)
        assert box["y"] + box["height"] < 720
    assert "The others wait for rank 2" in page.inner_text("#ranks")
    assert page.locator("#rank-grid button").all_inner_texts() == list("0123")

    page.locator("#top td:first-child button").first.hover()
    page.mouse.down()
    pressed = tab.read("`${model.summary.end_ns}`")
    tab.until(f"`${{model.summary.end_ns}}` !== {pressed!r}")
    tab.settle()
    page.mouse.up()
    tab.shows("#found", "calls")
    tab.press("Escape")

    page.locator("#rank-grid").get_by_role("button", name="rank 3").click()
    tab.until("model.focus.rank === 3")
    lowest = """Math.max(...timeline.layout.bands.filter((band) => band.process.rank === 3)
        .map((band) => band.top + band.height)) - timeline.scroller.scrollTop"""
    assert tab.read(lowest) <= tab.read("timeline.scroller.clientHeight")
    tab.settle()
    ruler = tab.box("#timeline")
    over = "([x, y]) => document.elementFromPoint(x, y).id"
    assert {page.evaluate(over, [40, ruler["y"] + y]) for y in (2, 12, 22)} == {"timeline"}

    tab.press("Space", "/")
    page.keyboard.type("augment")
    tab.press("Enter")
    tab.until("model.focus.rank === 2 && model.selection")
    page.locator("#scroller").focus()
    tab.press("m")
    tab.shows("#range", "Measured")
    page.click("#follow")
    tab.shows("#range", "Around the view")
