"""The recipes in deploy/, as far as one machine can run them."""

import json
import os
import re
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import kinestream as api
import pytest
import yaml
from kinestream.tools.cli import kinestream as commands

from .scraping import start_prometheus
from .support import JOBS, KINESTREAM, ROOT, eventually, free_port, require

DEPLOY = ROOT / "deploy"
MANIFESTS = [DEPLOY / "kubernetes" / name for name in ("node-agent.yaml", "sidecar.yaml")]
WAITS = """
import kinestream, os, select, sys
def wait_for_input():
    with kinestream.span("waiting"):
        return select.select([sys.stdin], [], [], 0.05)[0]
print(os.getpid(), flush=True)
while not wait_for_input():
    kinestream.step()
"""


def test_the_manifests_are_valid_and_their_commands_have_only_flags_that_exist():
    validate = Path(KINESTREAM).with_name("kubernetes-validate")
    subprocess.run([validate, "--strict", *MANIFESTS], check=True)
    pods = [
        one["spec"]["template"]["spec"]
        for path in MANIFESTS
        for one in yaml.safe_load_all(path.read_text())
    ]
    for container in (
        one for pod in pods for one in pod["containers"] + pod.get("initContainers", [])
    ):
        words = container["command"] + container["args"]
        name = re.search(r"kinestream (\w+)", " ".join(words))[1]
        given = [one for one in words if one.startswith("--")]
        assert commands.get_command(None, name).make_context(name, [*given])
        assert name == "serve" or "--join-later" in given


def test_an_agent_that_asks_for_gpus_by_variable_has_nvidias_runtime():
    agent, _ = yaml.safe_load_all(MANIFESTS[0].read_text())
    pod = agent["spec"]["template"]["spec"]
    assert "NVIDIA_VISIBLE_DEVICES" in [one["name"] for one in pod["containers"][0]["env"]]
    assert pod["runtimeClassName"] == "nvidia"


