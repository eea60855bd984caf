"""Jobs under a budget, with the real collector and the simulated GPU."""

import json
import os
import signal
import sys
from collections import Counter

import pytest

from tests.browsing import Tab
from tests.support import JOBS, Traces, eventually

BUDGET = "--budget", "0.05"
# Or a job with no steps needs millions of ops to be sampled. test_thresholds.py has that rule.
NO_WHOLE_START = """
from kinestream.stream.analysis.budget import plans
assert plans.FIRST_COST_NS
plans.FIRST_COST_NS = 0
def observer(event, session): pass
"""


def stretches(traces, observed):
    found = traces.of("op_sampling", name="ops observed" if observed else "ops not observed")
    return [(one["start_ns"], one["end_ns"]) for one in found]


def is_in(periods, time_ns):
    return any(start_ns <= time_ns < end_ns for start_ns, end_ns in periods)


def by_label(job, metric, label):
    return {one.labels[label]: one.value for one in job.samples(metric)}


def test_only_ops_are_sampled_and_every_view_gives_the_same_estimates(
    simulate, cli, report_on, page
):
    script = """
        import json, sampled
        sampled.until_observed(False)
        sampled.until_observed(True, times=8, extra=lambda: sim.gpu.standin_call(1, 317))
        while sampled.counts["mm"] % 10 != 9 or not sim.is_observing():  # so that it sees one clip
            sampled.step()
        sampled.step()
        print(json.dumps(sampled.counts), flush=True)
    """
    job = simulate(script, "--budget", "0.1", "--linger", 100)
    made = json.loads(job.line())
    job.says("serving for")
    traces = job.traces()

    kernels = traces.of("kernel")
    assert Counter(one["name"] for one in kernels) == made | {"bare": made["mm"]}
    assert set(traces.names("cuda_runtime")) == {"cudaLaunchKernel"}
    assert {one["args"]["Annotation"] for one in kernels} == {"forward"}
    assert len(traces.of("user_annotation")) == 2 * made["mm"]  # "forward", and the step
    launches = {one["args"]["correlation"]: one["start_ns"] for one in traces.of("cuda_runtime")}
    missed = stretches(traces, observed=False)
    seen = Counter(
        (
            one["name"],
            one["args"].get("Op name"),
            is_in(missed, launches[one["args"]["correlation"]]),
        )
        for one in kernels
    )
    assert all(op in (None, None if is_missed else f"aten::{name}") for name, op, is_missed in seen)
    assert seen["mm", "aten::mm", False] > 8 and seen["mm", None, True] > 8
    unobserved = job.metric("unobserved_gpu_activities_total")
    assert unobserved >= sum(count for (*_, is_missed), count in seen.items() if is_missed)
    assert 0 < job.metric("unlinked_gpu_activities_total") <= seen["bare", None, False]
    assert job.metric("gpu_activities_total") == len(kernels)

    true_ns = {f"aten::{name}": count * 1000 * len(name) for name, count in made.items()}
    true_ns[""] = made["mm"] * 1000
    report = report_on(job.folder)
    assert {one["name"]: one["total_ns"] for one in report["ops"]} == true_ns
    assert 0 < report["op_coverage"] < 1
    live = by_label(job, "estimated_op_gpu_seconds_total", "op")
    assert live == {name or "none": time_ns / 1e9 for name, time_ns in true_ns.items()}
    assert by_label(job, "op_gpu_seconds_total", "op")["not observed"] > 0
    (device,) = report["processes"][0]["devices"]
    assert sum(device["idle_ns"].values()) == device["split_ns"]["idle"]
    live = by_label(job, "estimated_gpu_idle_seconds_total", "cause")
    assert live["op"] == pytest.approx(device["idle_ns"]["op"] / 1e9, rel=0.01)
    assert live["op"] > job.metric("gpu_idle_seconds_total", cause="op")
    assert 0 < job.metric("op_coverage_ratio") < 1 and job.metric("overhead_ratio") > 0

    for arguments in (
        ("report", job.folder),
        ("diff", job.folder, job.folder),
        ("top", job.url, "--once", "--seconds", 100),
    ):
        assert "Times by op are estimates" in cli(*arguments).succeeds().stdout
    job.says(r"% not observed\n.*launched them \(an estimate\):\n(.*\n)*.* mm <- aten::mm")
    job.says(r"cost to rank 0, pid \d+: about [\d.]+%, not counting CUPTI; ops observed")

    tab = Tab(page, job.url)
    tab.shows("#health", "Cost to the job")
    tab.press("0")
    tab.shows("#answers", "Times by op are estimates")
    page.get_by_role("button", name="GPU by op").click()
    tab.shows("#estimate", "Ops were observed in")
    tab.shows("#top", "aten::clip")
    lanes = (
        "[...model.scenes.values()].flatMap(one => [...one.lanes.values()]).map(l => l.info.name)"
    )
    assert {"ops observed", "ops not observed"} <= set(tab.read(lanes))
    job.stop()


