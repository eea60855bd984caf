"""A process that has no collector: its Python stacks, and the readings of its host and GPUs."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import trio

from ....stream.model.batch import Shipment
from ....stream.model.process import OUTSIDE
from ....stream.runtime.control import Control
from ....stream.runtime.observers import Observers
from ....stream.runtime.pipeline import Sender
from ..devices import Devices
from ..peers import Peer, Peers
from ..stacks.sampler import StackSampler
from .candidates import Candidate

_SHIPMENT_SECONDS = 0.25


def _peer_of(candidate: Candidate, observers: Observers) -> Peer:
    """From what a collector would have said."""
    facts = candidate.environment | {"pid": str(candidate.pid), "started_ns": str(time.time_ns())}
    with contextlib.suppress(OSError):
        words = Path(f"/proc/{candidate.pid}/cmdline").read_bytes()[:1023].decode(errors="replace")
        facts |= {"command": words.replace("\0", "\x1f"), "name": Path(words.split("\0")[0]).name}
    peer = Peer(facts, Peers(), candidate.pid)
    peer.learn(facts | {"python": str(300 + candidate.minor)}, observers)
    peer.process.origin, peer.process.helper = OUTSIDE, False
    peer.process.gpu_status = "the job is read from outside, which gives stacks and NVML alone"
    return peer


async def watch_from_outside(
    candidate: Candidate,
    is_over: Callable[[], bool],
    devices: Devices,
    control: Control,
    observers: Observers,
    send: Sender,
) -> None:
    peer = _peer_of(candidate, observers)
    stacks = StackSampler(peer, (), {}, control, observers)

    def shipment(final: bool = False) -> Shipment:
        now_ns, readings = time.time_ns(), devices.attend(peer)
        own = Shipment(peer.process, readings, clock_ns=now_ns, watermark_ns=now_ns, final=final)
        return stacks.attend(peer.host.attend(replace(own, steady_ns=time.monotonic_ns())))

    with devices.reading_for(peer):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(stacks.run)
            while candidate.is_running and not is_over():
                await send.send(shipment())
                stacks.wake()
                await trio.sleep(_SHIPMENT_SECONDS)
            await stacks.finish()
            nursery.cancel_scope.cancel()
        await send.send(shipment(final=True))
