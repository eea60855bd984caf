"""The agent of one job, which lives as long as the job does."""

import contextlib
import os
import pickle
import signal
import socket
import sys
import time
from functools import partial

import trio

from ...sources.collector.peers import LOST_HOOK
from ...sources.collector.procfs import stat_fields
from ...stream.config.settings import Config
from ...stream.model.batch import Shipment
from ...stream.model.losses import NO_END, UNCOUNTED, Loss
from ...stream.runtime.pipeline import Sender
from . import plugins
from .endpoints import PrivateSockets
from .frozen import leave
from .wiring import Agent, open_session

# For processes that outlive the job, such as workers that have yet to notice.
STRAGGLER_SECONDS = 1.0
# A scheduler signals the job and us together, and the job's last seconds are worth having.
TERMINATION_SECONDS = 5.0


def serve_job(
    config: Config,
    port: socket.socket,
    sockets: PrivateSockets,
    ids: dict[str, str],
    news: int,
    job_pid: int,
    earlier_ns: tuple[int, int] | None = None,
) -> None:
    """`news` is a pipe that gives the job's status and whether the user has interrupted it.
    Before those, it may give the signal that has asked the job to end.

    `earlier_ns` is when the run began and when its last agent died, if this one replaces it.
    """
    parent_pid, job_ended = os.getppid(), trio.Event()

    async def collect(send: Sender) -> None:
        """A signal can end us while the job goes on."""
        await collectors.run(send)
        since_ns = time.time_ns() - round(STRAGGLER_SECONDS * 1e9)
        with trio.move_on_after(STRAGGLER_SECONDS):
            await job_ended.wait()
        if not job_ended.is_set():
            await send.send(
                Shipment.declaring(Loss("agent", "stopped", UNCOUNTED, since_ns, NO_END))
            )

    async def read_news() -> list[bytes]:
        await trio.lowlevel.wait_readable(news)
        return os.read(news, 128).split()

    async def await_end() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT, signal.SIGTERM})
        told = await read_news()
        if told[:1] == [b"signal"]:
            agent.control.stop_request = int(told[1]), int(told[2])
            told = told[3:] or await read_news()
        if told:
            status, is_interrupted = map(int, told)
            agent.control.reaped[job_pid] = status
            if is_interrupted:
                agent.skip_linger()
            elif status:
                agent.save_at_end = "crash"
        else:  # the parent was killed
            agent.save_at_end = "crash" if parent_pid == job_pid else None
            while _is_running(job_pid):
                await trio.sleep(0.5)
        job_ended.set()
        collectors.finish(STRAGGLER_SECONDS)

    async def remember_pauses() -> None:
        while True:
            serial = agent.control.serial
            with contextlib.suppress(OSError):
                if agent.control.paused:
                    sockets.pause_marker.touch()
                else:
                    sockets.pause_marker.unlink()
            await agent.control.wait_for_change(serial)

    with open_session(config, ids) as session:
        agent = Agent(session, port)
        collectors = agent.collectors(sockets.collectors)
        agent.serve_owner(sockets.control)
        stop = partial(collectors.finish, TERMINATION_SECONDS)
        if earlier_ns:
            agent.control.paused = sockets.pause_marker.exists()
            delivered_ns = max(agent.summary.take_over(sockets.checkpoint), earlier_ns[0])
            agent.declare_predecessor(delivered_ns, earlier_ns[1])
        save_summary = partial(
            agent.summary.keep_saving, sockets.checkpoint, sockets.progress_marker
        )
        agent.run(collect, stop, await_end, remember_pauses, save_summary)
        if not collectors.has_had_peers and not earlier_ns:
            session.observers.log(
                f"no PyTorch, CUDA or annotation was seen. If the job has some: {LOST_HOOK}"
            )
    sockets.close()


def main() -> None:
    """The agent of `kinestream.profile()`, which sends its orders, and later its news, on stdin."""
    # A scheduler sends its warnings, such as SIGUSR1, to every process of the job.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    config, port, descriptors, ids, job_pid = pickle.load(sys.stdin.buffer)
    with os.fdopen(os.dup(1), "w") as answer:
        os.dup2(2, 1)
        complaint = plugins.complaint_about(config)
        print(complaint or "ready", file=answer)
    if complaint:
        return
    serve_job(config, socket.socket(fileno=port), PrivateSockets(descriptors), ids, 0, job_pid)
    leave(0)  # a plug-in that was left behind may hold a thread


def _is_running(pid: int) -> bool:
    return stat_fields(pid)[:1] not in ([], [b"Z"])
