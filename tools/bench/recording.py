"""Keeps what a real collector sends, so that single stages of the agent can be timed on it."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

from ...sources.collector.decoder import Decoder
from ...sources.collector.frames import FrameReader, RawShipment
from ...sources.collector.injection import job_variables
from ...stream.config.settings import Collection
from ...stream.model.batch import Shipment
from ...stream.model.process import COLLECTOR, Process


@dataclass
class Recording:
    chunks: list[bytes]
    made: int
    collector_ns: int

    def shipments(self) -> Iterator[Shipment]:
        process = Process(1, started_ns=0, origin=COLLECTOR)
        reader, decoder = FrameReader(), Decoder(process, print)
        for chunk in self.chunks:
            for raw in reader.feed(chunk):
                if isinstance(raw, RawShipment):
                    yield decoder.decode(raw, raw.watermark_ns)


def record(standin: str, **load: float) -> Recording:
    with tempfile.TemporaryDirectory() as folder:
        with socket.create_server(path := f"{folder}/socket", family=socket.AF_UNIX) as listener:
            variables = job_variables(os.environ, path, Collection().mask, print)
            with subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.load"],
                env=os.environ | variables | {"KINESTREAM_LIBCUPTI": standin},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            ) as job:
                assert job.stdin and job.stdout
                with job.stdin:
                    job.stdin.write(json.dumps(load).encode())
                with listener.accept()[0] as connection:
                    chunks = list(iter(lambda: connection.recv(1 << 20), b""))
                told = json.load(job.stdout)
    return Recording(chunks, told["made"], told["collector_ns"])
