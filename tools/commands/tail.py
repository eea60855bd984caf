import os
import re
import sys
from dataclasses import asdict
from typing import Any

import click

from ...sources.subscription import Subscription
from ...stream.model.activity import Activity
from ...stream.model.metadata import encode_metadata
from ..flags import token_option, url_argument

# JSON allows characters that a terminal acts on.
_NOT_PLAIN = re.compile("[^ -~]+")


def _escaped(found: re.Match[str]) -> str:
    return "\\u" + found[0].encode("utf-16-be").hex(" ", 2).replace(" ", "\\u")


def _line(values: dict[str, Any]) -> str:
    return "{" + _NOT_PLAIN.sub(_escaped, encode_metadata(values).decode()) + "}\n"


def _fields(activity: Activity) -> dict[str, Any]:
    values = {name: getattr(activity, name) for name in Activity.__slots__}
    values["kind"] = activity.kind.label
    return {name: value for name, value in values.items() if value is not None}


@click.command()
@url_argument
@click.option("--kind", "kinds", multiple=True, metavar="LIST", help="Only these kinds.")
@click.option("--pid", "pids", multiple=True, type=int, help="Only this process. Repeatable.")
@click.option("--name", metavar="PATTERN", help="Only names that match this shell pattern.")
@click.option("--history", is_flag=True, help="Begin with what the agent still holds.")
@token_option
def tail(url: str, **selection: Any) -> int:
    """Print the activities of a running agent as JSON lines."""
    try:
        with Subscription(url, **selection) as stream:
            for batch in stream:
                lines = [_line({"kind": "gap", **asdict(loss)}) for loss in batch.losses]
                lines += (
                    _line(_fields(activity) | {"rank": batch.process.rank}) for activity in batch
                )
                print("".join(lines), end="", flush=True)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        pass
    return 0
