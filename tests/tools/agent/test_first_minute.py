"""A job with no options, with the real collector and the simulated GPU. Its minute is short."""

import json
import os
import signal
import sys
import textwrap
from collections import Counter

import pytest

from tests.stores import sql
from tests.support import JOBS, eventually

# `run` forks its agents, so they have this too. A small budget makes a light job sampled.
SHORT_MINUTE = """
import functools
from kinestream.stream.analysis.budget import first_minute
from kinestream.stream.config.settings import Config
from kinestream.tools.cli import main

first_minute.MINUTE_NS = 10**9
Config.__init__ = functools.partialmethod(Config.__init__, budget=0.1)
main()
"""
PRELUDE = """
    import json, sampled, sim
    sim.init()

    def query():  # a call that a budget leaves out
        sim.gpu.standin_call(1, 317)
"""


@pytest.fixture
def after_a_short_minute(start, build_standin):
    def run(script, *options):
        job = sys.executable, "-c", textwrap.dedent(PRELUDE) + textwrap.dedent(script)
        variables = {"KINESTREAM_LIBCUPTI": build_standin(), "OPENBLAS_NUM_THREADS": 1}
        command = sys.executable, "-c", SHORT_MINUTE, "run", *options, "--", *job
        return start(*command, PYTHONPATH=JOBS, **variables)

    return run


def test_short_run_is_exact_and_says_nothing_of_a_budget(simulate, cli):
    script = """
        import sampled
        assert all([sampled.step(lambda: sim.gpu.standin_call(1, 317)) for _ in range(500)])
    """
    job = simulate(script).succeeds()
    traces = job.traces()
    assert not traces.of("op_sampling") and "budget" not in job.stderr
    assert len(traces.of("cuda_runtime")) == len(traces.of("kernel")) + 500
    assert "op_coverage" not in cli("report", "--json", job.folder).succeeds().stdout


def test_tables_are_for_the_whole_run_across_the_end_of_the_minute(after_a_short_minute, report_on):
    script = """
        sampled.until_observed(False, extra=query)
        sampled.until_observed(True, times=20, extra=query)
        sim.wait()
        print(json.dumps(sampled.counts), flush=True)
    """
    job = after_a_short_minute(script, "--linger", 100, "--stack-hz", 0)
    made = json.loads(job.line())
    job.says("serving for")
    assert job.stderr.count("--budget") == 1 and "first minute is over" in job.stderr
    traces = job.traces()
    assert not traces.dropped()
    stretches = traces.of("op_sampling")
    began_ns = stretches[0]["start_ns"]
    assert began_ns > traces.of("kernel")[0]["start_ns"] + 10**9
    early = [one for one in traces.of("kernel", name="mm") if one["end_ns"] < began_ns]
    assert {one["args"]["Op name"] for one in early} == {"aten::mm"}
    queries = [one for one in traces.of("cuda_runtime") if one["name"] != "cudaLaunchKernel"]
    # The calls are switched off by another thread than the one that begins the first stretch.
    well_before = [one for one in early if one["end_ns"] < began_ns - 10**8]
    assert 0 < len(well_before) <= len(queries) < made["mm"]

    true_ns = {f"aten::{name}": count * 1000 * len(name) for name, count in made.items()}
    true_ns[""] = made["mm"] * 1000
    missed_ns = sum(
        one["end_ns"] - one["start_ns"] for one in stretches if not one["args"]["probability"]
    )
    whole_ns = stretches[-1]["end_ns"] - traces.of("cpu_op")[0]["start_ns"]
    for paths in ([job.folder], traces.paths):
        report = report_on("--top", 30, *paths)
        ops = {one["name"]: one["total_ns"] for one in report["ops"]}
        assert ops == pytest.approx(true_ns, rel=0.02)
        counts = {one["name"]: one["count"] for one in report["cpu_ops"]}
        assert counts["aten::mm"] == pytest.approx(made["mm"], rel=0.25)
        assert report["op_coverage"] == pytest.approx(1 - missed_ns / whole_ns, abs=0.15)
    live = job.samples("estimated_op_gpu_seconds_total")
    assert {one.labels["op"]: one.value for one in live} == pytest.approx(
        {name or "none": time_ns / 1e9 for name, time_ns in true_ns.items()}
    )
    job.stop()
    by_coverage = Counter(
        dict(sql(job.folder, "select op_coverage, count(*) from steps group by 1"))
    )
    seen = len(traces.of("cpu_op", name="aten::mm"))
    assert by_coverage[1] == pytest.approx(seen, rel=0.1) and by_coverage.total() == made["mm"]


def test_next_agent_goes_on_sampling_and_does_not_say_so_again(after_a_short_minute):
    script = """
        import select, sys
        sampled.until_observed(False, extra=query)
        print("sampled", flush=True)
        while not select.select([sys.stdin], [], [], 0)[0]:
            sampled.step(query)
    """
    job = after_a_short_minute(script, "--no-trace", "--stack-hz", 0)
    job.line()
    job.says("first minute is over")
    os.kill(first := job.agent_pid, signal.SIGKILL)
    eventually(lambda: job.agent_pid != first)
    eventually(lambda: 0 < job.metric("op_coverage_ratio") < 0.9)
    assert job.succeeds().stderr.count("first minute") == 1
