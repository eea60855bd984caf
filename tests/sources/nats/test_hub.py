"""Agents, a real nats-server and a hub."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import urllib.error

import pytest
from kinestream.stream.wire.nats.envelopes import decode_message

from tests.browsing import Tab
from tests.support import ROOT, eventually, require, shared

WORK = """
    while (count := sim.checkpoint().strip()):
        for _ in range(int(count)):
            with sim.op("aten::mm"):
                sim.launch("gemm")
        sim.flush()
"""


def work(jobs, count):
    for job in jobs:
        job.tell(str(count))
        job.line()


def kernels(hub):
    with contextlib.suppress(urllib.error.HTTPError):  # while it catches up
        return hub.metric("activities_total", kind="kernel")


async def _sent(streams):
    state = (await streams.stream_info("KINESTREAM")).state
    envelope, _ = decode_message((await streams.get_msg("KINESTREAM", state.last_seq)).data)
    return envelope.sent_before + envelope.activities


def hosts(simulate, count, *options):
    jobs = []
    for rank in range(count):
        jobs.append(simulate(WORK, "--no-trace", *options, RANK=rank, WORLD_SIZE=count))
        jobs[-1].line()
    return jobs


def test_totals_are_exact_across_a_broker_restart_and_a_hub_restart(broker, simulate, kinestream):
    nats = broker()
    jobs = hosts(simulate, 2, "--publish", nats.url, "--job", "big run")
    work(jobs, 100)
    hub = kinestream("serve", "--subscribe", nats.url)  # it joins late
    eventually(lambda: kernels(hub) == 200)

    nats.stop()
    work(jobs, 6000)
    hub.says("trying again"), jobs[0].says("trying again")
    nats.start()
    eventually(lambda: kernels(hub) == 12_200)
    hub.stop().succeeds()

    async def meddle(streams):
        first = await streams.get_msg("KINESTREAM", 1)
        for data in (first.data, b"hello", first.data[:-9], b"KSN9"):
            await streams.publish(first.subject, data)
        return first.subject

    assert nats.use(meddle).startswith("kinestream.big_run.")
    work(jobs, 30)
    nats.stop()
    hub = kinestream("serve", "--subscribe", nats.url)
    assert kernels(hub) is None  # and not a total of zero, which would be counted again
    nats.start()
    made = sum(job.metric("activities_total", kind="kernel") for job in jobs)
    for job in jobs:
        assert "dropped: nothing" in job.succeeds().stderr
    eventually(lambda: kernels(hub) == 12_260 >= made and not hub.metric("processes"))
    assert hub.metric("kernel_duration_seconds_count", kernel="gemm", rank="1") == 6130
    assert hub.metric("op_gpu_seconds_total", op="aten::mm") == pytest.approx(12_260e-6)
    assert hub.metric("dropped_total") == hub.metric("dropped_total", reason="bad_message") == 3
    assert hub.metric("session_info", simulated="true") == 1
    kept = hub.stop().succeeds().traces().of("kernel")
    assert len(kept) == len({(one["start_ns"], one["args"]["correlation"]) for one in kept})
    assert len(kept) == 12_260 and "not kinestream's" in hub.stderr


def test_a_hub_whose_start_the_stream_has_let_go_counts_only_what_is_new(
    broker, simulate, kinestream
):
    nats = broker()
    jobs = hosts(simulate, 1, "--publish", nats.url)
    hub = kinestream("serve", "--subscribe", nats.url)
    work(jobs, 50)
    eventually(lambda: kernels(hub) == 50)
    hub.stop().succeeds()
    work(jobs, 20)
    eventually(lambda: nats.use(_sent) == 210)
    nats.use(lambda streams: streams.purge_stream("KINESTREAM"))
    work(jobs, 7), jobs[0].succeeds()
    hub = kinestream("serve", "--subscribe", nats.url)
    eventually(lambda: kernels(hub))
    eventually(lambda: not hub.metric("processes"))
    assert kernels(hub) == 7 and hub.metric("dropped_total", reason="missed") == 3 * 20
    assert hub.metric("uncounted_losses_total", reason="expired") == 1


def test_what_overflows_in_an_outage_is_counted_on_both_sides(
    broker, simulate, kinestream, tmp_path
):
    nats = broker()
    hub = kinestream("serve", "--subscribe", nats.url, "--no-trace")
    nats.stop()
    (job,) = jobs = hosts(simulate, 1, "--publish", nats.url, "--publish-buffer-mb", 0.02)
    while not job.metric("dropped_total", reason="buffer_full"):
        work(jobs, 3000)
    nats.start()
    made, dropped = (
        int(job.succeeds().says(pattern)[1].replace(",", ""))
        for pattern in (r"([\d,]+) activities", r"([\d,]+) publish buffer_full")
    )
    eventually(lambda: hub.metric("dropped_total", reason="missed") == dropped)
    eventually(lambda: hub.metric("activities_total") == made - dropped)
    assert hub.metric("dropped_total", reason="missed") == dropped > 0

    nats.stop()  # and comes back with nothing
    shutil.rmtree(tmp_path / "store")
    nats.start()
    before = kernels(hub)
    work(hosts(simulate, 1, "--publish", nats.url), 5)
    eventually(lambda: kernels(hub) == before + 5)


def test_hubs_split_hosts_by_subject_and_summaries_give_the_same_answers(broker, kinestream, page):
    nats, files = broker(), sorted(shared("traces/dlrm_8_ranks").glob("*.json*"))
    hubs = {}
    for job, options in (("full", ()), ("brief", ("--publish-summaries",))):
        subject = "--subject", f"kinestream.{job}.*"
        hubs[job] = kinestream("serve", "--subscribe", nats.url, *subject, "--trace-dir", job)
        publish = "--speed", "max", "--publish", nats.url, "--job", job, *options
        for number, own in enumerate((files[:4], files[4:])):
            kinestream("replay", *own, *publish, "--trace-dir", f"host{number}-{job}").succeeds()
    expected = json.loads(
        kinestream("report", "host0-full", "host1-full", "--json").succeeds().stdout
    )
    (job,) = expected["jobs"]
    busy_ns = sum(one["devices"][0]["split_ns"]["busy"] for one in expected["processes"])
    for hub in hubs.values():
        eventually(lambda hub=hub: hub.metric("matched_collectives_total") == job["matched"] == 8)
        eventually(lambda hub=hub: not hub.metric("processes"))
        assert hub.metric("gpu_busy_seconds_total") == pytest.approx(busy_ns / 1e9)
        waits = hub.samples("collective_wait_seconds_total")
        assert {int(one.labels["rank"]): round(one.value * 1e9) for one in waits} == dict(
            job["waited_ns"]
        )
    for name in ("activities_total", "kernel_duration_seconds_count"):
        assert hubs["full"].metric(name) == hubs["brief"].metric(name) > 0
    tab = Tab(page, hubs["brief"].url)
    tab.shows("#ranks", "8 collectives matched on 8 ranks")
    tab.shows("#top", "nccl")
    page.close()


def test_a_hubs_files_of_summaries_say_what_they_are(broker, kinestream):
    nats = broker()
    hub = kinestream("serve", "--subscribe", nats.url)
    script = "import kinestream\nfor _ in range(4): kinestream.step()"
    publish = "--no-trace", "--publish", nats.url, "--publish-summaries"
    kinestream("run", *publish, "--", sys.executable, "-c", script).succeeds()
    eventually(lambda: hub.metric("step_duration_seconds_count") == 3)
    assert len(hub.stop().traces().of("user_annotation")) == 4
    assert "a hub's summary" in kinestream("report", *hub.folder.glob("job-*")).succeeds().stderr
    stored = json.loads(kinestream("report", hub.folder, "--json").succeeds().stdout)
    assert (stored["detail"], len(stored["processes"][0]["steps"])) == ("summaries", 4)
    assert stored["runs"][0]["command"].startswith(sys.executable)
    assert kinestream("serve", "--subscribe", nats.url, *publish).finish().status == 2


def test_credentials_and_tls_work_and_are_never_shown(broker, kinestream, tmp_path):
    openssl = require(shutil.which("openssl"), "openssl")
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert"
    names = "-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [openssl, *request.split(), *names], cwd=tmp_path, check=True, capture_output=True
    )
    tls = "--tlsverify", "--tlscert", "cert", "--tlskey", "key", "--tlscacert", "cert"
    nats = broker("--user", "me", "--pass", "s3cret@/,x", *tls)
    url = f"tls://me:s3cret%40%2F%2Cx@127.0.0.1:{nats.port}"
    files = "--nats-ca", "cert", "--nats-cert", "cert", "--nats-key", "key", "--observer", "jsonl"
    hub = kinestream("serve", "--subscribe", url, *files)
    script = "import kinestream; kinestream.mark('here')"
    job = kinestream("run", *files, "--", sys.executable, "-c", script, KINESTREAM_PUBLISH=url)
    eventually(lambda: hub.metric("activities_total", kind="instant") == 1)
    wrong = kinestream("serve", "--subscribe", url.replace("%2Cx", "y"), *files)
    wrong.says("(?i)authorization")
    untrusting = kinestream("serve", "--subscribe", url)
    untrusting.says("(?i)certificate")
    misspelt = kinestream("serve", "--subscribe", url.replace("%2F", "/")).finish()
    assert misspelt.status == 2
    shown = hub.get("metrics").decode()
    for one in (job.succeeds(), hub.stop(), wrong.stop(), untrusting.stop(), misspelt):
        shown += one.stderr + one.stdout
    shown += "".join(path.read_text() for path in tmp_path.rglob("*.jsonl"))
    assert "s3cret" not in shown


def test_tls_is_never_given_up_for_a_broker_without_it(broker, kinestream):
    hub = kinestream("serve", "--subscribe", f"tls://me:s3cret@127.0.0.1:{broker().port}")
    hub.says("warning: .*(TLS|secure).*trying again")
    hub.stop().succeeds()


def test_what_an_emptied_broker_has_lost_is_counted_or_declared(
    broker, simulate, kinestream, tmp_path
):
    nats = broker()
    jobs = hosts(simulate, 1, "--publish", nats.url)
    hub = kinestream("serve", "--subscribe", nats.url)
    work(jobs, 50)
    eventually(lambda: kernels(hub) == 50)
    hub.stop().succeeds()
    work(jobs, 20)
    eventually(lambda: nats.use(_sent) == 210)
    nats.stop()
    shutil.rmtree(tmp_path / "store")
    nats.start()
    work(jobs, 7), jobs[0].succeeds()
    hub = kinestream("serve", "--subscribe", nats.url)
    eventually(lambda: kernels(hub) == 7)
    assert hub.metric("dropped_total", reason="missed") == 3 * 20
    assert "an unknown number (subscribe stream_replaced" in hub.stop().succeeds().stderr


USERS = """
no_auth_user: admin
authorization { users: [
  { user: admin, password: admin }
  { user: host, password: x, permissions: { publish: "kinestream.>", subscribe: "_INBOX.>" } }
  { user: mute, password: x, permissions: { publish: "kinestream.>", subscribe: { deny: ">" } } }
] }
"""


def test_user_who_may_only_publish_gets_past_a_message_that_is_too_large(
    broker, simulate, kinestream, tmp_path
):
    (tmp_path / "users.conf").write_text(USERS)
    nats = broker("-c", "users.conf")
    limits = {"subjects": ["kinestream.>"], "max_msg_size": 20_000}
    nats.use(lambda streams: streams.add_stream(name="KINESTREAM", **limits))
    hub = kinestream("serve", "--subscribe", nats.url, "--no-trace")
    as_host, as_mute = (nats.url.replace("//", f"//{user}:x@") for user in ("host", "mute"))
    huge = "\n    with sim.op(__import__('os').urandom(30_000).hex()): pass"
    host = simulate(huge + WORK, "--no-trace", "--publish", as_host)
    host.says("NATS refused a message: message size exceeds")
    mute = simulate(WORK, "--no-trace", "--publish", as_mute)
    host.line(), mute.line()
    work([host], 3000), work([mute], 10)  # only a reply could tell it of the stream's limit
    eventually(lambda: kernels(hub) == 3010)
    assert "dropped: 1 publish too_large" in host.succeeds().stderr
    assert "an unknown number (publish unconfirmed" in mute.succeeds().stderr


def test_running_hub_declares_what_the_stream_let_go_while_it_was_stalled(broker, kinestream):
    nats = broker()
    hub = kinestream("serve", "--subscribe", nats.url, "--no-trace")
    host = "replay", ROOT / "tests/release/files/window", "--no-trace", "--publish", nats.url
    kinestream(*host, "--speed", "max").succeeds()
    eventually(lambda: hub.is_ready() and hub.metric("activities_total"))
    assert not hub.metric("uncounted_losses_total")
    hub.process.send_signal(signal.SIGSTOP)
    kinestream(*host, "--speed", "max").succeeds()
    nats.use(lambda streams: streams.purge_stream("KINESTREAM"))
    hub.process.send_signal(signal.SIGCONT)
    eventually(lambda: hub.metric("uncounted_losses_total", reason="expired"))
    assert "an unknown number (subscribe expired" in hub.stop().succeeds().stderr


def test_killed_agents_period_covers_what_waited_for_the_broker(broker, run):
    nats, script = broker(), "import kinestream; kinestream.mark('unsent'); input()"
    nats.stop()
    job = run(script, "--no-trace", "--publish", nats.url)
    viewer = job.viewer()
    (mark,) = viewer.wait_for(lambda: viewer.activities("instant"))
    viewer.wait_for(lambda: viewer.batches[-1].clock_ns > mark.end_ns + 4e9)
    os.kill(job.agent_pid, signal.SIGKILL)
    start_s = eventually(
        lambda: job.says("another") and job.metric("uncounted_loss_start_timestamp_seconds")
    )
    assert start_s * 1e9 <= mark.end_ns


def test_a_hub_of_summaries_names_a_long_stage_and_keeps_that(broker, kinestream, report_on):
    nats, folder = broker(), shared("truth/megatron_long_last_stage")
    hub, files = kinestream("serve", "--subscribe", nats.url), sorted(folder.iterdir())
    publish = "--speed", "max", "--no-trace", "--publish", nats.url, "--publish-summaries"
    for own in (files[:4], files[4:]):
        kinestream("replay", *own, *publish, "--job", "megatron").succeeds()
    (expected,) = report_on(folder)["jobs"]
    eventually(lambda: hub.metric("step_duration_seconds_count") == 8 * 16)
    (found,) = report_on(hub.stop().folder)["jobs"]
    assert (found["replay"], found["layout"]) == (expected["replay"], expected["layout"])
    assert "a long pipeline stage (ranks 6-7)" in hub.stderr
