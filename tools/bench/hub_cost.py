"""A real hub and a real nats-server, fed the summaries of 256 or 1,024 simulated ranks."""

import asyncio
import contextlib
import functools
import itertools
import math
import multiprocessing
import re
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace

import nats
import numpy as np

from ...sinks.nats.packer import Message, Packer
from ...sinks.nats.publisher import SUMMARY_SECONDS
from ...stream.analysis.analyser import Analyser
from ...stream.analysis.tables.declarations import LISTED
from ...stream.config.settings import Config
from ...stream.link.correlator import Correlator
from ...stream.model.batch import Batch, Shipment
from ...stream.model.digest import Digest, merge_digests
from ...stream.model.process import Process
from ...stream.model.rows import NO_ROWS
from ...stream.model.tally import NS
from .agents import served
from .clients import watch
from .feed import record
from .figures import check, show
from .load import REAL_RATE
from .parallel_job import MS, ParallelJob
from .stage_cost import decoded

RANKS, RANKS_PER_HOST, SECONDS = 256, 8, 30
_COLLECTIVES_PER_STEP = 5
_SLOW_RANK, _SLOW_FROM_STEP, _LARGE_STEPS = 601, 16, 50
_BEGAN_NS = time.time_ns()


def _one_rank() -> list[Batch]:
    _, shipments, _ = record(rate=REAL_RATE, seconds=SECONDS, fresh_names=_COLLECTIVES_PER_STEP - 1)
    correlator, analyser, batches = Correlator(), None, []
    for shipment in decoded(shipments):
        shipment.process.world_size = RANKS
        analyser = analyser or Analyser(
            shipment.process, Config.hang_seconds, Config.slow_step_factor
        )
        batch = Batch(
            shipment.process, correlator.feed(shipment), shipment.clock_ns, shipment.open_spans
        )
        batches.append(replace(batch, digest=analyser.feed(batch, shipment)))
    return batches


