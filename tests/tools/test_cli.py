"""Bad input, the port's guards, and installation."""

import os
import shutil
import socket
import subprocess
import sys
import urllib.error

import pytest
from kinestream.stream.config.settings import DEFAULT_PORT
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.support import JOBS, ROOT, python_of, require


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["run"], 2, "give the command"),
        (["run", "--", "./plain"], 126, "not executable"),
        (
            ["run", "--trace-dir", "plain/inside", "--", "true"],
            1,
            "cannot write traces in plain/inside",
        ),
        (["run", "--trace-dir", "/proc", "--", "true"], 1, "cannot write traces in /proc"),
        (
            ["run", "--roll-seconds", "nan", "--", "true"],
            2,
            "--roll-seconds: 'nan' is not a number",
        ),
        (["run", "--activities", "kernal", "--", "true"], 2, "did you mean kernel?"),
        (["demo", "--listen", "nonsense"], 2, "is not HOST:PORT"),
        (["demo", "--listen", "0.0.0.0:0"], 2, "needs --token"),
        (["demo", "--bogus"], 2, "--bogus"),
        (["replay", "missing.json"], 1, "missing.json: there is no such file"),
        (["replay", "plain"], 1, "plain: it is not JSON"),
        (["replay", "plain", "--speed", "0"], 2, "--speed: '0' is not a positive number"),
    ],
)
def test_bad_input_gets_one_line(cli, tmp_path, arguments, status, cause):
    (tmp_path / "plain").write_text("text")
    command = cli(*arguments)
    (line,) = command.stderr.splitlines()
    assert command.status == status
    assert line.startswith("kinestream: error: ") and cause in line


def test_a_refusal_is_the_status_of_the_process(kinestream):
    refused = kinestream("run", "--", "no-such-program").finish()
    (line,) = refused.stderr.splitlines()
    assert refused.status == 127
    assert line.startswith("kinestream: error: ") and "no-such-program: command not found" in line


def test_flags_win_over_the_environment_which_is_checked_too(cli, tmp_path):
    demo = "demo", "--simulated", "--seconds", 0.01
    cli(*demo, "--trace-dir", "flag", KINESTREAM_TRACE_DIR="variable").succeeds()
    assert os.listdir(tmp_path) == ["flag"]
    refused = cli(*demo, KINESTREAM_LINGER="soon")
    assert refused.status == 2 and "KINESTREAM_LINGER: 'soon'" in refused.stderr


def test_taken_port_is_an_error_only_if_it_was_asked_for(kinestream):
    first = kinestream("run", "--", "cat", KINESTREAM_LISTEN="")
    taken = first.url.removeprefix("http://").rstrip("/")
    assert (
        f":{DEFAULT_PORT}/"
        not in kinestream("run", "--", "true", KINESTREAM_LISTEN="").succeeds().url
    )
    assert "already in use" in kinestream("run", "--listen", taken, "--", "true").finish().stderr
    first.succeeds()


def status_of(command, path, **headers):
    try:
        command.get(path, **headers)
    except urllib.error.HTTPError as error:
        error.close()
        return error.code
    return 200


def test_other_sites_are_refused(kinestream):
    agent = kinestream("run", "--", "cat")
    assert status_of(agent, "metrics", Host="localhost:8000") == 200  # an SSH tunnel
    assert status_of(agent, "metrics", Host="rebound.example") == 403
    assert status_of(agent, "../pyproject.toml") == 404
    with (
        pytest.raises(InvalidStatus, match="403"),
        connect(f"ws{agent.url[4:]}ws", origin="http://other.example", proxy=None),
    ):
        pass
    with socket.create_connection(("127.0.0.1", int(agent.url.split(":")[2][:-1]))) as rude:
        rude.sendall(b"\x00\xff nonsense\r\n\r\n")
        rude.recv(4096)
    assert status_of(agent, "healthz") == 200
    agent.succeeds()


def test_token_guards_every_route_but_healthz(kinestream, page):
    demo = kinestream("demo", "--simulated", "--no-trace", "--token", "s3cret &")
    for path in ("", "main.js", "metrics", "ws", "view", "trace", "metrics?token=wrong"):
        assert status_of(demo, path) == 401
    assert (
        status_of(demo, "healthz")
        == status_of(demo, "metrics", Authorization="Bearer s3cret &")
        == 200
    )
    page.goto(demo.url + "?token=s3cret%20%26")
    page.locator("#top", has_text="sim_gemm").wait_for()
    assert "s3cret" not in demo.stop().stderr


@pytest.mark.timeout(600)
def test_wheel_from_a_git_url_runs_outside_the_checkout(start, tmp_path):
    require(shutil.which("git") and (ROOT / ".git").exists(), "git and a checkout")
    pip = [sys.executable, "-m", "pip", "--quiet"]
    build = ["wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, f"git+file://{ROOT}"]
    subprocess.run([*pip, *build], check=True)
    assert list(tmp_path.glob("*-cp311-abi3-*.whl"))
    target = tmp_path / "installed"
    subprocess.run(
        [*pip, "install", "--no-deps", "--target", target, *tmp_path.glob("*.whl")], check=True
    )
    assert {path.name for path in target.iterdir() if "dist-info" not in path.name} == {
        "bin",
        "kinestream",
    }
    assert not (target / "kinestream/tools/bench").exists()

    installed = [sys.executable, "-m", "kinestream"]
    demo = start(*installed, "demo", PYTHONPATH=target)
    assert b"<canvas" in demo.get("")
    demo.stop()
    where = "import os, train; train.train_step(); print(os.environ['KINESTREAM_COLLECTOR'])"
    job = start(*installed, "run", "--", sys.executable, "-c", where, PYTHONPATH=f"{target}:{JOBS}")
    assert job.succeeds().stdout.startswith(str(target))
    assert "aten::linear" in job.traces().names("cpu_op")

    # Installed as a tool, it is still there for a job whose own Python lacks it.
    marks = "import kinestream; kinestream.mark('lent'); print(kinestream.__file__)"
    tool = f"import sys; sys.path.insert(0, {str(target)!r}); import kinestream.__main__"
    lent = start(sys.executable, "-c", tool, "run", "--", python_of("3.10"), "-c", marks)
    assert lent.succeeds().stdout.startswith(str(target)) and "lent" in [
        one["name"] for one in lent.traces().events
    ]
