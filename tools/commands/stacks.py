from collections.abc import Iterator

import click
import msgspec
from rich.text import Text

from ...stream.model.errors import KinestreamError
from ...stream.model.text import duration_text
from ...stream.results.encoding import json_text
from ...stream.results.stacks import Stacks
from .. import terminal
from ..client.remote import fetch
from ..flags import json_option, token_option, url_argument

_STALE_NS = 10 * 10**9


@click.command()
@url_argument
@click.option(
    "--frames", default=12, type=click.IntRange(1), metavar="N", help="Frames of each thread. [12]"
)
@json_option
@token_option
def stacks(url: str, frames: int, as_json: bool, token: str | None) -> int:
    """Print what every rank is doing now. Ranks that do the same are grouped."""
    answer = fetch(url, "stacks", token)
    if as_json:
        print(json_text(answer))
        return 0
    document = msgspec.convert(answer, Stacks)
    if not any(job.groups for job in document.jobs):
        raise KinestreamError(
            "the agent has no stacks: no Python job is running, it is paused, or --stack-hz is 0"
        )
    console = terminal.open_console()
    for line in _lines(document, frames):
        console.print(line, soft_wrap=True)
    return 0


def _lines(document: Stacks, frames: int) -> Iterator[Text]:
    for job in document.jobs:
        if len(document.jobs) > 1:
            yield terminal.line(f"job {job.job or 'with no name'}", "bold underline")
        yield from terminal.stack_lines(job.groups, frames)
        if missing := job.ranks_without_stacks:
            yield terminal.line(f"no stacks from rank {', '.join(map(str, missing))}")
        for group in job.groups:
            if (age_ns := document.time_ns - group.threads[0].seen_ns) > _STALE_NS:
                text = f"the stack of rank {group.ranks[0]} is {duration_text(age_ns)} old"
                yield terminal.line(text, "yellow")
