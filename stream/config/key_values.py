"""Reads Kineto's KEY=VALUE files."""

import re
from pathlib import Path
from typing import NamedTuple

from ..model.errors import KinestreamError, describe

MAX_BYTES = 1 << 20
# Among all the encodings that there are, a short file would be misread.
_ENCODINGS = "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"
_QUOTED = re.compile(r"""(["'])(.*?)\1\s*(#.*)?|“(.*?)”\s*(?:#.*)?""")


class ConfigError(KinestreamError):
    """A bad option, or a bad line in a configuration file."""

    status = 2


class Entry(NamedTuple):
    place: str  # the file and line, for messages
    key: str  # in upper case, with underscores
    value: str


def read_entries(path: Path) -> list[Entry]:
    import chardet  # slow to import, and most runs have no such file

    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {describe(error)}") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path} is over 1 MiB, so it is not a configuration file")
    # A Ctrl-Z, with which DOS ends a file, would make it look binary.
    found = chardet.detect(data.rstrip(b"\x1a"), max_bytes=MAX_BYTES, include_encodings=_ENCODINGS)
    if (encoding := found["encoding"]) is None:
        raise ConfigError(f"{path} is not text, so it is not a configuration file")
    return parse_entries(data.decode(encoding, "replace"), str(path))


def parse_entries(text: str, name: str) -> list[Entry]:
    entries = []
    for number, whole in enumerate(re.split(r"\r\n?|\n", text.rstrip("\x1a")), 1):
        line, place = whole.strip(), f"{name}:{number}"
        if not line or line.startswith("#"):
            continue
        key, equals, value = (part.strip() for part in line.partition("="))
        key = key.removeprefix("export ").strip()
        if not equals or not re.fullmatch(r"[\w.-]+", key):
            raise ConfigError(f"{place}: expected KEY=VALUE, not {line[:60]!r}")
        if quoted := _QUOTED.fullmatch(value):
            value = quoted[2] or quoted[4] or ""
        else:
            # No-break spaces come along when a line is pasted from a web page.
            value = re.split(r"(?:^|\s)#", value)[0].strip().replace("\xa0", " ")
        entries.append(Entry(place, key.upper().replace("-", "_"), value))
    return entries
