"""With no token, only the agent's user and root get in."""

import contextlib
import os
import shutil
import socket
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from kinestream.sinks.websocket import peer_user
from kinestream.sinks.websocket.peer_user import End, ask_netlink, ask_proc, user_of

from tests.stores import Job
from tests.support import KINESTREAM, eventually, require
from tests.tunnel import Tunnel

STRANGER, OWNER = 4242, 4343
PUBLIC = ["metrics", "healthz", "gpu/metrics"]
PRIVATE = ["", "main.js", "ws", "view", "stacks", "trace?start_ns=0&end_ns=1", "metrics/../ws"]
# In bash, since another user may not be able to run our Python.
ASK = r"""
for path in "${@:3}"; do
    exec 3<>"/dev/tcp/$1/$2"
    printf 'GET /%s HTTP/1.1\r\nHost: localhost\r\n\r\n' "$path" >&3
    read -r _ status _ <&3 && echo "$status"
done
"""
WAITS = "import time; print(flush=True)\nwhile True: time.sleep(0.05)"


def as_user(uid, *more):
    require(os.geteuid() == 0, "root, to be another user")
    setpriv = require(shutil.which("setpriv"), "setpriv")
    return setpriv, f"--reuid={uid}", f"--regid={uid}", "--clear-groups", *more


def statuses(uid, port, paths, host="127.0.0.1"):
    ask = *as_user(uid), "bash", "-c", ASK, "-", host, str(port), *paths
    return list(map(int, subprocess.check_output(ask, timeout=60, cwd="/").split()))


def needs_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")


@pytest.mark.parametrize("how", ["run", "serve", "view", "replay", "attach", "profile"])
def test_another_user_gets_only_metrics_and_health(start, kinestream, tmp_path, how):
    as_user(STRANGER)
    if how == "profile":
        script = "import kinestream\nwith kinestream.profile(no_trace=True): input()"
        agent = start(sys.executable, "-c", script)
    elif how == "attach":
        (job := start(sys.executable, "-c", WAITS)).line()
        agent = kinestream("attach", job.process.pid, "--no-trace")
    else:
        Job(tmp_path / "old").steps(2, final=True)
        (tmp_path / "t.json").write_text('[{"ph":"X","name":"a","pid":1,"tid":1,"ts":1,"dur":1}]')
        options = {
            "run": ["--no-trace", "--", "cat"],
            "serve": ["--no-trace", "--socket", "s"],
            "view": ["old"],
            "replay": ["t.json", "--no-trace", "--linger", 100],
        }
        agent = kinestream(how, *options[how])
    assert statuses(STRANGER, agent.port, [*PRIVATE, "control"]) == [403] * (len(PRIVATE) + 1)
    no_metrics = [404, 200, 404]
    assert statuses(STRANGER, agent.port, PUBLIC) == (no_metrics if how == "view" else [200] * 3)
    assert b"<canvas" in agent.get("") and agent.viewer().messages[0]["type"] == "hello"


@pytest.mark.parametrize(
    ("listen", "hosts"), [("127.0.0.2", ["127.0.0.2", "::ffff:127.0.0.2"]), ("[::1]", ["::1"])]
)
def test_the_agents_user_and_root_get_in_by_any_address(start, listen, hosts):
    needs_ipv6()
    # The capability lets it read our files, wherever they are.
    reading = "--inh-caps=+dac_override", "--ambient-caps=+dac_override"
    demo = "demo", "--simulated", "--no-trace", "--listen", f"{listen}:0"
    agent = start(*as_user(OWNER, *reading), KINESTREAM, *demo, PYTHONDONTWRITEBYTECODE=1)
    for host in hosts:
        found = [statuses(uid, agent.port, [""], host) for uid in (OWNER, 0, STRANGER)]
        assert found == [[200], [200], [403]]


