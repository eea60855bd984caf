"""An on-demand capture, as Kineto's configuration keys describe it."""

import difflib
import os
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..model.kinds import KIND_BY_LABEL, Kind
from .key_values import ConfigError, Entry
from .values import parse_id, parse_integer, parse_kinds, parse_names, parse_number, parse_switch

DEFAULT_SECONDS = 0.5  # Kineto's
LONGEST_SECONDS = 7 * 86400
_MOST_LATE_SECONDS = 10
_LINKS = "external_correlation"  # a switch of its own here


@dataclass(frozen=True)
class Request:
    """None leaves a thing as it stands."""

    activities: frozenset[Kind] | None = None
    record_shapes: bool | None = None
    no_external_correlation: bool | None = None
    backlog_mb: int | None = None
    trace_id: str | None = None
    group_trace_id: str | None = None
    log_file: Path | None = None
    seconds: float | None = None
    iterations: int | None = None
    warmup_seconds: float | None = None
    start_ns: int | None = None
    start_iteration: int | None = None

    @property
    def counts_steps(self) -> bool:
        return self.iterations is not None or self.start_iteration is not None

    def with_steps(self, kinds: frozenset[Kind]) -> frozenset[Kind]:
        """These kinds, and the one that steps are told by, if steps are to be counted."""
        return kinds | {Kind.USER_ANNOTATION} if self.counts_steps else kinds

    def lateness_s(self, now_ns: int) -> float:
        """How long ago the window should have begun. Raises if that is too long, as Kineto does."""
        late_s = 0 if self.start_ns is None else max(now_ns - self.start_ns, 0) / 1e9
        if late_s > _MOST_LATE_SECONDS:
            raise ConfigError(f"PROFILE_START_TIME was {late_s:,.0f} s ago")
        return late_s

    @property
    def has_window(self) -> bool:
        timing = self.seconds, self.warmup_seconds, self.start_ns
        return self.counts_steps or any(value is not None for value in timing)

    @property
    def changes_job(self) -> bool:
        changes = self.activities, self.record_shapes, self.no_external_correlation, self.backlog_mb
        return any(value is not None for value in changes)


def _start_ns(text: str) -> int | None:
    milliseconds = parse_integer(text, 0, 4 * 10**12)
    if 0 < milliseconds < 10**12:
        raise ValueError("is not a time in milliseconds since 1970")
    return milliseconds * 10**6 or None


def _log_file(text: str) -> Path:
    path = text.removeprefix("file://")
    if "://" in path or "\0" in path or not os.path.basename(path):
        raise ValueError("is not the path of a local file")
    return Path(os.path.expanduser(path))


def parse_seconds(text: str, least: float = 0.001) -> float:
    return parse_number(text, least, LONGEST_SECONDS)


def _milliseconds(text: str) -> float:
    return parse_integer(text, 1, LONGEST_SECONDS * 1000) / 1000


def _start_iteration(text: str) -> int | None:
    number = parse_integer(text, -1, 10**15)  # 0 for the next step
    return None if number < 0 else number


_KEYS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "ACTIVITY_TYPES": ("activities", parse_kinds),
    "ACTIVITIES_DURATION_SECS": ("seconds", parse_seconds),
    "ACTIVITIES_DURATION_MSECS": ("seconds", _milliseconds),
    "ACTIVITIES_ITERATIONS": ("iterations", lambda text: parse_integer(text, 0, 10**9) or None),
    "ACTIVITIES_WARMUP_PERIOD_SECS": ("warmup_seconds", lambda text: parse_seconds(text, least=0)),
    "PROFILE_START_TIME": ("start_ns", _start_ns),
    "PROFILE_START_ITERATION": ("start_iteration", _start_iteration),
    "ACTIVITIES_LOG_FILE": ("log_file", _log_file),
    "ACTIVITIES_MAX_GPU_BUFFER_SIZE_MB": ("backlog_mb", lambda text: parse_integer(text, 1, 65536)),
    "PROFILE_REPORT_INPUT_SHAPES": ("record_shapes", parse_switch),
    "REQUEST_TRACE_ID": ("trace_id", parse_id),
    "REQUEST_GROUP_TRACE_ID": ("group_trace_id", parse_id),
    "ACTIVITIES_DISABLE_EXTERNAL_CORRELATION": ("no_external_correlation", parse_switch),
}
_TEXT_FIELDS = ("log_file", "trace_id", "group_trace_id")


def _is_foreign(label: str) -> bool:
    """Kineto gains types faster than we could list them. What is close to one of ours is a slip."""
    is_ours = label == _LINKS or difflib.get_close_matches(label[:64], KIND_BY_LABEL, 1, 0.8)
    return not is_ours or label.startswith(("mtia_", "xpu_", "hpu_", "glow_"))


def _our_types(entry: Entry, value: str, warn: Callable[[str], None]) -> str:
    labels = parse_names(value.lower().replace("cpu_instant_event", Kind.INSTANT.label))
    if foreign := [*filter(_is_foreign, labels)]:
        warn(f"{entry.place}: kinestream does not collect {', '.join(foreign)[:200]}")
    return ",".join(label for label in labels if label not in foreign)


def parse_request(
    entries: Iterable[Entry], warn: Callable[[str], None], other_keys: Collection[str] = ()
) -> Request:
    """Warns by name of each key that is neither supported nor among `other_keys`."""
    values: dict[str, Any] = {}
    for entry in entries:
        if entry.key not in _KEYS:
            if entry.key not in other_keys:
                close = difflib.get_close_matches(entry.key[:64], [*_KEYS, *other_keys], 1, 0.9)
                hint = f"; did you mean {close[0]}?" if close else ""
                warn(f"{entry.place}: {entry.key} is not supported, and is ignored{hint}")
            continue
        field, parse = _KEYS[entry.key]
        value = entry.value if field in _TEXT_FIELDS else entry.value.partition("#")[0].strip()
        if not value and field in (*_TEXT_FIELDS, "activities"):
            continue  # Kineto's tools write these keys even when they have nothing to say
        if field in values:
            warn(f"{entry.place}: {entry.key} replaces an earlier line")
        ours = _our_types(entry, value, warn) if field == "activities" else value
        try:
            values[field] = parse(ours) if ours or field != "activities" else None
        except ValueError as error:
            raise ConfigError(f"{entry.place}: {entry.key}: {value[:80]!r} {error}") from None
    return Request(**values)
