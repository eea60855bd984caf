"""A host dies under a hub."""

import itertools
import json
import os
import signal

import pytest
from kinestream.sinks.nats.packer import Packer
from kinestream.sources.nats.remote_processes import RemoteProcesses
from kinestream.sources.nats.silence import SILENT_SECONDS
from kinestream.stream.analysis.incidents.tracker import IncidentTracker
from kinestream.stream.model.batch import Batch
from kinestream.stream.model.digest import CollectiveCall, Digest, Order
from kinestream.stream.model.losses import UNCOUNTED, Ledger
from kinestream.stream.model.process import Process
from kinestream.stream.model.rows import NO_ROWS

from tests.activities import SECOND
from tests.support import eventually

EPOCH_S = 1_800_000_000


class Hub:
    """With no I/O. Its clock is the broker's, in seconds."""

    def __init__(self):
        self.processes, self.answers = RemoteProcesses(Ledger(), print), IncidentTracker()
        self.now_s, self.losses = EPOCH_S, []

    def add(self, batches):
        for batch in batches:
            self.answers.add(batch)
            self.losses += [(batch.process.host, loss) for loss in batch.losses]

    def run(self, seconds, *hosts):
        for _ in range(seconds):
            self.now_s += 1
            for host in hosts:
                host.send()
            self.add(self.processes.expire(self.now_s, self.now_s * SECOND))

    def finish(self):
        self.add(self.processes.finish(self.now_s, self.now_s * SECOND))

    @property
    def living(self):
        return sorted(process.host for process in self.answers.jobs[""].living)

    @property
    def silent(self):
        return [host for host, loss in self.losses if loss.reason == "host_silent"]


class Host:
    """One rank of two, which makes a collective each second."""

    def __init__(self, hub, name, rank, offset_s=0, is_summary=False, order=Order.GIVEN):
        self.hub, self.offset_s, self.packer = hub, offset_s, Packer(is_summary)
        self.process = Process(1, name, rank=rank, world_size=2, started_ns=self.clock_ns)
        self.numbers, self.order = itertools.count(1), order

    @property
    def clock_ns(self):
        return (self.hub.now_s + self.offset_s) * SECOND

    def send(self, final=False, process=None):
        period = self.clock_ns - SECOND, self.clock_ns
        call = CollectiveCall("0", 2, next(self.numbers), "allreduce", *period, self.order)
        digest = None if final else Digest(*period, collectives=[call])
        batch = Batch(process or self.process, NO_ROWS, self.clock_ns, final=final, digest=digest)
        now_s = self.hub.now_s
        for message in self.packer.pack([batch]):
            self.hub.add(self.hub.processes.take(message.data, now_s, sent_ns=now_s * SECOND))


@pytest.mark.parametrize("is_summary", [False, True])
def test_a_silent_host_is_declared_for_its_period_and_goes_on_if_it_comes_back(is_summary):
    hub = Hub()
    healthy, dying = Host(hub, "a", 0), Host(hub, "b", 1, 3600, is_summary)
    hub.run(30, healthy, dying)
    died_ns = dying.clock_ns
    hub.run(round(SILENT_SECONDS), healthy)
    assert hub.losses == [] and hub.living == ["a", "b"]
    hub.run(1, healthy)
    ((host, loss),) = hub.losses
    assert (host, loss.stage, loss.reason, loss.count) == ("b", "hub", "host_silent", UNCOUNTED)
    assert died_ns - 10 * SECOND < loss.start_ns <= died_ns and loss.end_ns == dying.clock_ns
    assert hub.living == ["a"]
    hub.run(200, healthy, dying)
    hub.finish()
    assert hub.living == ["a", "b"] and len(hub.losses) == 1


