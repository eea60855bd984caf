"""Where trace files lie: DIR/[job-NAME/]WINDOW/[helpers/]FILE."""

import contextlib
import glob
import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

PART = ".part"  # after the suffix, while a file is being written
HELPERS = "helpers"
WINDOW = re.compile(r"\d{8}T\d{6}\.\d{6}Z")
JOB_PREFIX = "job-"


def plain_name(text: str, otherwise: str) -> str:
    return re.sub(r"[^\w.-]", "_", text, flags=re.ASCII).lstrip(".-")[:64] or otherwise


def job_folder_name(job: str) -> str:
    return JOB_PREFIX + plain_name(job, "default")


def folder_name(start_ns: int) -> str:
    start = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=start_ns // 1000)
    return start.strftime("%Y%m%dT%H%M%S.%fZ")


def window_of(path: Path) -> Path:
    return path.parent.parent if path.parent.name == HELPERS else path.parent


def _matches(folder: Path, pattern: str) -> list[Path]:
    """Unlike Path.glob, this does not raise when another agent removes a folder meanwhile."""
    found = (folder / name for name in glob.glob(pattern, root_dir=folder))
    return [path for path in found if not path.is_symlink()]


def window_files(root: Path, suffix: str, of_captures: bool = False) -> Iterator[Path]:
    """The plain files that are named and placed as our rolling files or automatic captures are."""
    rolling = [root, *_matches(root, f"{JOB_PREFIX}*")]
    for parent in _matches(root / "captures", "*") if of_captures else rolling:
        for window in _matches(parent, "*"):
            if WINDOW.fullmatch(window.name):
                for place in (window, *_matches(window, HELPERS)):
                    yield from _matches(place, f"*-rank*{suffix}")


def remove(path: Path) -> None:
    """Delete a file, and its window's folders if that empties them."""
    path.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        path.parent.rmdir()
        if (window := window_of(path)) != path.parent:
            window.rmdir()
        if window.parent.name.startswith(JOB_PREFIX):
            window.parent.rmdir()