def test_nobody_gets_in_where_a_user_namespace_shows_all_users_as_the_agents(start):
    as_user(STRANGER)
    unshare = require(shutil.which("unshare"), "unshare"), "--user"
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no new namespaces")
    agent = start(*unshare, KINESTREAM, "serve", "--socket", "s", "--no-trace")
    assert statuses(STRANGER, agent.port, ["", "metrics"]) == [403, 200]


def test_a_tunnel_has_its_users_rights_and_a_stranger_cannot_use_up_the_owners_requests(kinestream):
    agent = kinestream("serve", "--socket", "s", "--no-trace")
    with contextlib.closing(Tunnel(agent.port)) as tunnel:
        assert statuses(STRANGER, tunnel.port, ["", "control"]) == [200, 403]
    assert set(statuses(STRANGER, agent.port, ["ws"] * 1100)) == {403}
    assert set(statuses(0, agent.port, [""] * 200)) == {200}


def test_with_a_token_the_user_does_not_matter_and_ps_does_not_show_it(kinestream):
    script = "import os; print(os.environ['KINESTREAM_TOKEN'], flush=True); input()"
    job = kinestream("run", "--token", "hunter2", "--no-trace", "--", sys.executable, "-c", script)
    assert job.line() == "hunter2"
    for pid in (job.process.pid, job.agent_pid):
        assert b"\0run\0--token\0*\0--no-trace\0" in Path(f"/proc/{pid}/cmdline").read_bytes()
    for uid in (STRANGER, 0):
        assert statuses(uid, job.port, ["", "metrics", "?token=hunter2"]) == [401, 401, 200]
    job.tell()
    job.succeeds()


@pytest.mark.parametrize("ask", [ask_netlink, ask_proc])
@pytest.mark.parametrize(
    ("listen", "host"), [("127.0.0.1",) * 2, ("127.0.0.1", "::ffff:127.0.0.1"), ("::1",) * 2]
)
def test_the_kernel_names_the_user_only_while_the_peer_has_its_socket(
    start, monkeypatch, ask, listen, host
):
    needs_ipv6()
    other = "ask_proc" if ask is ask_netlink else "ask_netlink"
    monkeypatch.setattr(peer_user, other, lambda *_: None)
    family = socket.AF_INET6 if ":" in listen else socket.AF_INET
    with socket.create_server((listen, 0), family=family) as server:
        script = f"exec 3<>/dev/tcp/{host}/{server.getsockname()[1]}; read -r"
        client = start(*as_user(STRANGER), "bash", "-c", script)
        server.settimeout(60)
        with server.accept()[0] as connection:
            peer, own = End.of(connection.getpeername()), End.of(connection.getsockname())
            assert user_of(peer, own) == STRANGER
            assert user_of(own, peer._replace(port=1)) is None  # not the listener's user
            client.finish()
            # What is left of a closed socket is listed as root's.
            eventually(lambda: ask(peer, own) == (0, 0))
            assert user_of(peer, own) is None


def test_under_umask_077_nothing_is_open_to_others(start, tmp_path):
    def open_to_others():
        paths = [path for name in ("out", "tmp") for path in (tmp_path / name).rglob("*")]
        assert paths
        with contextlib.suppress(FileNotFoundError):  # as when a file is renamed
            return [path for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077]

    (tmp_path / "tmp").mkdir()
    private = "sh", "-c", 'umask 077; exec "$@"', "-", KINESTREAM
    options = "--trace-dir", "out/traces", "--targets-dir", "out/targets", "--observer", "jsonl"
    script = "import kinestream; kinestream.mark('m'); print(flush=True); input(); exit(3)"
    agent = start(*private, "serve", "--socket", "out/s", "--no-trace")
    job = start(*private, "run", *options, "--", sys.executable, "-c", script, TMPDIR="tmp")
    job.line()
    assert job.get("metrics") and agent.get("metrics")
    eventually(lambda: open_to_others() == [])
    job.tell()
    assert "saved the flight recorder" in job.finish().stderr
    assert open_to_others() == []