def test_real_pytorch_keeps_collectives_and_forks_and_shows_a_hang_in_an_unobserved_op(on_cuda):
    script = """
        import os, sampled, sim, torch, torch.distributed as dist
        dist.init_process_group("nccl", "file://" + os.path.abspath("ranks"), rank=0, world_size=1)
        gradient = torch.ones(8, device="cuda")
        library = torch.library.Library("test", "DEF")
        library.define("wait(Tensor x) -> Tensor")

        def wait(x):
            with torch._C._AutoDispatchBelowAutograd():
                sim.checkpoint()
            return x.clone()

        library.impl("wait", wait, "CPU")
        weight = torch.ones(2, requires_grad=True)

        def train():
            weight.exp()
            dist.all_reduce(gradient)

        sampled.until_observed(False, times=2, extra=train)
        sampled.until_unobserved_step()
        if not (child := os.fork()):
            weight.cos()
            os._exit(0)
        os.waitpid(child, 0)
        sampled.until_unobserved_step()
        torch.ops.test.wait(weight.detach())
        dist.destroy_process_group()
    """
    job = on_cuda(script, *BUDGET, "--hang-seconds", 0.5)
    job.line()
    job.says("hung for .*: (an op that was not observed|test::wait) has not ended")
    traces = job.succeeds().traces()
    collectives = [one for one in traces.of("kernel") if "AllReduce" in one["name"]]
    assert 5 <= len(traces.of("cpu_op", name="aten::exp")) < len(collectives)
    assert [one["args"].get("Seq") for one in collectives] == [*range(1, len(collectives) + 1)]
    records = [one["args"] for one in traces.of("cpu_op", name="record_param_comms")]
    assert sum(one["Collective name"] == "allreduce" for one in records) == len(collectives)
    assert traces.of("cpu_op", name="aten::cos")


def test_slow_step_is_observed_once_it_is_overdue(simulate):
    script = """
        import time, kinestream, sampled
        sampled.until_observed(False, times=2)
        sampled.until_unobserved_step()
        while not sim.is_observing():
            time.sleep(0.001)
        with sim.op("save"):
            time.sleep(0.6)
        sampled.step(), sampled.step()
    """
    job = simulate(script, *BUDGET, "--observer", "jsonl").succeeds()
    assert job.incidents("slow_step", cause="op", name="save")


def test_job_with_no_steps_is_observed_in_slices(simulate, tmp_path):
    (tmp_path / "hasty.py").write_text(NO_WHOLE_START)
    script = """
        import time
        sim.checkpoint()
        switches, before = 0, True
        while switches < 6:
            with sim.op("outer"):
                with sim.op("inner"):
                    sim.launch("kernel")
                for _ in range(100):
                    sim.end(sim.begin("aten::view"))
            time.sleep(0.001)
            now = sim.is_observing()
            switches, before = switches + (now != before), now
    """
    job = simulate(script, *BUDGET, "--observer", "hasty:observer")
    eventually(lambda: job.metric("processes"))
    traces = job.succeeds().traces()
    kernels = [one["args"] for one in traces.of("kernel")]
    assert {one.get("Op name") for one in kernels} == {"inner", None}
    inner = {one["args"]["External id"] for one in traces.of("cpu_op", name="inner")}
    assert {one["External id"] for one in kernels if "Op name" in one} <= inner
    chosen = [one["args"] for one in traces.of("op_sampling") if 0 < one["args"]["probability"] < 1]
    assert any(one.get("mid_step") for one in chosen)


def test_captures_hold_every_op(simulate, kinestream, tmp_path):
    (tmp_path / "a.conf").write_text("PROFILE_START_ITERATION=3000\nACTIVITIES_ITERATIONS=50")
    script = """
        import sampled
        sampled.until_observed(False)
        sampled.until_told()
        while sampled.counts["mm"] < 3100:
            sampled.step()
    """
    job = simulate(script, *BUDGET)
    job.line()
    kinestream("capture", job.url, "--next", 0.2, "-o", "asked").succeeds()
    job.stop()
    scheduled = simulate(script, *BUDGET, "--config", "a.conf").succeeds()
    for folder in (tmp_path / "asked", scheduled.folder / "captures"):
        kernels = Traces(folder).of("kernel", name="mm")
        assert len(kernels) > 10 and {one["args"].get("Op name") for one in kernels} == {"aten::mm"}


def test_stopped_agent_costs_coverage_before_it_costs_activities(simulate, tmp_path):
    (tmp_path / "a.conf").write_text("ACTIVITIES_MAX_GPU_BUFFER_SIZE_MB=4")
    script = """
        sim.checkpoint()
        while sim.is_observing():
            pass
        for _ in range(200_000):  # more than the backlog holds
            sim.is_observing()
        sim.launch("kernel")
        sim.checkpoint()
    """
    job = simulate(script, "--budget", 100, "--config", "a.conf")
    job.line()
    eventually(lambda: job.metric("processes"))
    os.kill(job.agent_pid, signal.SIGSTOP)
    job.tell(), job.line()
    os.kill(job.agent_pid, signal.SIGCONT)
    eventually(lambda: job.metric("unobserved_gpu_activities_total"))
    assert "dropped: nothing" in job.succeeds().stderr


