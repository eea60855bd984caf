"""A simulated week in the store: its size, and how quickly it answers."""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from ... import read, report
from .figures import check, medians, show
from .long_run import HOUR, SECOND, START_NS, WEEK
from .programs import KINESTREAM, chromium_tab, usage_of

_HAS_PAINTED = "({ app }) => app.model.history && app.model.scenes.size"


def _size(week: Path) -> None:
    sizes = {path: path.stat().st_size / 1e6 for path in week.rglob("*") if path.is_file()}
    exact = [path for path in week.glob("store/activities/*") if ".kept" not in path.name]
    total_mb = sum(sizes.values())
    show("a week of eight ranks in the store", total_mb, "MB", at_most=WEEK.store_mb)
    show("  in levels 2 and 3", total_mb - sum(sizes[path] for path in exact), "MB")


def _reports(week: Path) -> None:
    starts = [START_NS + hour * (HOUR + 10 * SECOND) for hour in range(0, round(WEEK.hours), 15)]
    for command in (["report"], ["report", "--json"]):
        runs = [
            usage_of(*KINESTREAM, *command, week, f"--from={start}", f"--to={start + HOUR}")
            for start in starts
        ]
        measure = f"{' '.join(command)} on an hour, worst of {len(runs)}"
        show(measure, max(run.wall_s for run in runs), "s", at_most=2)
        show("  its peak memory", max(run.peak_mb for run in runs), "MB", at_most=300)


def _first_paint_s(page: Any, folder: Path) -> float:
    """From the start of the command until the strip and the timeline have their data."""
    page.goto("about:blank")
    began, command = time.monotonic(), [*KINESTREAM, "view", str(folder), "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as viewer:
        try:
            assert viewer.stderr
            page.goto(re.findall(r"http://\S+", viewer.stderr.readline())[0])
            module = page.evaluate_handle("import('./main.js')")
            page.wait_for_function(_HAS_PAINTED, arg=module, polling=10, timeout=60_000)
            return time.monotonic() - began
        finally:
            viewer.terminate()


def _check_what_is_kept(week: Path) -> None:
    slow_ns = WEEK.slow_from_ns
    hour = f"--from={slow_ns - HOUR // 2}", f"--to={slow_ns + HOUR // 2}"
    text = subprocess.check_output([*KINESTREAM, "report", week, *hour], text=True)
    named = re.findall("a slowdown lasted .* in data loading", text)
    check(f"the slowdown is named once in its hour: {named}", len(named) == 1)
    check("its exact activities are kept", any(read(week, start=slow_ns, end=slow_ns + SECOND)))
    steps = report(week, start=START_NS, end=START_NS + HOUR)["processes"][0]["steps"]
    check("the first step is kept", steps[0]["number"] == 1)


def week_cost() -> None:
    with tempfile.TemporaryDirectory() as folder:
        printed = subprocess.check_output([sys.executable, "-m", f"{__package__}.long_run", folder])
        hourly_mb = list(map(float, printed.split()))
        last_mb, peer = max(hourly_mb[-24:]), ("on the second", max(hourly_mb[24:48]))
        show(
            "pipeline and writer: memory on the last day",
            last_mb,
            "MB",
            peer,
            at_most=1.1 * peer[1],
        )
        week, day = Path(folder, "week"), Path(folder, "day")
        _size(week)
        _reports(week)
        with chromium_tab(bypass_csp=True) as page:  # which would forbid Playwright's polling
            paints = [(_first_paint_s(page, week), _first_paint_s(page, day)) for _ in range(6)]
        week_s, day_s = medians(paints[1:])
        show("first paint of view on a week", week_s, "s", ("on a day", day_s), at_most=2 * day_s)
        _check_what_is_kept(week)
