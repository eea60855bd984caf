"""The bill, against the CPU time that a job measures for itself."""

import re
import sys

import numpy as np
import pytest
from kinestream.sources.collector.crowding import stretch_of
from kinestream.stream.analysis.budget.cost import OVERHEAD
from kinestream.stream.model.extent import CPU
from kinestream.stream.model.kinds import Kind

from tests.activities import Driver, span
from tests.support import JOBS


@pytest.mark.parametrize("route", ["mark", "generator", "span", "metadata", "counter"])
def test_the_bill_is_near_the_true_slowdown(kinestream, route):
    marks = "--span", "annotating:marked,annotating:marked_generator"
    options = "--no-trace", "--stack-hz", 0, "--slow-step-factor", 0, *marks
    job = kinestream("run", *options, "--", sys.executable, JOBS / "annotating.py", route)
    true_percent = 100 * float(job.succeeds().stdout)
    billed_percent = float(re.search(r"cost to .*: about ([\d.]+)%", job.stderr)[1])
    assert 1 / 3 < billed_percent / true_percent < 3, (billed_percent, true_percent)


def test_what_spans_cost_is_billed_also_to_a_process_with_no_ops():
    driver, period_ns = Driver(), 500_000_000
    for at in range(period_ns, 9 * period_ns, period_ns):
        starts = at + np.arange(10)
        spans = span("request", starts, starts + 1, Kind.USER_ANNOTATION)
        driver.ship(at + period_ns, spans, spans_ns=period_ns // 5)
    assert driver.digests[-1].readings[OVERHEAD, CPU] == pytest.approx(0.25, rel=0.01)


def test_only_a_busy_threads_wait_for_a_core_stretches_its_cost():
    assert stretch_of(1000, 0, 1000) == stretch_of(0, 0, 1000) == 1
    assert stretch_of(250, 750, 1000) == 4
    assert stretch_of(5, 15, 1000) < 1.1
