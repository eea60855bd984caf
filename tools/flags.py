"""The flags and arguments that several commands share."""

import functools
from collections.abc import Callable
from typing import Any

import click

from ..stream.config.options import HUB_ONLY, OPTIONS, REPEATABLE, as_text, resolve

Command = Callable[..., int]


def options_named(*names: str) -> Callable[[Command], Command]:
    """Give a command these options, resolved into its `config` argument."""
    options = [option for option in OPTIONS if option.name in names]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_config(**arguments: Any) -> int:
            flags = {option.name: arguments.pop(option.name) for option in options}
            given = {
                name: as_text(value)
                for name, value in flags.items()
                if value not in (None, False, ())
            }
            return command(config=resolve(given, options), **arguments)

        decorated: Command = with_config
        for option in reversed(options):
            declare = click.option(
                option.flag,
                metavar=option.metavar,
                is_flag=option.metavar is None,
                multiple=option.parse in REPEATABLE,
                help=option.help,
            )
            decorated = declare(decorated)
        return decorated

    return decorate


hub_options = options_named(*(option.name for option in OPTIONS))
agent_options = options_named(*(one.name for one in OPTIONS if one.name not in HUB_ONLY))