def test_prometheus_finds_two_agents_and_forgets_one_that_has_ended(start, tmp_path):
    nowhere = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}", "AWS_REGION": "us-east-1"}
    nowhere |= {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b"}
    first, second = (
        start(
            *("env", "--default-signal=HUP", KINESTREAM, "serve", "--socket", name),
            *("--targets-dir", "targets", *more),
            **nowhere,
            AWS_EC2_METADATA_DISABLED="true",
        )
        for name, more in (("a", []), ("b", ["--budget", 2, "--upload", "s3://bucket"]))
    )
    settings = yaml.safe_load((DEPLOY / "prometheus.yml").read_text().replace("15s", "500ms"))
    del settings["scrape_configs"][0]["static_configs"]
    eventually(lambda: len(list(tmp_path.glob("targets/*.json"))) == 2)
    ask = start_prometheus(start, tmp_path, json.dumps(settings))

    def instances(query):
        return {one["metric"]["instance"] for one in ask("query", query=query)["result"]}

    eventually(lambda: instances("up == 1") == {one.url[7:-1] for one in (first, second)})
    first.process.send_signal(signal.SIGHUP)
    first.succeeds()
    assert len(list(tmp_path.glob("targets/*"))) == 1
    panels = json.loads((DEPLOY / "dashboard.json").read_text())["panels"]
    queries = [one["expr"] for panel in panels for one in panel.get("targets", ())]
    own = [one for one in queries if re.search("_upload|_budget_", one)]
    assert len(own) == 4
    for query in (one.replace("$instance", ".*").replace("$__rate_interval", "1m") for one in own):
        eventually(lambda query=query: instances(query) == {second.url[7:-1]}, query)
    assert second.metric("budget_ratio") == 0.02


def test_jobs_in_containers_join_later_and_keep_their_stacks_and_pids_apart(
    start, kinestream, tmp_path
):
    contain = [require(shutil.which("unshare"), "unshare"), "--pid", "--fork", "--mount-proc"]
    contain += ["--map-root-user"] * (os.geteuid() != 0)
    if subprocess.run([*contain, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no new namespaces")
    (tmp_path / "own").mkdir()
    # The script is only in the job's own mounts.
    script = 'mount -t tmpfs none own && printf %s "$0" > own/job.py && exec "$@"'
    join = KINESTREAM, "run", "--attach", "agent.sock", "--join-later", "--job", "same"
    jobs = [
        start(*contain, "sh", "-c", script, WAITS, *join, "--", sys.executable, "own/job.py")
        for _ in range(2)
    ]
    assert [job.line() for job in jobs] == ["1", "1"] and jobs[0].says("no agent at agent.sock yet")
    agent = kinestream("serve", "--socket", "agent.sock")
    eventually(lambda: len(agent.samples("line_main_thread_seconds_total")) >= 2)

    def lines():
        found = agent.samples("line_main_thread_seconds_total")
        return {one.labels["process"] for one in found if "(job.py:5)" in one.labels["line"]}

    eventually(lambda: len(lines()) == 2)
    assert all(job.succeeds() for job in jobs) and agent.stop().succeeds()
    processes = api.report(agent.folder)["processes"]
    assert [(one["pid"], bool(one["steps"])) for one in processes] == [(1, True)] * 2
    assert len(agent.traces().paths) == 2


def test_a_job_reaches_its_agent_with_no_url_and_no_token_of_its_own(start, kinestream, tmp_path):
    inside = f"import kinestream, os\nwith kinestream.subscribe(): os.system('{KINESTREAM} pause')"
    job = kinestream("run", "--token", "t", "--linger", 60, "--", sys.executable, "-c", inside)
    join = "run", "--attach", "s", "--join-later", "--", "sh", "-c", f"read go; {KINESTREAM} pause"
    (tmp_path / "s.url").write_text("http://127.0.0.1:1/")  # as a killed agent leaves it
    early = kinestream(*join)
    early.says("no agent at s yet")
    agent = kinestream("serve", "--socket", "s", "--no-trace")
    assert agent.get("healthz")
    early.tell()
    assert early.succeeds() and agent.metric("paused") == 1
    # The owner's socket is not in /tmp, which systemd hides.
    assert stat.S_IMODE((tmp_path / "s.control").stat().st_mode) & 0o077 == 0
    assert agent.viewer().messages[0]["control_socket"] == str(tmp_path / "s.control")
    assert agent.stop().succeeds() and not list(tmp_path.glob("s*"))
    job.says("serving for")
    assert b"kinestream_paused 1" in job.get("metrics", Authorization="Bearer t")
    assert kinestream("run", "--join-later", "--", "true").finish().status == 2


def test_the_sbatch_script_runs_with_stand_ins_for_slurm(start, tmp_path):
    programs = {
        "scontrol": "echo 127.0.0.1",
        "srun": 'echo "$SRUN_CPUS_PER_TASK" > cores; exec "$@"',
        "torchrun": f'shift 8; exec {sys.executable} "$@"',
    }
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "token").write_text("t\n")
    (tmp_path / "job.py").write_text(WAITS + "sys.exit(5)")
    slurm = {"JOB_ID": 7, "NODEID": 0, "NNODES": 1, "GPUS_ON_NODE": 1, "JOB_NODELIST": "n"}
    asked = dict(re.findall(r"#SBATCH --(.+)=(.+)", (DEPLOY / "train.sbatch").read_text()))
    assert int(asked["cpus-per-task"]) > int(asked["gpus-per-node"])
    slurm["CPUS_PER_TASK"] = 48  # as after `sbatch --cpus-per-task 48`
    job = start(
        *("bash", DEPLOY / "train.sbatch", "job.py"),
        **{f"SLURM_{name}": value for name, value in slurm.items()},
        SHARED=tmp_path,
        LISTEN="127.0.0.1:0",
        PYTHONPATH=JOBS,
        PATH=f"{tmp_path}:{Path(KINESTREAM).parent}:{os.defpath}",
    )
    token = {"Authorization": "Bearer t"}
    eventually(lambda: b"\nkinestream_last_step_seconds{" in job.get("metrics", **token))
    (target,) = tmp_path.glob("targets/*")
    assert json.loads(target.read_text())[0]["labels"]["slurm_job"] == "7"
    assert job.finish().status == 5 and not target.exists()
    assert api.report(tmp_path / "7")["runs"][0]["job"] == "slurm-7"
    assert (tmp_path / "cores").read_text() == "48\n"
