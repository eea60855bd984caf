import contextlib
import os

import click

from ...sources.collector.attach.attachment import Attachment
from ...sources.collector.attach.candidates import checked
from ...sources.collector.injection import job_variables
from ...stream.config.settings import Config
from ..agent.endpoints import PrivateSockets, announcement, prepare, url_of, with_usable_folders
from ..agent.wiring import Agent, open_session
from ..flags import agent_options


@click.command()
@click.argument("pid", type=click.IntRange(1))
@agent_options
def attach(config: Config, pid: int) -> int:
    """Profile a running Python job and its children, until Ctrl-C."""
    job, config = checked(pid), with_usable_folders(config)
    with contextlib.ExitStack() as stack:
        port = stack.enter_context(prepare(config))
        sockets = stack.enter_context(contextlib.closing(PrivateSockets()))
        lifelines = stack.enter_context(sockets.listen("lifelines"))
        sockets.share_with(os.stat(f"/proc/{pid}").st_uid, sockets.collectors, lifelines)
        session = stack.enter_context(open_session(config))
        agent, path = Agent(session, port), sockets.collectors.getsockname()
        variables = job_variables({}, path, config.first_mask, session.observers.warn_once)
        variables |= config.for_the_job(url_of(port)) | {"KINESTREAM_ATTACHED": "1"}
        shared = agent.collectors(sockets.collectors), agent.control, session.observers
        attachment = Attachment(job, lifelines, variables, *shared)
        agent.serve_owner(sockets.control)
        session.observers.log(announcement(port, config))
        session.observers.log(f"attaching to pid {pid}; Ctrl-C detaches, and leaves it running")
        agent.run(attachment.run, attachment.detach)
    return agent.exit_status
