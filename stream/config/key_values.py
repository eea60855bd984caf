"""Reads Kineto's KEY=VALUE files."""

import math
import re
from pathlib import Path
from typing import NamedTuple

from ..model.errors import KinestreamError, describe
from ..model.redaction import REDACTED

MAX_BYTES = 1 << 20
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_QUOTED = re.compile(r"""(["'])(.*?)\1\s*(#.*)?|“(.*?)”\s*(?:#.*)?""")


class ConfigError(KinestreamError):
    """A bad option, or a bad line in a configuration file."""

    status = 2


class Entry(NamedTuple):
    place: str  # the file and line, for messages
    key: str  # in upper case, with underscores
    value: str


def read_entries(path: Path) -> list[Entry]:
    from charset_normalizer import from_bytes  # slow to import, and most runs have no such file

    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {describe(error)}") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path} is over 1 MiB, so it is not a configuration file")
    # Judging how natural the text looks would misread a short file, so any that decodes will do.
    found = from_bytes(data, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=_ENCODINGS)
    if (text := found.best()) is None:
        raise ConfigError(f"{path} is not text, so it is not a configuration file")
    return parse_entries(str(text), str(path))


def parse_entries(text: str, name: str) -> list[Entry]:
    entries = []
    for number, whole in enumerate(re.split(r"\r\n?|\n", text.rstrip("\x1a")), 1):
        line, place = whole.strip(), f"{name}:{number}"
        if not line or line.startswith("#"):
            continue
        key, equals, value = (part.strip() for part in line.partition("="))
        key = key.removeprefix("export ").strip()
        if not equals or not re.fullmatch(r"[\w.-]+", key):
            shown = re.sub("://.*", f"://{REDACTED}", line[:60])  # it may be a webhook's
            raise ConfigError(f"{place}: expected KEY=VALUE, not {shown!r}")
        if quoted := _QUOTED.fullmatch(value):
            value = quoted[2] or quoted[4] or ""
        else:
            # No-break spaces come along when a line is pasted from a web page.
            value = re.split(r"(?:^|\s)#", value)[0].strip().replace("\xa0", " ")
        entries.append(Entry(place, key.upper().replace("-", "_"), value))
    return entries
