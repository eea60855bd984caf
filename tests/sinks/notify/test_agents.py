"""`--notify` with real agents and jobs."""

import re
import shlex
import sys
import time
from pathlib import Path

import pytest
from kinestream.sinks.notify.notifier import LAST_SECONDS

from tests.browsing import Tab
from tests.support import eventually
from tests.tools.test_secrets import contents

from .receiver import SECRET, Receiver

OUT_OF_MEMORY = "import kinestream; kinestream.mark('CUDA out of memory', bytes=10**9)"


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


def test_a_hang_is_posted_with_a_link_that_opens_it_now_and_later(run, kinestream, receiver, page):
    script = """
        import os, threading, time, kinestream
        def handle(seconds):
            with kinestream.span("<!channel> @here", prompt="private"):
                time.sleep(seconds)
        for _ in range(20):
            handle(0.005)
        threading.Thread(target=handle, args=[1000], daemon=True).start()
        print(os.environ)
        input()
    """
    options = "--hang-seconds", 1, "--slow-step-factor", 0, "--observer", "jsonl", "--job", "<@U1>"
    receiver.answers.append((500, {}))
    job = run(script, *options, KINESTREAM_NOTIFY=receiver.url, KINESTREAM_TOKEN="opensesame")
    first, second = eventually(lambda: len(found := receiver.of_type("hang")) > 1 and found)
    facts, text = first["kinestream"], first["text"]
    assert first == second and not re.search("private|opensesame", str(first))
    assert text.startswith("hang in job &lt;@\u200bU1&gt;, rank 0, pid ")
    assert "&lt;!channel&gt; @\u200bhere" in text and facts["job"] == "<@U1>"

    def shows_the_hang(url):
        tab = Tab(page, url)
        tab.until(f"!camera.following && model.focus?.pid == {facts['pid']}")
        ends = tab.read("[camera.start, camera.end].map((at) => `${model.epoch.absolute(at)}`)")
        start_ns, end_ns = map(int, ends)
        page.goto("about:blank")
        lasted_ns = facts["end_ns"] - facts["start_ns"]
        return start_ns < facts["start_ns"] < facts["end_ns"] < end_ns < start_ns + 2 * lasted_ns

    url, moment = facts["link"].split("#")
    assert url == job.url and shows_the_hang(f"{url}?token=opensesame#{moment}")
    served = job.get("metrics?token=opensesame").decode()
    served += str(job.viewer("history=1&token=opensesame").messages)
    job.tell()
    assert "a post failed: it answered 500" in job.succeeds().stderr and "PATH" in job.stdout
    assert SECRET not in job.stdout + job.stderr + served + contents(job.folder)
    assert len(receiver.of_type("hang")) == 2
    view = kinestream(*shlex.split(text.rpartition(": kinestream ")[2]))
    assert shows_the_hang(f"{view.url}#{moment}")


def test_a_jobs_last_incident_is_posted_and_a_receiver_that_hangs_is_not_waited_for(run):
    with Receiver(*["hang"] * 5) as receiver:
        job = run(f"{OUT_OF_MEMORY}; input()", "--notify", receiver.url)
        for pid in (job.agent_pid, job.process.pid):
            assert b"\0--notify\0*\0" in Path(f"/proc/{pid}/cmdline").read_bytes()
        job.tell()
        receiver.wait_for("out_of_memory")
        job.says("dropped: ")  # the closing summary
        began = time.monotonic()
        job.succeeds()
    assert time.monotonic() - began < LAST_SECONDS + 10
    assert "1 incident was not posted: 1 out_of_memory (agent ended)" in job.stderr


def test_serve_posts_for_its_jobs_and_a_replay_posts_nothing(kinestream, cli, receiver):
    options = "--notify", receiver.url, "--notify-page", "http://localhost:1/gpu"
    agent = kinestream("serve", "--socket", "agent.sock", *options)
    agent.says("jobs join")
    command = sys.executable, "-c", f"{OUT_OF_MEMORY}; import os; print(os.environ)"
    joined = "run", "--attach", "agent.sock", "--job", "big", "--", *command
    assert SECRET not in kinestream(*joined, KINESTREAM_NOTIFY=receiver.url).succeeds().stdout
    (posted,) = receiver.wait_for("out_of_memory")
    assert posted["text"].startswith("out of memory in job big, rank 0")
    assert posted["kinestream"]["link"].startswith("http://localhost:1/gpu/#from=")
    agent.stop().succeeds()
    replay = cli("replay", agent.folder, "--speed", "max", "--no-trace", *options)
    assert "ran out of memory" in replay.succeeds().stderr and receiver.messages == [posted]


def test_a_hub_posts_a_hosts_incident_and_the_next_hub_does_not(broker, run, kinestream, receiver):
    nats = broker()
    job = run(OUT_OF_MEMORY, "--no-trace", "--publish", nats.url, "--job", "far")
    for _ in range(2):
        hub = kinestream("serve", "--subscribe", nats.url, KINESTREAM_NOTIFY=receiver.url)
        job.succeeds()
        eventually(lambda hub=hub: hub.is_ready() and hub.metric("activities_total"))
        receiver.wait_for("out_of_memory")
        hub.stop().succeeds()
    assert [posted["kinestream"]["job"] for posted in receiver.messages] == ["far"]


@pytest.mark.parametrize(
    "url",
    [
        SECRET,
        f"ftp://127.0.0.1/{SECRET}",
        f"http:///{SECRET}",
        f"http://127.0.0.1:{SECRET}/",
        f"http://[{SECRET}]/",
        f"http://127.0.0.1:1/{SECRET} x",
        f"http://127.0.0.1:1/{SECRET}\nx",
        f"http://127.0.0.1:1/{SECRET}é",
    ],
)
def test_a_bad_url_is_refused_at_the_start_and_not_repeated(cli, tmp_path, url):
    (tmp_path / "a.conf").write_text(f"NOTIFY={url}")
    for refused in (
        cli("run", "--notify", url, "--", "true"),
        cli("run", "--", "true", KINESTREAM_NOTIFY=url),
        cli("run", "--config", "a.conf", "--", "true"),
    ):
        assert refused.status == 2 and SECRET not in refused.stderr


def test_a_mistyped_line_and_a_link_with_a_token_are_refused_and_not_repeated(cli, tmp_path):
    (tmp_path / "a.conf").write_text(f"notify: http://127.0.0.1:1/{SECRET}")
    for options in ("--config", "a.conf"), ("--notify-page", f"http://localhost/?token={SECRET}"):
        refused = cli("run", *options, "--", "true")
        assert refused.status == 2 and SECRET not in refused.stderr
