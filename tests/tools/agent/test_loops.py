"""The loops that people have: what their steps are, and that a healthy one raises no alarm."""

import json
import re
import sys

import pytest

from tests.support import JOBS, shared

MS = 10**6


@pytest.fixture
def loops(kinestream, report_on):
    """Each loop's process in the report, with its incidents."""

    def loops(*scripts):
        command = sys.executable, JOBS / "loops.py", *scripts
        job = kinestream("run", "--files", "store", "--", *command).succeeds()
        report, found = report_on(job.folder), {}
        for name, pid in json.loads(job.stdout).items():
            (found[name],) = (own for own in report["processes"] if own["pid"] == pid)
            found[name]["incidents"] = [own for own in report["incidents"] if own["pid"] == pid]
        return found

    return loops


def shares_of(process):
    phases = process["step_times"]["phases_ns"]
    return {phase: time_ns / sum(phases.values()) for phase, time_ns in phases.items()}


def test_a_step_is_an_iteration_however_the_optimizer_is_called_and_has_its_phases(loops):
    found = loops()
    for name, least_ms in (
        ("two_optimizers_in_shards", 40),
        ("skips_with_accumulation", 100),
        ("functional_descent", 40),
        ("phases_in_a_pool", 230),
    ):
        steps = found[name]["steps"]
        assert [step["number"] for step in steps] == [*range(12)], name
        assert min(step["duration_ns"] for step in steps[1:]) > 0.8 * least_ms * MS, name
    planted = {"data": 80, "forward": 40, "backward": 60, "optimizer": 20, "other": 30}
    threaded = found["phases_in_a_pool"]
    assert shares_of(threaded) == pytest.approx(
        {key: planted[key] / 230 for key in planted}, abs=0.05
    )
    assert threaded["main_thread"][0]["cause"] == "data_loading"


def test_the_loops_from_the_field(loops):
    names = "optimizer_per_subgroup", "skipped_optimizer_steps", "own_optimizer"
    others = "training_in_a_thread", "rollout_every_n_steps"
    found = loops(*(shared(f"cases/{name}.py") for name in (*names, *others)))
    assert [len(found[name]["steps"]) for name in names] == [30, 30, 30]
    assert found["optimizer_per_subgroup"]["step_times"]["median_ns"] > 50 * MS
    assert not found["skipped_optimizer_steps"]["incidents"]
    assert 20 in [own["details"]["step"] for own in found["own_optimizer"]["incidents"]]
    threaded, rollouts = (found[name] for name in others)
    assert shares_of(threaded)["data"] > 0.9
    assert threaded["lines"][0]["function"].endswith("__getitem__")
    assert [own["details"]["step"] for own in rollouts["incidents"]] == [8]
    assert [(own["name"], own["count"]) for own in rollouts["regular_phases"]] == [("rollout", 7)]


@pytest.mark.parametrize("server", ["HTTPServer", "ThreadingHTTPServer"])
def test_a_server_of_gradients_is_told_of_its_slow_request_and_not_of_its_lulls(
    run, report_on, server
):
    script = f"""
        import http.client, http.server, threading, time, kinestream, torch
        class Saliency(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                with kinestream.span("request", path=self.path):
                    torch.ones(8, requires_grad=True).sum().backward()
                    time.sleep(1 if self.path == "/20" else 0.05)
                self.send_response(200)
                self.end_headers()
        server = http.server.{server}(("127.0.0.1", 0), Saliency)
        def ask():
            for number in range(40):
                client = http.client.HTTPConnection(*server.server_address)
                client.request("GET", f"/{{number}}")
                client.getresponse().read()
                time.sleep({{12: 2, 33: 7}}.get(number, 0))
            server.shutdown()
        threading.Thread(target=ask).start()
        server.serve_forever()
    """
    job = run(script, "--hang-seconds", 3).succeeds()
    told = [
        own
        for own in report_on(job.folder)["incidents"]
        if own["end_ns"] - own["start_ns"] > 900 * MS
    ]
    assert [own["details"].get("metadata") for own in told] == [{"path": "/20"}]


