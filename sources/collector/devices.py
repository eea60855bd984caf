"""The GPUs that profiled processes use: their properties, and a reading every second."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator

import trio

from ...stream.model.errors import describe
from ...stream.model.kinds import Kind
from ...stream.model.metadata import encode_metadata
from ...stream.model.rows import NO_ROWS, Rows
from ..gpu.cuda_probe import Driver, probe
from ..gpu.nvml import Nvml
from .injection import without_injection
from .peers import Peer

SAMPLE_SECONDS = 1.0


class Devices:
    """Does nothing until a process has used CUDA. A GPU in trouble can block NVML, never us."""

    def __init__(self, peers: list[Peer]) -> None:
        self._peers, self.outside = peers, list[Peer]()
        self._wanted, self._has_devices = trio.Event(), trio.Event()
        self._driver: Driver | None = None
        self._readings: dict[Peer, Rows] = {}

    @contextlib.contextmanager
    def reading_for(self, peer: Peer) -> Iterator[None]:
        """A process that has no collector to name its GPUs. NVML is asked which it uses."""
        self.outside.append(peer)
        self._wanted.set()
        self._has_devices.set()
        try:
            yield
        finally:
            self.outside.remove(peer)

    def attend(self, peer: Peer) -> Rows:
        """Describe the peer's devices once that is possible, and return its new readings."""
        if peer.process.gpu_status == "on":
            self._wanted.set()
        if peer.device_uuids:
            self._has_devices.set()
        if peer.device_uuids and self._driver and "deviceProperties" not in peer.process.header:
            devices = [
                {"id": ordinal, **self._driver.devices.get(uuid, {}), "uuid": uuid}
                for ordinal, uuid in enumerate(peer.device_uuids)
            ]
            described = {"deviceProperties": devices, "cuda_driver_version": self._driver.version}
            peer.process.header = peer.process.header | described
        return self._readings.pop(peer, NO_ROWS)

    async def run(self, warn: Callable[[str], None]) -> None:
        await self._wanted.wait()
        environment = without_injection(os.environ)
        environment.pop("CUDA_VISIBLE_DEVICES", None)  # each job may see other devices
        driver = await trio.to_thread.run_sync(probe, environment, abandon_on_cancel=True)
        if not driver.error:
            self._driver = driver
        elif not self.outside and not any(peer.process.simulated for peer in self._peers):
            warn(f"traces will lack device properties: {driver.error}")
        await self._has_devices.wait()
        try:
            nvml = await trio.to_thread.run_sync(Nvml, abandon_on_cancel=True)
            while True:
                await self._sample(nvml)
                await trio.sleep(SAMPLE_SECONDS)
        except Exception as error:
            warn(f"no GPU utilisation, memory or power: {describe(error)}")

    async def _sample(self, nvml: Nvml) -> None:
        if self.outside:
            users = await trio.to_thread.run_sync(nvml.users, abandon_on_cancel=True)
            for peer in self.outside:
                peer.device_uuids = [uuid for uuid, pids in users.items() if peer.seen_pid in pids]
                peer.used_devices = set(range(len(peer.device_uuids)))
        # Only those that it works on: a rank usually sees all of its host's GPUs.
        used = [
            (peer, ordinal, uuid)
            for peer in (*self._peers, *self.outside)
            for ordinal, uuid in enumerate(peer.device_uuids)
            if ordinal in peer.used_devices
        ]
        uuids = {uuid for *_, uuid in used}
        read = await trio.to_thread.run_sync(
            lambda: {uuid: nvml.read(uuid) for uuid in uuids}, abandon_on_cancel=True
        )
        self._readings, now_ns = {}, time.time_ns()
        for peer, ordinal, uuid in used:
            counters = Rows.of(
                kind=Kind.COUNTER,
                category="nvml",
                name=list(read[uuid]),
                metadata=[encode_metadata(values) for values in read[uuid].values()],
                start_ns=now_ns,
                end_ns=now_ns,
                pid=peer.process.pid,
                device=ordinal,
            )
            self._readings[peer] = Rows.concat([self._readings.get(peer, NO_ROWS), counters])
