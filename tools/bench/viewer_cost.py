"""The page and a subscriber, at 500,000 activities a second."""

import importlib
import shutil
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...sources.subscription import Subscription
from ...stream.model.errors import KinestreamError
from ...stream.model.kinds import Kind
from .clients import in_background, watch
from .harness import LOAD, Bench, Job, Result, Served, served

RATE = 500_000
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


def _page(agent: Served, job: Job) -> Iterator[Result]:
    with importlib.import_module("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1400, "height": 800})
        page.add_init_script(_METER)
        page.goto(agent.url)
        tools = page.context.new_cdp_session(page)

        def read() -> tuple[Any, float]:
            meter = page.evaluate("({...meter, frames: meter.frames.splice(0)})")
            tools.send("HeapProfiler.collectGarbage")
            return meter, tools.send("Runtime.getHeapUsage")["usedSize"] / 1e6

        job.tell(rate=RATE, seconds=_PAGE_SECONDS + 17)
        time.sleep(15)
        before, before_mb = read()
        page.evaluate("meter.frames.length = 0")
        time.sleep(_PAGE_SECONDS)
        after, after_mb = read()
        told = job.answer()
        browser.close()
    rate_mb = (after["bytes"] - before["bytes"]) / _PAGE_SECONDS / 1e6
    note = f"{told['made'] * 1e9 / told['wall_ns']:,.0f}/s made; dropped: {dict(agent.dropped())}"
    yield Result(
        "bytes to a following page", rate_mb, "MB/s", note=note, target=("at most 1", rate_mb <= 1)
    )
    median_ms, p99_ms, most_ms = np.percentile(frames := after["frames"], [50, 99, 100])
    note = f"median {median_ms:.1f}, worst {most_ms:.1f}, of {len(frames):,} frames"
    yield Result(
        "script per frame, p99", p99_ms, "ms", note=note, target=("at most 16", p99_ms <= 16)
    )
    yield Result(
        *("the tab's heap", after_mb, "MB", f"{_PAGE_SECONDS} s before", before_mb),
        target=("flat, to 1 MB", after_mb < before_mb + 1),
    )


def _latency(agent: Served, job: Job) -> Iterator[Result]:
    delays_ms: dict[Kind, list[float]] = {Kind.USER_ANNOTATION: [], Kind.KERNEL: []}

    def listen() -> None:
        try:
            with Subscription(agent.url, kinds=["user_annotation", "kernel"], name="probe") as own:
                for activity in (one for batch in own for one in batch):
                    delays_ms[activity.kind].append((time.time_ns() - activity.end_ns) / 1e6)
        except KinestreamError:  # the agent has gone
            pass

    watch(agent)
    in_background(listen)
    job.ask(rate=RATE, seconds=40)
    agent.settle()
    # A buffer completes after its kernels end, so the second is more than the delay since then.
    for what, own in zip(("CPU span", "kernel"), delays_ms.values(), strict=True):
        median_ms, p99_ms = np.percentile(own, [50, 99])
        yield Result(
            *(f"from the end of a {what} to a subscriber, p99", p99_ms, "ms"),
            note=f"median {median_ms:.0f}, of {len(own)}",
            target=("under 250", p99_ms < 250),
        )


def viewer_cost(bench: Bench) -> Iterator[Result]:
    for measure in (_latency, _page):
        with served() as agent, agent.attach(*LOAD, KINESTREAM_LIBCUPTI=bench.standin) as job:
            job.ask(rate=RATE, seconds=1)
            yield from measure(agent, job)
