"""Keeps a replay from writing into what it reads, or deleting from it."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from ...sinks.chrome.layout import JOB_PREFIX, WINDOW
from ...stream.config.capture_request import Request
from ...stream.config.settings import Config


def _is_in_our_layout(file: Path, folder: Path) -> bool:
    """Whether the file lies where an agent that writes in `folder` adds or deletes files."""
    top, *rest = file.relative_to(folder).parts if file.is_relative_to(folder) else ("",)
    return bool(rest and (WINDOW.fullmatch(top) or top.startswith(JOB_PREFIX) or top == "captures"))


def sparing_inputs(config: Config, paths: Iterable[Path], files: Iterable[Path]) -> Config:
    """Turn off each output that would touch the `paths` that the user named, or their `files`."""
    named, found = [path.resolve() for path in paths], [file.resolve() for file in files]

    def is_input(folder: Path) -> bool:
        folder = folder.resolve()
        is_inside = any(folder.is_relative_to(path) for path in named)
        return is_inside or any(_is_in_our_layout(file, folder) for file in found)

    def warned(what: str, folder: Path, fix: str) -> tuple[str, ...]:
        text = f"writing no {what}, because {folder} overlaps the input; name another {fix}"
        return (*config.warnings, text)

    if is_input(config.trace_dir) and (not config.no_trace or "jsonl" in config.observer):
        warnings = warned("files", config.trace_dir, "folder with --trace-dir")
        observers = tuple(name for name in config.observer if name != "jsonl")
        config = replace(config, no_trace=True, observer=observers, warnings=warnings)
    request, folder = config.request, config.capture_dir
    stem = request.log_file.name.partition(".json")[0] if request.log_file else None
    may_replace = any(
        file.parent == folder.resolve() and file.name.startswith(f"{stem}_") for file in found
    )
    if request.has_window and (is_input(folder if stem else config.trace_dir) or may_replace):
        warnings = warned("capture", folder, "place with ACTIVITIES_LOG_FILE")
        config = replace(config, request=Request(), warnings=warnings)
    return config
