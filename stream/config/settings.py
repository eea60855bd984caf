"""An agent's settings. Each option is declared here, and options.py reads them."""
# ruff: noqa: RUF009 (`option` returns a field)

import contextlib
import ipaddress
import os
import re
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ..model.kinds import ALL_KINDS, Kind
from .broker import Broker, parse_broker, parse_subjects
from .capture_request import Request
from .declaring import option
from .values import (
    Address,
    parse_address,
    parse_id,
    parse_integer,
    parse_kinds,
    parse_names,
    parse_number,
    parse_path,
    parse_switch,
)
from .webhook import Webhook, parse_page_url, parse_webhook

DEFAULT_PORT = 9477
DEFAULT_URL = f"http://127.0.0.1:{DEFAULT_PORT}/"
ONE_BLAS_THREAD = {"OPENBLAS_NUM_THREADS": "1"}  # or NumPy starts an idle thread for each core
STACK_HZ = 20
FILE_FORMS = ("chrome", "store")
MOST_MARKS = 12  # of each option; a collector has room for only so many facts
_HOST = r"[\w.-]+|\[[0-9a-f:.]+\]"
Names = tuple[str, ...]
EXTERNAL_CORRELATION_BIT = 1 << 16
SHAPES_BIT = 1 << 17
SAMPLED_BIT = 1 << 18
STACKS_BIT = 1 << 19


@dataclass(frozen=True)
class Collection:
    """What the collector in a job is asked to record."""

    kinds: frozenset[Kind] = ALL_KINDS
    external_correlation: bool = True
    shapes: bool = False
    backlog_mb: int = 0  # 0 for the collector's default
    is_sampled: bool = False  # its ops, under a budget
    stack_hz: int = 0
    has_first_minute: bool = False  # in which they are not sampled yet

    @property
    def samples_ops(self) -> bool:
        return self.is_sampled and Kind.CPU_OP in self.kinds

    @property
    def mask(self) -> int:
        """The form in which every choice, whoever made it, reaches the collector."""
        return (
            sum(1 << kind for kind in self.kinds)
            | EXTERNAL_CORRELATION_BIT * self.external_correlation
            | SHAPES_BIT * self.shapes
            | SAMPLED_BIT * (self.samples_ops and not self.has_first_minute)
            | STACKS_BIT * bool(self.stack_hz)
        )


PAUSED = Collection(frozenset(), external_correlation=False)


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


def _write_rate(text: str) -> float | None:
    if text.strip().lower() == "none":
        return None
    with contextlib.suppress(ValueError):
        return parse_number(text, least=0.001, most=1e6)
    raise ValueError("is neither none nor a number from 0.001 to 1,000,000")


_positive = partial(parse_number, least=0.01)
_history_mb = partial(parse_number, least=1, most=1 << 20)
_hertz = partial(parse_integer, least=0, most=1000)
_series = partial(parse_integer, least=1000, most=10**6)

# Each of these takes the help.
_switch = partial(option, False, None, parse_switch)
_file = partial(option, None, "FILE", parse_path)
_broker = partial(option, None, "URL", parse_broker)
_marked = partial(option, (), "module:Class.method", _functions)
_plugins = partial(option, (), "NAME|module:callable", parse_names)


