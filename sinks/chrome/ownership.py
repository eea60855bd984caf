"""Tells a trace file that is still where we put it from a user's copy of one."""

import re
import zlib
from pathlib import Path
from typing import Any

import msgspec

from .document import SIGNATURE
from .layout import PART, job_folder_name, plain_name, window_of

SUFFIX = ".pt.trace.json.gz"
_HEAD_BYTES = 1 << 16
_AUTOMATIC_CAPTURES = [("captures", reason) for reason in ("crash", "hang", "slow-step")]


def place_in(root: Path, path: Path) -> str:
    """A file's path as its header records it. It moves to and from helpers/ as it is written."""
    return (window_of(path) / path.name.removesuffix(PART)).relative_to(root).as_posix()


def own_header(root: Path, path: Path) -> dict[str, Any] | None:
    """The `kinestream` member of the file, if we wrote the file at this place in `root`."""
    try:
        with path.open("rb") as file:
            head = zlib.decompressobj(31).decompress(file.read(_HEAD_BYTES), _HEAD_BYTES)
        if not head.startswith(SIGNATURE):
            return None
        text = head.decode(errors="replace")
        member = text[len(SIGNATURE) - 1 :].partition(', "distributedInfo": ')[0]
        ours = msgspec.json.decode(member, type=dict[str, Any])
        place = place_in(root, path)
        fits = ours["path"] == place if "path" in ours else _has_our_name(ours, text, Path(place))
    except (OSError, zlib.error, ValueError, RecursionError, msgspec.DecodeError):
        return None
    return ours if fits else None


def _has_our_name(ours: dict[str, Any], header: str, place: Path) -> bool:
    """For captures and files of the first release, whose headers have no path."""
    found = re.search(r'"host_name": (".*?(?<!\\)")', header)
    host = re.escape(plain_name(msgspec.json.decode(found[1]), "host")) if found else ".+"
    name = rf"{host}-rank\d+-{re.escape(str(ours.get('pid')))}(-\d+)?{re.escape(SUFFIX)}"
    job = job_folder_name(str(ours.get("job", "")))
    is_placed = place.parts[:-2] in [(), (job,), *_AUTOMATIC_CAPTURES]
    return is_placed and bool(re.fullmatch(name, place.name))


def may_expire(root: Path, path: Path) -> bool:
    return (own_header(root, path) or {}).get("expires") is True
