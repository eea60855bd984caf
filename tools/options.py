"""The options of every command that hosts an agent."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from ..stream.config import (
    Config,
    is_loopback,
    parse_address,
    parse_kinds,
    parse_number,
    parse_switch,
)
from ..stream.errors import KinestreamError


class UsageError(KinestreamError):
    """A bad option."""


def _text(text: str) -> str:
    if not 0 < len(text) <= 256:
        raise ValueError("must have from 1 to 256 characters")
    return text


def _folder(text: str) -> Path:
    if not text or "\0" in text:
        raise ValueError("is not a path")
    return Path(os.path.expanduser(text))


@dataclass(frozen=True)
class Option:
    name: str
    metavar: str | None  # None for a switch
    parse: Callable[[str], Any]
    help: str

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def variable(self) -> str:
        return "KINESTREAM_" + self.name.upper()

    def read(self, text: str, origin: str) -> Any:
        try:
            return self.parse(text)
        except ValueError as error:
            shown = "the value" if self.name == "token" else repr(text[:80])
            raise UsageError(f"{origin}: {shown} {error}") from None


_positive = functools.partial(parse_number, least=0.01)
OPTIONS = (
    Option(
        "listen", "HOST:PORT", parse_address, "Where to serve. [127.0.0.1:9477, or a free port]"
    ),
    Option(
        "token", "TEXT", _text, "Required of clients, and for any address that is not loopback."
    ),
    Option("trace_dir", "DIR", _folder, "Where trace files go. [./kinestream-traces]"),
    Option("no_trace", None, parse_switch, "Write no rolling trace files."),
    Option("roll_seconds", "S", _positive, "Start new files after this long. [30]"),
    Option("roll_mb", "MB", _positive, "Start new files at this uncompressed size. [200]"),
    Option("keep_mb", "MB", _positive, "Delete our oldest files beyond this total. [2048]"),
    Option("linger", "S", parse_number, "Keep serving this long after the source ends. [0]"),
    Option("trace_id", "ID", _text, "The session's trace ID. [generated]"),
    Option("group_trace_id", "ID", _text, "The ID that all ranks of the job share. [generated]"),
    Option("activities", "LIST", parse_kinds, "The kinds to collect, such as kernel,cpu_op. [all]"),
    Option("no_external_correlation", None, parse_switch, "Do not link GPU work to ops."),
    Option("record_shapes", None, parse_switch, "Record each op's input dims, strides and types."),
)


def resolve(flags: dict[str, Any]) -> Config:
    """Flags win, then the environment."""
    values = {}
    for option in OPTIONS:
        if (given := flags.get(option.name)) not in (None, False):
            values[option.name] = option.read(str(given), option.flag)
        elif text := os.environ.get(option.variable):
            values[option.name] = option.read(text, option.variable)
    config = Config(**values)
    if config.listen and not is_loopback(config.listen.host) and config.token is None:
        raise UsageError(f"listening on {config.listen.host}, which is not loopback, needs --token")
    return config


def agent_options(command: Callable[..., int]) -> Callable[..., int]:
    """Give a command the agent's options, resolved into its `config` argument."""

    @functools.wraps(command)
    def with_config(**arguments: Any) -> int:
        flags = {option.name: arguments.pop(option.name) for option in OPTIONS}
        return command(config=resolve(flags), **arguments)

    decorated: Callable[..., int] = with_config
    for option in reversed(OPTIONS):
        is_flag = option.metavar is None
        decorated = click.option(
            option.flag, metavar=option.metavar, is_flag=is_flag, help=option.help
        )(decorated)
    return decorated