@pytest.mark.parametrize("order", [Order.GIVEN, Order.COUNTED])
@pytest.mark.parametrize("offset_s", [-3600, 3600])
def test_restarted_ranks_join_their_job_at_once_and_are_matched_anew(order, offset_s):
    hub = Hub()
    first, second = Host(hub, "a", 0, order=order), Host(hub, "b", 1, order=order)
    hub.run(30, first, second)
    hub.run(10, first)  # whose calls wait for a rank that is dead
    first.send(final=True)  # with no digest
    matched = hub.answers.jobs[""].matched
    first, second = Host(hub, "a2", 0, order=order), Host(hub, "c", 1, offset_s, order=order)
    hub.run(50, first, second)
    assert hub.living == ["a2", "c"] and hub.silent == ["b"]
    assert (matched, hub.answers.jobs[""].matched) == (30, 80)


def test_a_living_rank_is_not_replaced_by_another_that_has_its_names():
    hub = Hub()
    first = Host(hub, "a", 0, is_summary=True)
    hub.run(1, first)
    twin = Host(hub, "b", 0)
    for _ in range(10):
        hub.run(5, twin)
        hub.run(1, first, twin)
    assert hub.living == ["a"] and hub.losses == []


def test_a_hub_that_ends_declares_a_silent_host_with_its_helpers_and_no_other():
    hub = Hub()
    hosts = [Host(hub, name, rank, is_summary=True) for rank, name in enumerate("ab")]
    helpers = [Process(2, name, helper=True, started_ns=0) for name in "ab"]
    for _ in range(32):  # after which a helper's summary is due
        hub.run(1, *hosts)
        for host, helper in zip(hosts, helpers, strict=True):
            host.send(process=helper)
    hub.run(13, hosts[0])
    hub.finish()
    assert hub.silent == ["b", "b"]


WORK = """
import itertools, select, time, kinestream
for number in itertools.count():
    with kinestream.span("work"):
        if select.select([0], [], [], 0.05)[0]:
            break
"""


def die(host):
    """All at once, so that nothing is left to say goodbye."""
    agent_pid = host.agent_pid
    os.killpg(host.process.pid, signal.SIGSTOP)
    os.kill(agent_pid, signal.SIGKILL)
    os.killpg(host.process.pid, signal.SIGKILL)


def reported(kinestream, hub):
    return json.loads(kinestream("report", hub.folder, "--json").succeeds().stdout)


def test_every_reader_learns_of_a_dead_host_when_its_rank_is_restarted(broker, run, kinestream):
    nats = broker()
    hub = kinestream("serve", "--subscribe", nats.url)

    def host(rank):
        return run(WORK, "--no-trace", "--publish", nats.url, RANK=rank, WORLD_SIZE=2)

    healthy, dying = host(0), host(1)
    eventually(lambda: hub.is_ready() and hub.metric("processes") == 2)
    die(dying)
    restarted = host(1)
    hub.says("has gone silent, and a rank of it was restarted")
    assert hub.metric("uncounted_losses_total", stage="hub", reason="host_silent") == 1
    restarted.succeeds()
    assert "dropped: an unknown number (hub host_silent, from" in hub.stop().succeeds().stderr
    assert "the hub is ending" not in hub.stderr and healthy.succeeds()
    dropped = {loss["reason"]: loss["count"] for loss in reported(kinestream, hub)["dropped"]}
    # The healthy rank has outlived the hub, whose store therefore has no ending for it.
    assert dropped == {"host_silent": UNCOUNTED, "unfinished_run": UNCOUNTED}
    assert hub.traces().dropped() == {"host_silent": UNCOUNTED}


def test_a_host_that_dies_between_two_hubs_is_declared_though_the_stream_has_nothing_of_it(
    broker, run, kinestream
):
    nats = broker()
    hub = kinestream("serve", "--subscribe", nats.url)
    host = run(WORK, "--no-trace", "--publish", nats.url)
    eventually(lambda: hub.is_ready() and hub.metric("processes"))
    assert "dropped: nothing" in hub.stop().succeeds().stderr
    die(host)
    nats.use(lambda streams: streams.purge_stream("KINESTREAM"))
    hub = kinestream("serve", "--subscribe", nats.url)
    eventually(hub.is_ready)
    assert "an unknown number (hub host_silent, from" in hub.stop().succeeds().stderr
    assert "host_silent" in [loss["reason"] for loss in reported(kinestream, hub)["dropped"]]
