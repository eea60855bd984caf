"""A real hub and a real nats-server, fed the summaries of 256 simulated ranks."""

import asyncio
import itertools
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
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
from .agent_cost import REAL_RATE
from .clients import watch
from .harness import Bench, Result, served
from .recording import record

RANKS, RANKS_PER_HOST, SECONDS = 256, 8, 30
_COLLECTIVES_PER_STEP = 5


def _one_rank(bench: Bench) -> list[Batch]:
    load = {"rate": REAL_RATE, "seconds": SECONDS, "fresh_names": _COLLECTIVES_PER_STEP - 1}
    correlator, analyser, batches = Correlator(), None, []
    for shipment in record(bench.standin, **load).shipments():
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
    for key, one in digest.tables.items():
        tables[key] = one._replace(values=(values := one.values.copy()))
        values[:, NS] += noise.integers(0, 1 + values[:, NS] // 20)
    early = iter(noise.integers(0, 50_000, len(digest.collectives) + len(digest.steps)).tolist())
    calls = [one._replace(start_ns=one.start_ns - next(early)) for one in digest.collectives]
    steps = [one._replace(start_ns=one.start_ns - next(early)) for one in digest.steps]
    return replace(digest, tables=tables, collectives=calls, steps=steps)


def _rounds(batches: list[Batch]) -> Iterator[list[Message]]:
    noise = np.random.default_rng(0)
    ranks = [
        Process(1000 + rank, f"host{rank // RANKS_PER_HOST}", "python", rank, RANKS, simulated=True)
        for rank in range(RANKS)
    ]
    packer, first_ns = Packer(is_summary=True), batches[0].clock_ns
    for _, group in itertools.groupby(
        batches, lambda one: (one.clock_ns - first_ns) // (SUMMARY_SECONDS * 1e9)
    ):
        own = [one for one in group if one.digest]
        every = [
            replace(one, process=rank, rows=NO_ROWS, digest=_varied(one.digest, noise))
            for rank in ranks
            for one in own
            if one.digest
        ]
        yield list(packer.pack(every))


async def _publish(url: str, rounds: list[list[Message]]) -> None:
    async with await nats.connect(url) as client:
        began = time.monotonic()
        for number, messages in enumerate(rounds):
            await asyncio.sleep(began + number * SUMMARY_SECONDS - time.monotonic())
            for message in messages:
                await client.jetstream().publish(message.subject, message.data)


def hub_cost(bench: Bench) -> Iterator[Result]:
    batches = _one_rank(bench)
    rounds = list(_rounds(batches))
    whole = (
        Packer(is_summary=False).pack(batches[at : at + 3]) for at in range(0, len(batches), 3)
    )
    whole_bytes = sum(len(message.data) for messages in whole for message in messages)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    with tempfile.TemporaryDirectory() as store:
        command = ["nats-server", "-a", "127.0.0.1", "-p", port, "-js", "-sd", store]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as broker:
            try:
                with served(
                    "--subscribe", url := f"nats://127.0.0.1:{port}", "--max-series", 160 * RANKS
                ) as hub:
                    hub.settle()
                    watch(hub)
                    before_s, before_mb = hub.cpu_seconds(), hub.megabytes()
                    asyncio.run(_publish(url, rounds))
                    hub.settle()
                    share, megabytes = (hub.cpu_seconds() - before_s) / SECONDS, hub.megabytes()
                    matched = hub.metric("matched_collectives_total").total()
                    note = f"{matched:,} collectives matched; dropped: {dict(hub.dropped())}"
            finally:
                broker.terminate()
    rate_kb = sum(len(one.data) for own in rounds for one in own) / SECONDS / RANKS / 1e3
    yield Result(
        "summaries of one rank", rate_kb, "kB/s", "its whole stream", whole_bytes / SECONDS / 1e3
    )
    yield Result(f"a hub's share of a core for {RANKS} ranks", 100 * share, "%", note=note)
    yield Result("  its peak memory", megabytes, "MB", "with no rank", before_mb)
