"""The closing summary, after memory has forgotten processes."""

from kinestream.stream.config.settings import Config
from kinestream.stream.model.batch import Batch
from kinestream.stream.model.process import Process
from kinestream.stream.model.rows import Rows
from kinestream.stream.runtime.status import Status
from kinestream.tools.agent.closing_summary import ClosingSummary

from tests.activities import MS, SECOND, Driver, annotation, kernel


def test_it_is_about_all_processes_of_a_sweep():
    status = Status()
    summary = ClosingSummary(status, lambda: 0)
    for number in range(100):
        began, name, length = (
            (number + 1) * SECOND,
            *(("heavy", 30 * MS) if number < 30 else ("light", MS)),
        )
        starts = [began + step * 40 * MS for step in range(5)]
        steps = [
            annotation(f"ProfilerStep#{n}", at, at + 40 * MS) for n, at in enumerate(starts, 1)
        ]
        rows = Rows.concat([*steps, *(kernel(name, at, at + length) for at in starts)])
        driver = Driver(Process(number, started_ns=began))
        digest = driver.ship(began + 200 * MS, rows, final=True).digest
        status.totals.add(rows)
        batch = Batch(driver.process, rows, began, final=True, digest=digest)
        status.recording.add(batch, None)
    lines = list(summary.lines(Config()))
    assert len(status.recording.processes()) < 100 and "500 steps, median 40.0 ms" in lines
    assert next(line for line in lines if " <- " in line).split()[:5] == [
        "4.5",
        "s",
        "93%",
        "150x",
        "heavy",
    ]
