"""A simulated week in the store: its size, and how quickly it answers."""

import importlib
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...stream.config.settings import Config
from .harness import KINESTREAM, Bench, Result
from .long_run import HOUR, START_NS, Plan

_APP = "(await import('./main.js')).app"
_PLAN = Plan(7 * 24)


def _report(folder: Path, from_ns: int, *options: str) -> tuple[str, float, float]:
    """On one hour: how its output begins, its seconds and its peak megabytes."""
    command = [
        *KINESTREAM,
        "report",
        str(folder),
        f"--from={from_ns}",
        f"--to={from_ns + HOUR}",
        *options,
    ]
    with tempfile.TemporaryFile("w+") as output:
        began = time.monotonic()
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=output).pid, 0)
        seconds = time.monotonic() - began
        if status:
            raise RuntimeError("report has failed")
        output.seek(0)
        return output.read(1 << 20), seconds, usage.ru_maxrss * 1024 / 1e6


def _until(page: Any, expression: str) -> None:
    deadline = time.monotonic() + 60
    while not page.evaluate(f"async () => {{ const {{ model }} = {_APP}; return {expression} }}"):
        if time.monotonic() > deadline:
            raise RuntimeError(f"the page never came to {expression}")
        time.sleep(0.01)


def _first_paint_s(page: Any, folder: Path, then_slowdown: bool = False) -> float:
    """From the start of the command until the strip and the timeline have their data."""
    page.goto("about:blank")
    began, command = time.monotonic(), [*KINESTREAM, "view", str(folder), "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as viewer:
        try:
            assert viewer.stderr
            page.goto(re.findall(r"http://\S+", viewer.stderr.readline())[0])
            _until(page, "model.history && model.scenes.size")
            seconds = time.monotonic() - began
            if then_slowdown:
                page.locator("#events button", has_text="slowdown").first.click()
                _until(page, "model.steps.length && model.camera.span < 2e10")
                page.keyboard.press(".")
                _until(page, "model.details[0]?.detail === 'exact' && model.camera.span < 1e9")
                page.locator("#top", has_text="sim_gemm").wait_for()
        finally:
            viewer.terminate()
    return seconds


def answers(folder: Path) -> Iterator[Result]:
    week = folder / "week"
    sizes = {path: path.stat().st_size / 1e6 for path in week.rglob("*") if path.is_file()}
    exact = [
        path for path in sizes if path.parent.name == "activities" and ".kept" not in path.name
    ]
    yield Result(
        *(
            "a week of eight ranks in the store",
            sum(sizes.values()),
            "MB",
            "quota",
            Config.store_mb,
        ),
        f"{sum(sizes.values()) - sum(map(sizes.__getitem__, exact)):,.0f} MB in levels 2 and 3",
        ("inside the quota", sum(sizes.values()) <= Config.store_mb),
    )
    said = _report(week, _PLAN.slow_from_ns - HOUR // 2)[0]
    named = re.findall("a slowdown lasted .* in data loading", said)
    first = int(re.findall(r'"number": (\d+)', _report(week, START_NS, "--json")[0])[0])
    yield Result(
        *("slowdowns named in their hour", len(named), ""),
        note=f"{named[:1]}; the steps begin at {first}",
        target=("1, and the first step is kept", len(named) == first == 1),
    )
    for options in ((), ("--json",)):
        runs = [
            _report(week, START_NS + at * HOUR + at * 10**10, *options) for at in range(0, 168, 15)
        ]
        seconds, megabytes = (max(float(run[at]) for run in runs) for at in (1, 2))
        yield Result(
            *(f"report {' '.join(options)} on an hour, worst of {len(runs)}", seconds, "s"),
            note=f"{megabytes:.0f} MB",
            target=("under 2, in 300 MB", seconds < 2 and megabytes < 300),
        )
    with importlib.import_module("playwright.sync_api").sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        _first_paint_s(page, week, then_slowdown=True)
        paints = [[_first_paint_s(page, folder / one) for one in ("week", "day")] for _ in range(5)]
    week_s, day_s = map(statistics.median, zip(*paints, strict=True))
    yield Result(
        *("first paint of view on a week", week_s, "s", "on a day", day_s),
        "the slowdown's exact steps have opened",
        ("at most 2", week_s <= 2 * day_s),
    )


def memory(megabytes: list[float]) -> Result:
    second, last = max(megabytes[24:48]), max(megabytes[-24:])
    return Result(
        *("the writer's memory on the last day", last, "MB", "on the second", second),
        target=("flat", last <= 1.1 * second),
    )


def week_cost(_: Bench) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        printed = subprocess.check_output([sys.executable, "-m", f"{__package__}.long_run", folder])
        yield memory(list(map(float, printed.split())))
        yield from answers(Path(folder))