def test_without_a_budget_all_is_recorded_and_real_ops_are_billed(run):
    script = """
        import select, sys, torch
        value = torch.ones(1)
        while not select.select([sys.stdin], [], [], 0)[0]:
            value.view(1).view(1).t().t().t().t()
    """
    # With no stacks, only stretches would be of the kind "other".
    job = run(script, "--budget", "none", "--no-trace", "--stack-hz", 0)
    eventually(lambda: job.metric("overhead_ratio") > 0.03)
    assert job.metric("op_coverage_ratio") == 1
    assert job.metric("activities_total", kind="other") == 0
    assert b"estimated_" not in job.get("metrics")
    job.succeeds()


@pytest.mark.parametrize("attached", [False, True])
def test_paused_job_collects_nothing_until_resumed(kinestream, build_standin, tmp_path, attached):
    script = "import sim; sim.init()\nfor name in 'ab':\n with sim.op(name): sim.launch(name)\n"
    command = "--", sys.executable, "-c", script + " sim.flush(); sim.checkpoint()"
    variables = {"PYTHONPATH": JOBS, "KINESTREAM_LIBCUPTI": build_standin()}
    if attached:
        agent = kinestream("serve", "--paused", "--socket", tmp_path / "s")
        eventually(agent.is_ready)
        job = kinestream("run", "--attach", tmp_path / "s", *command, **variables)
    else:
        agent = job = kinestream("run", "--paused", *command, **variables)
    job.line()
    eventually(lambda: agent.metric("processes"))
    assert agent.metric("paused") == 1
    kinestream("resume", agent.url).succeeds()
    job.succeeds()
    assert agent.stop().traces().links() == [("b", "b")]


@pytest.mark.parametrize("budget", ["0", "-1", "100.5", "nan", "inf", "some", ""])
def test_bad_budget_is_refused_before_the_job_starts(cli, budget):
    job = cli("run", "--budget", budget, "--", "true")
    assert (job.status, job.stdout) == (2, "")
    assert "--budget" in job.stderr and "above 0 and up to 100" in job.stderr


def test_profile_takes_a_budget(start):
    script = (
        "import kinestream, pytest\n"
        "pytest.raises(Exception, kinestream.profile, budget=0).match('above 0')\n"
        "with kinestream.profile(budget=1), kinestream.span('block'): pass"
    )
    assert start(sys.executable, "-c", script).succeeds().traces().of("op_sampling")


def test_measure_prints_a_table_and_says_that_there_is_no_gpu(start, kinestream):
    script = (
        "import sys; from kinestream.tools.measure.table import print_measurements\n"
        "print_measurements(sys.executable, seconds=0.1, rounds=1)"
    )
    printed = start(sys.executable, "-c", script, CUDA_VISIBLE_DEVICES="").succeeds().stdout
    rows = [[cell.strip() for cell in row.split("|")[1:-1]] for row in printed.split("\n")[2:7]]
    assert [row[0] for row in rows[2:]] == ["eager", "launch-bound", "CUDA graph"]
    assert (
        rows[3][-1] == "2,500 of 2,500" and rows[3][3].endswith("x") and rows[4][1] == "needs a GPU"
    )
    assert "CPU side only" in printed
    failed = kinestream("doctor", "--measure", "--python", "/no/python").finish()
    assert failed.status == 1 and "cannot run /no/python" in failed.stderr


RANK = """
import json, sim, sampled
sim.init()
sampled.until_observed(False, times=3)
for _ in range(int(sim.checkpoint(sampled.counts["mm"])) - sampled.counts["mm"]):
    sampled.step()
print(json.dumps([sampled.step() for _ in range(3000)]))
"""


def test_ranks_observe_the_same_steps(simulate, tmp_path):
    """Or, waiting for each other, they would pay for all of their budgets."""
    (tmp_path / "rank.py").write_text(RANK)
    script = """
        import subprocess, sys
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        ranks = [subprocess.Popen([sys.executable, "rank.py"], **pipes) for _ in range(2)]
        first_step = max(int(rank.stdout.readline()) for rank in ranks) + 200
        for rank in ranks:
            print(first_step, file=rank.stdin, flush=True)
        print(*(rank.stdout.readline() for rank in ranks), sep="", end="")
        [rank.wait() for rank in ranks]
    """
    observed = list(
        map(json.loads, simulate(script, "--budget", 0.4).succeeds().stdout.splitlines())
    )
    fewer, more = sorted(map(sum, observed))
    assert more < 1000 and sum(map(all, zip(*observed, strict=True))) > fewer / 2 > 1
