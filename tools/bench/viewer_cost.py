"""The page and a subscriber, at 500,000 activities a second."""

import time
from typing import Any

import numpy as np

from ... import subscribe
from .agents import Agent, served
from .clients import in_background, watch
from .figures import show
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
    _show_tail("script per frame", after["frames"], most_ms=16)
    show("the tab's heap", after_mb, "MB", ("at first", before_mb), at_most=before_mb + 1)


def _show_tail(measure: str, times_ms: list[float], most_ms: float) -> None:
    median_ms, p99_ms, worst_ms = np.percentile(times_ms, [50, 99, 100])
    note = f"median {median_ms:.1f}, worst {worst_ms:.1f}, of {len(times_ms):,}"
    show(f"{measure}, p99", p99_ms, "ms", at_most=most_ms, note=note)


def _latency(agent: Agent, job: Job) -> None:
    # A buffer completes after its kernels end, so theirs is more than the delay since then.
    delays_ms: dict[str, list[float]] = {"user_annotation": [], "kernel": []}

    def listen() -> None:
        with subscribe(agent.url, kinds=list(delays_ms), name="probe") as batches:
            for activity in (activity for batch in batches for activity in batch):
                delays_ms[activity.category].append((time.time_ns() - activity.end_ns) / 1e6)

    watch(agent)
    in_background(listen)
    job.ask("train", rate=PEAK_RATE, seconds=40)
    agent.settle()
    for kind, times_ms in delays_ms.items():
        _show_tail(f"from the end of a {kind} to a subscriber", times_ms, most_ms=250)


def viewer_cost() -> None:
    for measure in (_latency, _page):
        with served() as agent, agent.attach(LOAD) as job:
            job.ask("train", rate=PEAK_RATE, seconds=1)
            measure(agent, job)
