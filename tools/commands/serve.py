import contextlib
from functools import partial
from pathlib import Path

import click
import trio

from ...sources.collector.backlog import allow_many_files
from ...stream.config.settings import Config
from ...stream.runtime.pipeline import Sender
from ..agent.endpoints import (
    PrivateSockets,
    announcement,
    control_beside,
    default_socket,
    open_job_socket,
    prepare,
    url_of,
    with_usable_folders,
)
from ..agent.socket_stamp import keep_stamping, period_left_at
from ..agent.wiring import Agent, open_session
from ..flags import hub_options

_GRACE_SECONDS = 0.3  # for a shipment that is on its way; the jobs then wait for the next agent


@click.command()
@click.option(
    "--socket",
    "path",
    type=Path,
    envvar="KINESTREAM_SOCKET",
    metavar="PATH",
    help="Where jobs attach. [$XDG_RUNTIME_DIR/kinestream.sock; none for a hub]",
)
@hub_options
def serve(config: Config, path: Path | None) -> int:
    """Run an agent that jobs join and leave, or with --subscribe a hub for many hosts."""
    allow_many_files()  # a hub has trace files open for each process
    config = with_usable_folders(config)
    with contextlib.ExitStack() as stack:
        port = stack.enter_context(prepare(config))
        listener = subscriber = predecessor = control = None
        if path or not config.subscribe:
            path = path or default_socket()
            predecessor = period_left_at(path)
            listener = stack.enter_context(open_job_socket(path))
            control = stack.enter_context(control_beside(path, url_of(port)))
        control = control or stack.enter_context(contextlib.closing(PrivateSockets())).control
        session = stack.enter_context(open_session(config))
        agent = Agent(session, port, by_job=True)
        status = agent.status
        if predecessor:
            agent.declare_predecessor(*predecessor)
        collectors = listener and agent.collectors(listener)
        session.observers.log(announcement(port, config))
        if path:
            session.observers.log(f"jobs join with: kinestream run --attach {path} -- COMMAND")
        if config.subscribe:
            from ...sources.nats.subscriber import Subscriber

            subscriber = hub = Subscriber(config, status.ledger, status.outlets, session.observers)
            agent.is_catching_up = lambda: hub.is_catching_up
            session.observers.log(f"showing what hosts publish to {config.subscribe}")

        async def source(send: Sender) -> None:
            async with trio.open_nursery() as nursery:
                if collectors:
                    nursery.start_soon(collectors.run, send)
                if subscriber:
                    nursery.start_soon(subscriber.run, send)

        def stop() -> None:
            if collectors:
                collectors.hands_over = True
                collectors.finish(_GRACE_SECONDS)
            if subscriber:
                subscriber.finish()

        agent.serve_owner(control)
        tasks = [partial(keep_stamping, path, lambda: status.all_delivered_ns)] if path else []
        agent.run(source, stop, *tasks)
        if subscriber and agent.has_drained:
            subscriber.save()
    return agent.exit_status
