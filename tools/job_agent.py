"""The agent of one job, which lives as long as the job does."""

import os
import signal
import socket
from pathlib import Path

import trio

from ..sources.collectors import Collectors
from ..stream.config import Config
from .agent import Agent, open_session
from .endpoints import PrivateSockets

# For processes that outlive the job, such as workers that have yet to notice.
STRAGGLER_SECONDS = 1.0
# A scheduler signals the job and us together, and the job's last seconds are worth having.
TERMINATION_SECONDS = 5.0


def serve_job(
    config: Config,
    port: socket.socket,
    sockets: PrivateSockets,
    ids: tuple[str, str],
    news: int,
    job_pid: int,
) -> None:
    """`news` is a pipe that gives the job's status and whether the user has interrupted it."""
    collectors = Collectors(sockets.collectors)

    async def await_end() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT, signal.SIGTERM})
        await trio.lowlevel.wait_readable(news)
        if told := os.read(news, 64).split():
            if int(told[1]):
                agent.skip_linger()
        else:  # the parent was killed
            while _is_running(job_pid):
                await trio.sleep(0.5)
        collectors.finish(STRAGGLER_SECONDS)

    with open_session(config, live=True) as session:
        session.trace_id, session.group_trace_id = ids
        agent = Agent(session, port, collectors.run, lambda: collectors.finish(TERMINATION_SECONDS))
        agent.run(await_end)
        if not collectors.has_had_peers:
            session.observers.log(
                "nothing was recorded: the job used no PyTorch, CUDA or annotation"
            )
    sockets.close()


def _is_running(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] != b"Z"
    except OSError:
        return False