def _varied(digest: Digest, noise: np.random.Generator) -> Digest:
    """Equal ranks would compress far better than real ones."""
    tables = {}
    for key, tally in digest.tables.items():
        tables[key] = tally._replace(values=(values := tally.values.copy()))
        values[:, NS] += noise.integers(0, 1 + values[:, NS] // 20)
    early = iter(noise.integers(0, 50_000, len(digest.collectives) + len(digest.steps)).tolist())
    calls = [call._replace(start_ns=call.start_ns - next(early)) for call in digest.collectives]
    steps = [step._replace(start_ns=step.start_ns - next(early)) for step in digest.steps]
    return replace(digest, tables=tables, collectives=calls, steps=steps)


def _rounds(batches: list[Batch]) -> Iterator[list[Message]]:
    noise = np.random.default_rng(0)
    ranks = [
        Process(1000 + rank, f"host{rank // RANKS_PER_HOST}", "python", rank, RANKS, simulated=True)
        for rank in range(RANKS)
    ]
    packer, first_ns = Packer(is_summary=True), batches[0].clock_ns
    period_ns = SUMMARY_SECONDS * 1e9
    for _, group in itertools.groupby(
        batches, lambda batch: (batch.clock_ns - first_ns) // period_ns
    ):
        summaries = [
            replace(batch, process=rank, rows=NO_ROWS, digest=_varied(batch.digest, noise))
            for rank, batch in itertools.product(ranks, group)
            if batch.digest
        ]
        yield list(packer.pack(summaries))


async def _publish(url: str, rounds: list[list[Message]]) -> None:
    async with await nats.connect(url) as client:
        began = time.monotonic()
        for number, messages in enumerate(rounds):
            await asyncio.sleep(began + number * SUMMARY_SECONDS - time.monotonic())
            for message in messages:
                await client.jetstream().publish(message.subject, message.data)


@contextlib.contextmanager
def _broker() -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    with tempfile.TemporaryDirectory() as store:
        command = ["nats-server", "-a", "127.0.0.1", "-p", port, "-js", "-sd", store]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as broker:
            try:
                yield f"nats://127.0.0.1:{port}"
            finally:
                broker.terminate()


def _kb_per_second(rounds: Iterable[Iterable[Message]], seconds: float = SECONDS) -> float:
    return sum(len(message.data) for messages in rounds for message in messages) / seconds / 1e3


def hub_cost() -> None:
    batches = _one_rank()
    rounds = list(_rounds(batches))
    threes = (batches[at : at + 3] for at in range(0, len(batches), 3))
    whole = "its whole stream", _kb_per_second(Packer(is_summary=False).pack(own) for own in threes)
    show("summaries of one rank", _kb_per_second(rounds) / RANKS, "kB/s", whole)
    with _broker() as url, served("--subscribe", url, "--max-series", 160 * RANKS) as hub:
        hub.settle()
        watch(hub)
        before_s, before_mb = hub.cpu_seconds(), hub.megabytes()
        asyncio.run(_publish(url, rounds))
        hub.settle()
        percent, megabytes = 100 * (hub.cpu_seconds() - before_s) / SECONDS, hub.megabytes()
        note = f"{hub.total('matched_collectives_total'):,} matched; dropped: {dict(hub.dropped())}"
    show(f"a hub's share of a core for {RANKS} ranks", percent, "%", note=note)
    show("  its peak memory", megabytes, "MB", ("with no rank", before_mb))


def _large_job() -> tuple[ParallelJob, float]:
    """With the second at which one GPU becomes slow."""
    job = ParallelJob(
        stages=8, replicas=16, shards=8, microbatches=32, layers=4, forward_ns=15 * MS
    )
    healthy_s, shape = job.run(2) / 1e9, (job.stages, job.replicas, job.shards)
    factors = 1 + 0.5 * (np.arange(job.ranks) == _SLOW_RANK).reshape(shape)
    job.slowness = lambda step, stage: factors[stage] if step >= _SLOW_FROM_STEP else 1
    job.run(_LARGE_STEPS)
    return job, _SLOW_FROM_STEP * healthy_s


def _summaries_of(job: ParallelJob, rank: int, usual: Digest) -> Iterator[Batch]:
    """Its tables are filled up with those of `usual`, since the job has only a few kernels."""
    host, noise = rank // RANKS_PER_HOST, np.random.default_rng(rank)
    began_ns = _BEGAN_NS + (host % 7 - 3) * 10**9  # the hosts' clocks differ
    process = Process(
        1000 + rank, f"host{host}", "python", rank, job.ranks, began_ns, simulated=True
    )
    analyser = Analyser(process, Config.hang_seconds, Config.slow_step_factor)
    rows, period_ns = job.activities(rank, began_ns), round(SUMMARY_SECONDS * 1e9)
    rounds = (rows["end_ns"] - began_ns) // period_ns
    for number in range(rounds.max()):
        own, at_ns = rows.where(rounds == number), began_ns + (number + 1) * period_ns
        batch = Batch(process, own, at_ns)
        digest = analyser.feed(batch, Shipment(process, own, clock_ns=at_ns, steady_ns=at_ns))
        assert digest
        filling = _varied(usual, noise).tables
        digest.tables = (
            filling | digest.tables | {key: filling[key] for key in filling if key[0] in LISTED}
        )
        yield replace(batch, rows=NO_ROWS, digest=digest)


@functools.cache
def _large_inputs() -> tuple[ParallelJob, float, Digest]:
    """With a digest of a busy rank. Forked workers inherit them."""
    usual = merge_digests([batch.digest for batch in _one_rank() if batch.digest][2:12])
    return *_large_job(), replace(usual, collectives=[], steps=[], outlines=[])


def _rounds_of_host(first_rank: int) -> list[list[Message]]:
    (job, _, usual), packer = _large_inputs(), Packer(is_summary=True)
    ranks = [_summaries_of(job, first_rank + at, usual) for at in range(RANKS_PER_HOST)]
    return [list(packer.pack(list(batches))) for batches in zip(*ranks, strict=False)]


def _large_rounds() -> list[list[Message]]:
    first_ranks = range(0, _large_inputs()[0].ranks, RANKS_PER_HOST)
    with multiprocessing.get_context("fork").Pool() as pool:
        by_host = pool.map(_rounds_of_host, first_ranks)
    return [list(itertools.chain(*own)) for own in zip(*by_host, strict=False)]


def large_hub_cost() -> None:
    (job, slow_from_s, _), rounds = _large_inputs(), _large_rounds()
    seconds, named_s = len(rounds) * SUMMARY_SECONDS, math.inf
    show("summaries of one rank", _kb_per_second(rounds, seconds) / job.ranks, "kB/s", at_most=5)
    with _broker() as url, served("--subscribe", url) as hub:
        hub.settle()
        watch(hub)
        before_s, began = hub.cpu_seconds(), time.monotonic()
        publisher = threading.Thread(target=asyncio.run, args=(_publish(url, rounds),))
        publisher.start()
        while publisher.is_alive():
            publisher.join(0.5)
            if any(f"wait for rank {_SLOW_RANK} " in line for line in hub.log):
                # A summary is sent at the end of the time that it covers.
                named_s = min(named_s, time.monotonic() - began + SUMMARY_SECONDS - slow_from_s)
        time.sleep(SUMMARY_SECONDS)
        percent, megabytes = 100 * (hub.cpu_seconds() - before_s) / seconds, hub.megabytes()
        taken = hub.total("activities_total")
        named, dropped = set(re.findall(r"wait for rank (\d+)", "".join(hub.log))), hub.dropped()
    show(f"a hub's share of a core for {job.ranks:,} ranks", percent, "%", at_most=100)
    show("  its peak memory", megabytes, "MB", at_most=1500, note=f"dropped: {dict(dropped)}")
    show("  from when a GPU became slow until it was named", named_s, "s", at_most=60)
    sent = sum(message.activities for messages in rounds for message in messages)
    check("it had taken the last summaries when the next were due", taken == sent)
    check("it named no other rank", named <= {str(_SLOW_RANK)})
