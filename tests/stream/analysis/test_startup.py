"""Imports are start-up, and no table that leaves start-up out has them."""

import pytest
from kinestream.stream.analysis.tables.trimming import trimmed
from kinestream.stream.analysis.tables.view import as_shown
from kinestream.stream.link.steps import STEP_TID
from kinestream.stream.model.kinds import Kind
from kinestream.stream.model.process import Process
from kinestream.stream.model.stacks import THREAD_LANES, Sample, StackProgress, stack_rows
from kinestream.stream.recording.summary import ProcessSummary
from kinestream.stream.results.describe import describe_time
from kinestream.stream.results.findings import findings_of

from tests.activities import MS, SECOND, Driver, annotation, span

LIBRARY = "/venv/lib/python3.12/site-packages"
WORK = "/app/job.py(9): <module>\n/app/job.py(5): work"


def importing(line, file=f"{LIBRARY}/big/__init__.py", inner=1):
    return f"/app/job.py({line}): <module>\n{file}({inner}): <module>"


def shown(stacks, *spans, most_names=256):
    """Each stack lasts a second, and comes two seconds after the spans of its time."""
    driver = Driver()
    driver.process.started_ns = 0
    spans = span("Python GC", 0, MS, Kind.PYTHON_GC), *spans
    for second in range(1, len(stacks) + 1):
        now_ns, is_last = second * SECOND, second == len(stacks)
        ended = [own for own in spans if now_ns - SECOND < own["end_ns"][0] <= now_ns]
        going = [own for own in spans if own["start_ns"][0] < now_ns < own["end_ns"][0]]
        due = range(max(second - 3, 0), second if is_last else max(second - 2, 0))
        samples = [
            Sample(THREAD_LANES + 1, at * SECOND, (at + 1) * SECOND, stacks[at], 20) for at in due
        ]
        driver.ship(
            now_ns,
            *ended,
            stack_rows(1, samples),
            open_spans=[own for own in going if own["tid"][0] != STEP_TID],
            stacks=StackProgress(due.stop * SECOND),
            final=is_last,
        )
    tables = as_shown(trimmed(driver.total.tables, most_names))
    times = describe_time(Process(1), ProcessSummary(tables), 10)
    lines = {line.label: round(line.total_ns / SECOND) for line in times.lines}
    causes = {cause.cause: round(cause.total_ns / SECOND) for cause in times.main_thread}
    assert not findings_of({Process(1): tables})
    return round(times.startup.total_ns / SECOND), lines, {k: s for k, s in causes.items() if s}


def op_at(second):
    return span("aten::ones", second * SECOND, second * SECOND + MS)


def step(number, start_s, end_s):
    return annotation(f"ProfilerStep#{number}", start_s * SECOND, end_s * SECOND, tid=STEP_TID)


@pytest.mark.parametrize("file", [f"{LIBRARY}/big/__init__.py", "/app/models.py"])
def test_imports_after_the_first_op_are_start_up_with_their_collections_and_spans(file):
    collection = span("Python GC", 3 * SECOND, 4 * SECOND, Kind.PYTHON_GC)
    stacks = [importing(1)] * 2 + [importing(2, file)] * 4 + [WORK] * 5
    found = shown(stacks, op_at(1), collection, annotation("set up", 4 * SECOND, 6 * SECOND))
    assert found == (6, {"work (job.py:5)": 5}, {"python": 5})


def test_an_import_before_the_end_of_step_0_counts_once_and_a_later_one_is_a_stall():
    stacks = [importing(1)] * 3 + [WORK] * 7 + [importing(7)] * 2 + [WORK] * 2
    found = shown(stacks, op_at(1), step(0, 0, 8), step(1, 8, 10), step(2, 10, 14))
    assert found == (8, {"work (job.py:5)": 4, "<module> (job.py:7)": 2}, {"python": 6})


def test_imports_leave_no_rest_where_their_lines_were_trimmed():
    stacks = [importing(1, inner=at) for at in range(80)] + [WORK] * 3
    assert shown(stacks, op_at(80), most_names=32) == (80, {"work (job.py:5)": 3}, {"python": 3})


@pytest.mark.parametrize(
    "caller", ["/app/main.py(1): <module>", "<frozen runpy>(88): _run_code", "/bin/pdb(1): run"]
)
def test_a_script_that_works_while_it_is_imported_or_run_by_a_tool_is_no_start_up(caller):
    found = shown([f"{caller}\n{WORK}"] * 6, op_at(1))
    assert found == (1, {"work (job.py:5)": 5}, {"python": 5})