@dataclass(frozen=True)
class Config:
    """The options, in the order of `--help`, which says in brackets what a None stands for."""

    listen: Address | None = option(
        None, "HOST:PORT", parse_address, "Where to serve. [127.0.0.1:9477, or a free port]"
    )
    token: str | None = option(
        None, "TEXT", parse_id, "Required of clients, and for any address that is not loopback."
    )
    allow_host: Names = option((), "NAME", _hosts, "Also answer to this host name, as a proxy's.")
    allow_origin: Names = option((), "URL", _origins, "Also serve pages of this origin.")
    trace_dir: Path = option(
        Path("kinestream-traces"), "DIR", parse_path, "Where trace files go. [./kinestream-traces]"
    )
    no_trace: bool = _switch("Write no rolling trace files and no store.")
    files: Names = option(
        FILE_FORMS, "LIST", _forms, "What to write there: chrome, store or both. [chrome,store]"
    )
    write_mb_per_s: float | None = option(
        2.0, "MB|none", _write_rate, "Beyond this rate, write only some steps and incidents. [2]"
    )
    store_mb: float = option(2048.0, "MB", _positive, "Keep the store within this size.")
    upload: str | None = option(
        None, "s3://BUCKET/PREFIX", _bucket, "Copy the store and the captures there."
    )
    roll_seconds: float = option(30.0, "S", _positive, "Start new files after this long.")
    roll_mb: float = option(200.0, "MB", _positive, "Start new files at this uncompressed size.")
    keep_mb: float = option(2048.0, "MB", _positive, "Delete our oldest traces beyond this total.")
    reserve_mb: float | None = option(
        None, "MB", parse_number, "Leave this much disk free. [5%, at most 10 GiB]"
    )
    history_mb: float = option(
        64.0, "MB", _history_mb, "Keep this much of the exact stream in memory."
    )
    linger: float = option(0.0, "S", parse_number, "Keep serving this long after the source ends.")
    trace_id: str | None = option(None, "ID", parse_id, "The session's trace ID. [generated]")
    group_trace_id: str | None = option(
        None, "ID", parse_id, "The ID that all ranks of the job share. [generated]"
    )
    budget: float | None = option(
        1.0,
        "PERCENT|none",
        _budget,
        "Slow the job by at most this, by sampling its ops. [every op for a minute, then 1]",
    )
    paused: bool = _switch("Collect nothing until `resume` or a capture.")
    activities: frozenset[Kind] = option(
        ALL_KINDS, "LIST", parse_kinds, "The kinds to collect, such as kernel,cpu_op. [all]"
    )
    no_external_correlation: bool = _switch("Do not link GPU work to ops.")
    record_shapes: bool = _switch("Record each op's input dims, strides and types.")
    span: Names = _marked("Record each call as a span.")
    step: Names = _marked("End a step with each call.")
    stack_hz: int = option(
        STACK_HZ, "N", _hertz, "Sample Python stacks this many times a second; 0 for never."
    )
    hang_seconds: float = option(
        60.0, "S", parse_number, "Call it a hang after this long; 0 for never."
    )
    slow_step_factor: float = option(
        3.0, "N", _factor, "Call a step slow at this many times the usual; 0 for never."
    )
    notify: Webhook | None = option(
        None, "URL", parse_webhook, "Post each incident to this webhook, such as Slack's."
    )
    notify_page: str | None = option(
        None, "URL", parse_page_url, "Where their readers reach the page. [where it listens]"
    )
    max_series: int = option(10_000, "N", _series, "Keep /metrics to about this many series.")
    targets_dir: Path | None = option(
        None, "DIR", parse_path, "Name this agent there, for Prometheus's file_sd."
    )
    job: str | None = option(
        None, "NAME", parse_id, "What the job is called on all its hosts. [from the launcher]"
    )
    publish: Broker | None = _broker("Send the stream to NATS JetStream, for a hub.")
    publish_summaries: bool = _switch("Send only steps, collectives and totals.")
    publish_buffer_mb: float = option(
        64.0, "MB", _positive, "Hold this much while the broker is away."
    )
    subscribe: Broker | None = _broker("Be a hub: show what hosts publish to this broker.")
    subject: Names = option((), "FILTER", parse_subjects, "Only these, as kinestream.JOB.HOST.")
    nats_creds: Path | None = _file("A NATS credentials file.")
    nats_ca: Path | None = _file("The authority of the broker's certificate. [the system's]")
    nats_cert: Path | None = _file("Our certificate, for a broker that asks for one.")
    nats_key: Path | None = _file("Its key, unless that file holds it.")
    sink: Names = _plugins("Also stream to this plug-in.")
    source: Names = _plugins("Also stream from this plug-in.")
    observer: Names = _plugins("Also tell this: jsonl, trace or a plug-in.")

    request: Request = field(default_factory=Request)  # Kineto's keys in the configuration file
    warnings: tuple[str, ...] = ()  # about that file, for the observers
    is_trace_dir_named: bool = False  # by the user
    is_budget_named: bool = False  # by the user, and then it holds from the start

    def writes(self, form: str) -> bool:
        return form in self.files and not self.no_trace

    @property
    def capture_dir(self) -> Path:
        """Where the capture that `request` schedules goes."""
        log_file = self.request.log_file
        return log_file.parent if log_file else self.trace_dir / "captures"

    @property
    def collection(self) -> Collection:
        links, backlog_mb = not self.no_external_correlation, self.request.backlog_mb or 0
        kinds = self.request.with_steps(self.activities)
        is_sampled = self.budget is not None
        return Collection(
            *(kinds, links, self.record_shapes, backlog_mb, is_sampled, self.stack_hz),
            has_first_minute=is_sampled and not self.is_budget_named,
        )

    def for_the_job(self, url: str | None) -> dict[str, str]:
        """Its variables: the options that it acts on itself, and how to reach its agent."""
        given = {"JOB": self.job, "SPAN": ",".join(self.span), "STEP": ",".join(self.step)}
        given |= {"URL": url, "TOKEN": self.token}
        return {f"KINESTREAM_{name}": value for name, value in given.items() if value}

    @property
    def first_mask(self) -> int:
        """What a job collects until it has heard from its agent."""
        return (PAUSED if self.paused else self.collection).mask


def url_file_of(socket_path: str | Path) -> Path:
    return Path(f"{socket_path}.url")


def url_served_with(socket_path: str | Path) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        return url_file_of(socket_path).read_text()
    return None


def default_url() -> str:
    """Inside a job, that of its agent, even if that has started after the job."""
    path = os.environ.get("KINESTREAM_AGENT_SOCKET")
    return os.environ.get("KINESTREAM_URL") or (path and url_served_with(path)) or DEFAULT_URL


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
