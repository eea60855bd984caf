"""An agent's settings, once its options have been read."""

import contextlib
import ipaddress
import os
from dataclasses import dataclass, field
from pathlib import Path

from ..model.kinds import ALL_KINDS, Kind
from .broker import Broker
from .capture_request import Request
from .values import Address

DEFAULT_PORT = 9477
DEFAULT_URL = f"http://127.0.0.1:{DEFAULT_PORT}/"
ONE_BLAS_THREAD = {"OPENBLAS_NUM_THREADS": "1"}  # or NumPy starts an idle thread for each core
STACK_HZ = 20
FILE_FORMS = ("chrome", "store")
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


@dataclass(frozen=True)
class Config:
    listen: Address | None = None  # None: the default port, or a free one if that is taken
    token: str | None = None
    trace_dir: Path = Path("kinestream-traces")
    no_trace: bool = False
    roll_seconds: float = 30.0
    roll_mb: float = 200.0
    keep_mb: float = 2048.0
    linger: float = 0.0
    trace_id: str | None = None
    group_trace_id: str | None = None
    activities: frozenset[Kind] = ALL_KINDS
    no_external_correlation: bool = False
    record_shapes: bool = False
    sink: tuple[str, ...] = ()
    source: tuple[str, ...] = ()
    observer: tuple[str, ...] = ()
    request: Request = field(default_factory=Request)  # Kineto's keys in the configuration file
    warnings: tuple[str, ...] = ()  # about that file, for the observers
    hang_seconds: float = 60.0
    slow_step_factor: float = 3.0
    max_series: int = 10_000
    history_mb: float = 96.0
    allow_host: tuple[str, ...] = ()
    allow_origin: tuple[str, ...] = ()
    job: str | None = None
    publish: Broker | None = None
    publish_summaries: bool = False
    publish_buffer_mb: float = 64.0
    subscribe: Broker | None = None
    subject: tuple[str, ...] = ()
    nats_creds: Path | None = None
    nats_ca: Path | None = None
    nats_cert: Path | None = None
    nats_key: Path | None = None
    reserve_mb: float | None = None  # None: by the size of the disk
    is_trace_dir_named: bool = False  # by the user
    budget: float | None = 1.0  # in percent; None to record every op
    paused: bool = False
    files: tuple[str, ...] = FILE_FORMS
    store_mb: float = 2048.0
    stack_hz: int = STACK_HZ
    span: tuple[str, ...] = ()  # functions for the job to mark, each as module:Class.method
    step: tuple[str, ...] = ()
    targets_dir: Path | None = None
    upload: str | None = None  # bucket/prefix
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
