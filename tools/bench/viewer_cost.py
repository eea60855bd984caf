"""The page and a subscriber, at 500,000 activities a second."""

import time
from typing import Any

from .agents import Agent, served
from .clients import delays_ms, watch
from .figures import show, show_tail
from .load import PEAK_RATE
from .programs import LOAD, Job, chromium_tab

_PAGE_SECONDS = 60
# Adds the time in message handlers to that of the next animation frame.
_METER = """
window.meter = { bytes: 0, pending: 0, frames: [] };
const timed = (work, after) => (argument) => {
    const began = performance.now();
    work(argument);
    meter.pending += performance.now() - began;
    after(argument);
};
const request = requestAnimationFrame;
window.requestAnimationFrame = (work) =>
    request(timed(work, () => (meter.frames.push(meter.pending), (meter.pending = 0))));
Object.defineProperty(WebSocket.prototype, "onmessage", { set(work) {
    this.addEventListener("message", timed(work, ({ data }) => (meter.bytes += data.length)));
} });
"""


def _page(agent: Agent, job: Job) -> None:
    with chromium_tab(viewport={"width": 1400, "height": 800}) as page:
        page.add_init_script(_METER)
        page.goto(agent.url)
        tools = page.context.new_cdp_session(page)

        def read() -> tuple[Any, float]:
            meter = page.evaluate("({...meter, frames: meter.frames.splice(0)})")
            tools.send("HeapProfiler.collectGarbage")
            return meter, tools.send("Runtime.getHeapUsage")["usedSize"] / 1e6

        job.tell("train", rate=PEAK_RATE, seconds=_PAGE_SECONDS + 17)
        time.sleep(15)
        before, before_mb = read()
        page.evaluate("meter.frames.length = 0")
        time.sleep(_PAGE_SECONDS)
        after, after_mb = read()
        note = f"{job.made().per_second:,.0f}/s made; dropped: {dict(agent.dropped())}"
    rate_mb = (after["bytes"] - before["bytes"]) / _PAGE_SECONDS / 1e6
    show("bytes to a following page", rate_mb, "MB/s", at_most=1, note=note)
    show_tail("script per frame", after["frames"], most_ms=16)
    show("the tab's heap", after_mb, "MB", ("at first", before_mb), at_most=before_mb + 1)


def _latency(agent: Agent, job: Job) -> None:
    watch(agent)
    delays = delays_ms(agent, "user_annotation", "kernel")
    job.ask("train", rate=PEAK_RATE, seconds=40)
    agent.settle()
    for kind, times_ms in delays.items():
        show_tail(f"from the end of a {kind} to a subscriber", times_ms, most_ms=250)


def viewer_cost() -> None:
    for measure in (_latency, _page):
        with served() as agent, agent.attach(LOAD) as job:
            job.ask("train", rate=PEAK_RATE, seconds=1)
            measure(agent, job)
