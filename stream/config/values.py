"""Reads the values of options. Each parser raises ValueError with the end of a sentence."""

import difflib
import math
import os
import re
from pathlib import Path
from typing import NamedTuple

from ..model.kinds import KIND_BY_LABEL, Kind


class Address(NamedTuple):
    host: str
    port: int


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


def parse_names(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(re.findall(r"[^\s,]+", text)))


def parse_kinds(text: str) -> frozenset[Kind]:
    # For us, external correlation is a switch and no kind.
    labels = [label for label in parse_names(text.lower()) if label != "external_correlation"]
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


def parse_integer(text: str, least: int, most: int) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,20}", text) or not least <= int(text) <= most:
        raise ValueError(f"is not a whole number from {least:,} to {most:,}")
    return int(text)


def parse_id(text: str) -> str:
    if not 0 < len(text) <= 256 or not isinstance(text, str):
        raise ValueError("must have from 1 to 256 characters")
    return text


def parse_path(text: str) -> Path:
    if not text or "\0" in text:
        raise ValueError("is not a path")
    return Path(os.path.expanduser(text))
