"""The flags and arguments that several commands share."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ..stream.config.declaring import Option
from ..stream.config.options import HUB_ONLY, JOB_ONLY, OPTIONS, as_text, resolve
from ..stream.config.selection import FIELDS, Selection
from ..stream.config.settings import default_url

Command = Callable[..., int]
Decorator = Callable[[Command], Command]
_UNSET = (None, False, ())  # what click gives for a flag that is left out
_SELECTION_FLAGS = {"start": "from", "end": "to"}


def _help_of(option: Option) -> str:
    if type(option.default) in (int, float) and not option.help.endswith("]"):
        return f"{option.help} [{option.default:g}]"
    return f"{option.help} Repeatable." if option.is_repeatable else option.help


def _gathered(
    argument: str, options: list[Option], read: Callable[[dict[str, str]], object]
) -> Decorator:
    """Give a command these flags as one argument, which `read` makes of the texts, by name."""
    keys = {option.name: option.flag[2:].replace("-", "_") for option in options}  # click's

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_argument(**arguments: Any) -> int:
            values = {name: arguments.pop(key) for name, key in keys.items()}
            given = {name: as_text(value) for name, value in values.items() if value not in _UNSET}
            return command(**{argument: read(given)}, **arguments)

        decorated: Command = with_argument
        for option in reversed(options):
            declare = click.option(
                option.flag,
                metavar=option.metavar,
                is_flag=option.metavar is None or None,  # False would make its value optional
                multiple=option.is_repeatable,
                help=_help_of(option),
            )
            decorated = declare(decorated)
        return decorated

    return decorate


def options_named(*names: str) -> Decorator:
    """Give a command these options, resolved into its `config` argument."""
    options = [option for option in OPTIONS if option.name in names]
    return _gathered("config", options, lambda given: resolve(given, options))


def selection_options(side: str = "") -> Decorator:
    """Give a command the flags that select, as its argument `selection`, or `<side>_selection`."""
    options = {}
    for name, option in FIELDS.items():
        word = _SELECTION_FLAGS.get(name, name)
        help_text = f"As --{word}, for that side alone." if side else option.help
        options[name] = option._replace(
            flag=f"--{side}-{word}" if side else f"--{word}", help=help_text
        )

    def read(given: dict[str, str]) -> Selection:
        return Selection(
            **{name: options[name].read(given[name], options[name].flag) for name in given}
        )

    return _gathered(f"{side}_selection".lstrip("_"), list(options.values()), read)


def parsed_option(
    flag: str, metavar: str, parse: Callable[[str], Any], help: str, default: int | None = None
) -> Decorator:
    """A flag of one command, whose value one of our parsers reads."""
    option = Option("", flag, metavar, parse, help, default)

    def read(_context: click.Context, _flag: click.Parameter, text: str | None) -> Any:
        return default if text is None else option.read(text, flag)

    return click.option(flag, callback=read, metavar=metavar, help=_help_of(option))


hub_options, run_options, agent_options = (
    options_named(*(option.name for option in OPTIONS if option.name not in others))
    for others in (JOB_ONLY, HUB_ONLY, HUB_ONLY + JOB_ONLY)
)


PATH = click.Path(path_type=Path, readable=False)
url_argument = click.argument("url", default=default_url)
token_option = click.option("--token", metavar="TEXT", help="The agent's token, if it has one.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
top_option = click.option(
    "--top", default=10, type=click.IntRange(1), metavar="N", help="Rows in each table. [10]"
)
