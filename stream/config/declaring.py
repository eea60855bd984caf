"""A field of a dataclass that users can set is declared once, with how it is read and shown."""

from collections.abc import Callable
from dataclasses import field, fields
from typing import Any, NamedTuple

from .key_values import ConfigError

_SECRET = ("token", "publish", "subscribe", "upload", "notify", "notify_page")


class Option(NamedTuple):
    name: str
    flag: str
    metavar: str | None  # None for a switch
    parse: Callable[[str], Any]
    help: str
    default: object = None

    @property
    def variable(self) -> str:
        return "KINESTREAM_" + self.name.upper()

    @property
    def is_repeatable(self) -> bool:
        return self.default == ()

    def read(self, text: str, origin: str) -> Any:
        try:
            return self.parse(text)
        except ValueError as error:
            shown = "the value" if self.name in _SECRET else repr(text[:80])
            raise ConfigError(f"{origin}: {shown} {error}") from None


def option(default: object, metavar: str | None, parse: Callable[[str], Any], help: str) -> Any:
    """A field that is an option. With the default `()`, it can be given several times."""
    return field(default=default, metadata={"metavar": metavar, "parse": parse, "help": help})


def options_of(record: type) -> list[Option]:
    return [
        Option(own.name, "--" + own.name.replace("_", "-"), default=own.default, **own.metadata)
        for own in fields(record)
        if own.metadata
    ]
