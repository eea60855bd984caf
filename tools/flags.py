"""The flags and arguments that several commands share."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ..stream.config.options import (
    HUB_ONLY,
    JOB_ONLY,
    OPTIONS,
    REPEATABLE,
    Option,
    as_text,
    resolve,
)
from ..stream.config.selection import FIELDS, Selection
from ..stream.config.settings import Config, default_url

Command = Callable[..., int]
_UNSET = (None, False, ())  # what click gives for a flag that is left out


def _help_of(option: Option) -> str:
    default = getattr(Config, option.name, None)
    if type(default) in (int, float) and not option.help.endswith("]"):
        return f"{option.help} [{default:g}]"
    return f"{option.help} Repeatable." if option.parse in REPEATABLE else option.help


def options_named(*names: str) -> Callable[[Command], Command]:
    """Give a command these options, resolved into its `config` argument."""
    options = [option for option in OPTIONS if option.name in names]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_config(**arguments: Any) -> int:
            values = {option.name: arguments.pop(option.name) for option in options}
            given = {name: as_text(values[name]) for name in values if values[name] not in _UNSET}
            return command(config=resolve(given, options), **arguments)

        decorated: Command = with_config
        for option in reversed(options):
            declare = click.option(
                option.flag,
                metavar=option.metavar,
                is_flag=option.metavar is None or None,  # False would make its value optional
                multiple=option.parse in REPEATABLE,
                help=_help_of(option),
            )
            decorated = declare(decorated)
        return decorated

    return decorate


hub_options, run_options, agent_options = (
    options_named(*(option.name for option in OPTIONS if option.name not in others))
    for others in (JOB_ONLY, HUB_ONLY, HUB_ONLY + JOB_ONLY)
)


def parsed(parse: Callable[..., Any], *limits: float) -> Callable[..., Any]:
    """A click callback that reads a flag's value with one of our parsers."""
    option = Option("", "", lambda text: parse(text, *limits), "")
    return lambda _, flag, text: text if text is None else option.read(text, flag.opts[0])


PATH = click.Path(path_type=Path, readable=False)
url_argument = click.argument("url", default=default_url)
token_option = click.option("--token", metavar="TEXT", help="The agent's token, if it has one.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
top_option = click.option(
    "--top", default=10, type=click.IntRange(1), metavar="N", help="Rows in each table. [10]"
)


def selection_options(side: str = "") -> Callable[[Command], Command]:
    """Give a command the flags that select, as its argument `selection`, or `<side>_selection`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_selection(**arguments: Any) -> int:
            given = {name: arguments.pop(f"{side}_{name}_flag") for name in FIELDS}
            return command(**{f"{side}_selection".lstrip("_"): Selection(**given)}, **arguments)

        decorated: Command = with_selection
        for name, (flag, metavar, parse, help_text) in reversed(FIELDS.items()):
            declare = click.option(
                f"--{side}-{flag}" if side else f"--{flag}",
                f"{side}_{name}_flag",
                metavar=metavar,
                callback=parsed(parse),
                help=f"As --{flag}, for that side alone." if side else help_text,
            )
            decorated = declare(decorated)
        return decorated

    return decorate
