"""A real hub and a real nats-server, fed the summaries of 256 simulated ranks."""

import asyncio
import contextlib
import itertools
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace

import nats
import numpy as np

from ...sinks.nats.packer import Message, Packer
from ...sinks.nats.publisher import SUMMARY_SECONDS
from ...stream.analysis.analyser import Analyser
from ...stream.config.settings import Config
from ...stream.link.correlator import Correlator
from ...stream.model.batch import Batch
from ...stream.model.digest import Digest
from ...stream.model.process import Process
from ...stream.model.rows import NO_ROWS
from ...stream.model.tally import NS
from .agents import served
from .clients import watch
from .feed import record
from .figures import show
from .load import REAL_RATE
from .stage_cost import decoded

RANKS, RANKS_PER_HOST, SECONDS = 256, 8, 30
_COLLECTIVES_PER_STEP = 5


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


def _kb_per_second(rounds: Iterable[Iterable[Message]]) -> float:
    return sum(len(message.data) for messages in rounds for message in messages) / SECONDS / 1e3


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
