"""The options of an agent, read from flags, the environment and a file."""

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from .capture_request import parse_request
from .declaring import Option, options_of
from .key_values import ConfigError, Entry, read_entries
from .settings import Config, is_loopback
from .values import parse_path

_FILE_HELP = "KEY=VALUE lines: Kineto's keys, and these options."
OPTIONS = (*options_of(Config), Option("config", "--config", "FILE", parse_path, _FILE_HELP))
_BY_KEY = {key: option for option in OPTIONS[:-1] for key in (option.name.upper(), option.variable)}
HUB_ONLY, JOB_ONLY = ("subscribe", "subject"), ("span", "step")
# What Kineto's keys mean for an agent: fields that a Request and a Config both have.
_STANDING = ("activities", "record_shapes", "no_external_correlation", "trace_id", "group_trace_id")


def _from_file(entries: list[Entry]) -> dict[str, Any]:
    warnings: list[str] = []
    request = parse_request(entries, warnings.append, _BY_KEY)
    values = {name: value for name in _STANDING if (value := getattr(request, name)) is not None}
    if request.log_file and not request.has_window:
        values["trace_dir"] = request.log_file.parent
    for entry in entries:
        if option := _BY_KEY.get(entry.key):
            value = option.read(entry.value, f"{entry.place}: {entry.key}")
            if option.is_repeatable:
                value = values.get(option.name, ()) + value
            values[option.name] = value
    return values | {"request": request, "warnings": tuple(warnings)}


def resolve(flags: dict[str, str], options: Iterable[Option] = OPTIONS) -> Config:
    """Flags win, then the environment, then the configuration file."""
    values = {}
    for option in options:
        if option.name in flags:
            values[option.name] = option.read(flags[option.name], option.flag)
        elif text := os.environ.get(option.variable):
            values[option.name] = option.read(text, option.variable)
    if path := values.pop("config", None):
        values = _from_file(read_entries(path)) | values
    config = Config(
        **values, is_trace_dir_named="trace_dir" in values, is_budget_named="budget" in values
    )
    if config.publish_summaries and not config.publish:
        raise ConfigError("--publish-summaries needs --publish")
    if config.publish and config.subscribe:
        raise ConfigError("a hub cannot also --publish; it shows the jobs that attach to it anyway")
    if config.upload and not config.writes("store"):
        raise ConfigError("--upload copies the store, which --no-trace or --files has turned off")
    if config.subject and not config.subscribe:
        raise ConfigError("--subject needs --subscribe")
    if config.listen and not is_loopback(config.listen.host) and config.token is None:
        raise ConfigError(
            f"listening on {config.listen.host}, which is not loopback, needs --token"
        )
    return config


def as_text(value: object) -> str:
    if isinstance(value, Iterable) and not isinstance(value, str):
        return ",".join(getattr(item, "label", None) or str(item) for item in value)
    return str(value)


def resolve_keywords(keywords: dict[str, Any]) -> Config:
    if unknown := keywords.keys() - ({option.name for option in OPTIONS} - {*HUB_ONLY}):
        raise TypeError(f"{min(unknown)!r} is not an option of the agent")
    given = {name: as_text(value) for name, value in keywords.items() if value is not None}
    config = resolve(given)
    # None leaves any option to the environment and the file. If they name no budget, there is none.
    if "budget" in keywords and not config.is_budget_named:
        return replace(config, budget=None)
    return config
