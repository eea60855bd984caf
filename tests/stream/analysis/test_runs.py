"""Which processes make one run."""

import pytest
from kinestream.stream.model.process import Process
from kinestream.stream.recording.runs import runs_of


def process(start, end, rank=0, job="j", agent="a", **more):
    return {"rank": rank, "job": job, "trace_ids": {"trace_id": agent}} | more, (start, end)


@pytest.mark.parametrize(
    ("described", "runs"),
    [
        ([process(0, 9), process(1, 9, 1, agent="b")], [[0, 1]]),  # an agent for each rank
        ([process(0, 9), process(20, 29)], [[0], [1]]),  # restarted
        ([process(0, 9), process(1, 9, agent="b")], [[0], [1]]),  # side by side under one name
        ([process(0, 9), process(20, 29, 1), process(21, 29)], [[0], [1, 2]]),
        ([process(0, 30, job="launch", helper=True), process(2, 29)], [[0, 1]]),  # torchrun
        ([process(0, 9), process(20, 29), process(22, 25, helper=True)], [[0], [1, 2]]),
        ([process(0, 9, job=""), process(90, 99, 1, job="", agent="b")], [[0, 1]]),  # clocks differ
        ([process(0, 9, job="", pid=0), process(90, 99, job="", pid=0)], [[0, 1]]),  # two windows
    ],
)
def test_runs(described, runs):
    periods = {
        Process(**{"pid": at, "started_ns": period[0]} | fields): period
        for at, (fields, period) in enumerate(described)
    }
    found = [sorted(map(list(periods).index, run.processes)) for run in runs_of(periods)]
    assert found == runs
