"""An agent's options. Light to import, since `run` reads them before it starts the job."""

import difflib
import ipaddress
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from .kinds import ALL_KINDS, KIND_BY_LABEL, Kind

DEFAULT_PORT = 9477
EXTERNAL_CORRELATION_BIT = 1 << 16
SHAPES_BIT = 1 << 17


class Address(NamedTuple):
    host: str
    port: int


@dataclass(frozen=True)
class Collection:
    """What the collector in a job is asked to record."""

    kinds: frozenset[Kind] = ALL_KINDS
    external_correlation: bool = True
    shapes: bool = False
    backlog_mb: int = 0  # 0 for the collector's default

    @property
    def mask(self) -> int:
        """The form in which every choice, whoever made it, reaches the collector."""
        return (
            sum(1 << kind for kind in self.kinds)
            | EXTERNAL_CORRELATION_BIT * self.external_correlation
            | SHAPES_BIT * self.shapes
        )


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

    @property
    def collection(self) -> Collection:
        return Collection(self.activities, not self.no_external_correlation, self.record_shapes)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


# Each parser raises ValueError with the end of a sentence that begins with the value.


def parse_address(text: str) -> Address:
    found = re.fullmatch(r"(?:\[(.+)\]:|([^:]+):)?([0-9]{1,5})", text.strip())
    if not found or int(found[3]) > 65535:
        raise ValueError("is not HOST:PORT, such as 127.0.0.1:9477")
    return Address(found[1] or found[2] or "127.0.0.1", int(found[3]))


def parse_number(text: str, least: float = 0.0, most: float = 1e9) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not least <= number <= most:
        raise ValueError(f"is not a number from {least:g} to {most:,.0f}")
    return number


def parse_kinds(text: str) -> frozenset[Kind]:
    labels = [label for label in re.split(r"[\s,]+", text.lower()) if label]
    if not labels:
        raise ValueError("names no kind of activity")
    for label in labels:
        if label not in KIND_BY_LABEL:
            close = difflib.get_close_matches(label, KIND_BY_LABEL, 1)
            hint = f"did you mean {close[0]}?" if close else f"use {', '.join(KIND_BY_LABEL)}"
            raise ValueError(f"has the unknown kind {label!r}; {hint}")
    return frozenset(KIND_BY_LABEL[label] for label in labels)


def parse_switch(text: str) -> bool:
    if text.lower() in ("1", "true", "t", "yes", "y", "on"):
        return True
    if text.lower() in ("0", "false", "f", "no", "n", "off"):
        return False
    raise ValueError("is not true or false")
