"""The options of an agent, read from flags, the environment and a file."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from .broker import parse_broker, parse_subjects
from .capture_request import parse_request
from .key_values import ConfigError, Entry, read_entries
from .settings import FILE_FORMS, Config, is_loopback
from .values import (
    parse_address,
    parse_id,
    parse_integer,
    parse_kinds,
    parse_names,
    parse_number,
    parse_switch,
)

MOST_MARKS = 12  # of each option; a collector has room for only so many facts
_HOST = r"[\w.-]+|\[[0-9a-f:.]+\]"


def _hosts(text: str) -> tuple[str, ...]:
    found = [re.fullmatch(rf"({_HOST})(:[0-9]+)?", name) for name in parse_names(text.lower())]
    if not all(found):
        raise ValueError("is not a host name, such as gpu.example.com")
    return tuple(match[1].strip("[]") for match in found if match)


def _origins(text: str) -> tuple[str, ...]:
    urls = [url.removesuffix("/") for url in parse_names(text.lower())]
    if not all(re.fullmatch(rf"https?://({_HOST})(:[0-9]+)?", url) for url in urls):
        raise ValueError("is not an origin, such as https://grafana.example.com")
    # A browser leaves the usual port out.
    return tuple(url.removesuffix(":443" if url.startswith("https") else ":80") for url in urls)


def _functions(text: str) -> tuple[str, ...]:
    names = parse_names(text)
    for module, _, path in (name.partition(":") for name in names):
        if not all(part.isidentifier() for part in f"{module}.{path}".split(".")):
            raise ValueError("is not module:function or module:Class.method")
    if len(names) > MOST_MARKS or len(",".join(names).encode()) > 1000:
        raise ValueError(f"is over {MOST_MARKS} functions or 1,000 bytes")
    return names


REPEATABLE = (parse_names, _functions, _hosts, _origins, parse_subjects)
_SECRET = ("token", "publish", "subscribe", "upload")


def _path(text: str) -> Path:
    if not text or "\0" in text:
        raise ValueError("is not a path")
    return Path(os.path.expanduser(text))


def _bucket(text: str) -> str:
    found = re.fullmatch(r"s3://([a-z0-9][a-z0-9.-]+)((?:/[^/?\0]+)*)/?", text)
    if not found or {".", ".."} & set(found[2].split("/")):
        raise ValueError("is not s3://bucket or s3://bucket/prefix; credentials go in AWS_*")
    return found[1] + found[2]


def _forms(text: str) -> tuple[str, ...]:
    if not (forms := parse_names(text.lower())) or set(forms) - set(FILE_FORMS):
        raise ValueError("is not chrome, store or chrome,store; for neither, use --no-trace")
    return forms


def _factor(text: str) -> float:
    if 0 < (factor := parse_number(text)) <= 1:
        raise ValueError("is neither above 1 nor 0")
    return factor


def _budget(text: str) -> float | None:
    if text.strip().lower() == "none":
        return None
    with contextlib.suppress(ValueError):
        if percent := parse_number(text.strip().removesuffix("%"), most=100):
            return percent
    raise ValueError("is neither none nor a number above 0 and up to 100")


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
            shown = "the value" if self.name in _SECRET else repr(text[:80])
            raise ConfigError(f"{origin}: {shown} {error}") from None


_positive = partial(parse_number, least=0.01)
_history_mb = partial(parse_number, least=1, most=1 << 20)
_hertz = partial(parse_integer, least=0, most=1000)
_series = partial(parse_integer, least=1000, most=10**6)
OPTIONS = (
    Option(
        "listen", "HOST:PORT", parse_address, "Where to serve. [127.0.0.1:9477, or a free port]"
    ),
    Option(
        "token", "TEXT", parse_id, "Required of clients, and for any address that is not loopback."
    ),
    Option("allow_host", "NAME", _hosts, "Also answer to this host name, as a proxy's."),
    Option("allow_origin", "URL", _origins, "Also serve pages of this origin."),
    Option("trace_dir", "DIR", _path, "Where trace files go. [./kinestream-traces]"),
    Option("no_trace", None, parse_switch, "Write no rolling trace files and no store."),
    Option("files", "LIST", _forms, "What to write there: chrome, store or both. [chrome,store]"),
    Option("store_mb", "MB", _positive, "Keep the store within this size."),
    Option("upload", "s3://BUCKET/PREFIX", _bucket, "Copy the store and the captures there."),
    Option("roll_seconds", "S", _positive, "Start new files after this long."),
    Option("roll_mb", "MB", _positive, "Start new files at this uncompressed size."),
    Option("keep_mb", "MB", _positive, "Delete our oldest traces beyond this total."),
    Option("reserve_mb", "MB", parse_number, "Leave this much disk free. [5%, at most 10 GiB]"),
    Option("history_mb", "MB", _history_mb, "Keep this much of the exact stream in memory."),
    Option("linger", "S", parse_number, "Keep serving this long after the source ends."),
    Option("trace_id", "ID", parse_id, "The session's trace ID. [generated]"),
    Option("group_trace_id", "ID", parse_id, "The ID that all ranks of the job share. [generated]"),
    Option(
        "budget",
        "PERCENT|none",
        _budget,
        "Slow the job by at most this, by sampling its ops. [every op for a minute, then 1]",
    ),
    Option("paused", None, parse_switch, "Collect nothing until `resume` or a capture."),
    Option("activities", "LIST", parse_kinds, "The kinds to collect, such as kernel,cpu_op. [all]"),
    Option("no_external_correlation", None, parse_switch, "Do not link GPU work to ops."),
    Option("record_shapes", None, parse_switch, "Record each op's input dims, strides and types."),
    Option("span", "module:Class.method", _functions, "Record each call as a span."),
    Option("step", "module:Class.method", _functions, "End a step with each call."),
    Option("stack_hz", "N", _hertz, "Sample Python stacks this many times a second; 0 for never."),
    Option("hang_seconds", "S", parse_number, "Call it a hang after this long; 0 for never."),
    Option(
        "slow_step_factor",
        "N",
        _factor,
        "Call a step slow at this many times the usual; 0 for never.",
    ),
    Option("max_series", "N", _series, "Keep /metrics to about this many series."),
    Option("targets_dir", "DIR", _path, "Name this agent there, for Prometheus's file_sd."),
    Option("job", "NAME", parse_id, "What the job is called on all its hosts. [from the launcher]"),
    Option("publish", "URL", parse_broker, "Send the stream to NATS JetStream, for a hub."),
    Option("publish_summaries", None, parse_switch, "Send only steps, collectives and totals."),
    Option("publish_buffer_mb", "MB", _positive, "Hold this much while the broker is away."),
    Option("subscribe", "URL", parse_broker, "Be a hub: show what hosts publish to this broker."),
    Option("subject", "FILTER", parse_subjects, "Only these, as kinestream.JOB.HOST."),
    Option("nats_creds", "FILE", _path, "A NATS credentials file."),
    Option("nats_ca", "FILE", _path, "The authority of the broker's certificate. [the system's]"),
    Option("nats_cert", "FILE", _path, "Our certificate, for a broker that asks for one."),
    Option("nats_key", "FILE", _path, "Its key, unless that file holds it."),
    Option("sink", "NAME|module:callable", parse_names, "Also stream to this plug-in."),
    Option("source", "NAME|module:callable", parse_names, "Also stream from this plug-in."),
    Option(
        "observer",
        "NAME|module:callable",
        parse_names,
        "Also tell this: jsonl, trace or a plug-in.",
    ),
    Option("config", "FILE", _path, "KEY=VALUE lines: Kineto's keys, and these options."),
)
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
            if option.parse in REPEATABLE:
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