def test_a_notebook_that_waits_or_plots_between_cells_has_no_slow_step(run, report_on):
    script = """
        import time
        from IPython.core.interactiveshell import InteractiveShell
        cell = InteractiveShell.instance().run_cell
        cell('''import time, torch
        weights = torch.ones(4, requires_grad=True)
        def train(slow=None):
            for number in range(10):
                time.sleep(0.8 if number == slow else 0.05)
                weights.sum().backward()''')
        cell("train()")
        time.sleep(0.6)
        cell("time.sleep(0.6)")
        cell("time.sleep(0.6); train(slow=5)")
    """
    job = run(script, "--files", "store", IPYTHONDIR="ipython").succeeds()
    report = report_on(job.folder)
    assert len(report["processes"][0]["steps"]) == 20
    assert [own["details"]["step"] for own in report["incidents"]] == [15]


@pytest.mark.parametrize("trainer", ["transformers", "lightning"])
def test_a_healthy_trainer_is_told_only_of_its_first_evaluation_and_checkpoint(
    kinestream, report_on, cli, trainer
):
    command = sys.executable, JOBS / "healthy_trainers.py", trainer
    job = kinestream("run", "--files", "store", "--", *command).succeeds()
    report = report_on(job.folder)
    assert [own["details"]["step"] for own in report["incidents"]] == [10, 15]
    assert sorted(own["count"] for own in report["processes"][0]["regular_phases"]) == [4, 6]
    assert re.search(r"regular phase .*: 6 times", job.stderr)
    assert re.search(
        r"Step time by phase.*\n(.*\n)+Regular phases", cli("report", job.folder).stdout
    )


def test_a_server_with_no_steps_says_so_and_tells_a_short_stall(kinestream, cli):
    job = kinestream(
        "run", "--observer", "jsonl", "--", sys.executable, shared("cases/short_stall.py")
    )
    assert job.succeeds().incidents("slow_span", metadata={"id": 150})
    for text in (job.stderr, cli("report", job.folder).succeeds().stdout):
        assert re.search("o steps were found.*--step", text)


def test_with_no_steps_there_is_no_all_clear(run):
    job = run("import kinestream\nwith kinestream.span('work'): pass").succeeds()
    assert "--step" in job.stderr and "incidents: none\n" not in job.stderr


def test_a_rank_that_waits_for_anothers_validation_does_not_hang(kinestream, report_on):
    case = shared("cases/barrier_during_validation.py")
    job = kinestream("run", "--hang-seconds", 3, "--", sys.executable, case).succeeds()
    report = report_on(job.folder)
    (finding,) = report["findings"]
    assert not report["incidents"]
    assert (finding["rule"], finding["rank"]) == ("waiting_for_a_rank", 0)
    assert finding["line"]["function"] == "validate"


def test_the_wait_for_a_jupyter_cell_is_no_incident(kinestream, report_on):
    command = sys.executable, shared("cases/idle_between_cells.py")
    job = kinestream("run", "--files", "store", "--", *command, IPYTHONDIR="ipython").succeeds()
    report = report_on(job.folder)
    assert max(len(process["steps"]) for process in report["processes"]) == 30
    assert not report["incidents"]


def test_a_real_server_is_told_of_its_stall_and_not_of_its_long_prompts(kinestream, report_on):
    command = sys.executable, shared("cases/long_prompts.py")
    job = kinestream("run", "--files", "store", "--stack-hz", 100, "--", *command).succeeds()
    told = [incident["details"] for incident in report_on(job.folder)["incidents"]]
    assert all(own["metadata"]["prompt_tokens"] < 900 for own in told)
    (stall,) = (own for own in told if own["metadata"].get("id") == 90)
    assert stall["line"]["function"] == "stall_lookup"
