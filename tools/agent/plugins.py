"""Finds plug-ins, by entry point or as `module:callable`. Light to import."""

import inspect
import os
import pkgutil
import sys
from collections.abc import Callable
from typing import Any, Literal

from ...stream.config.key_values import ConfigError
from ...stream.config.settings import Config
from ...stream.model.errors import describe

Sort = Literal["sink", "source", "observer"]
_FORMS: dict[Sort, str] = {
    "sink": "async def sink(batches, session)",
    "source": "async def source(send, session)",
    "observer": "def observer(event, session)",
}


def load(sort: Sort, name: str) -> Callable[..., Any]:
    target = name if ":" in name else _entry_point(sort, name)
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # last, so that the job's files shadow nothing of ours
    try:
        plugin: Callable[..., Any] = pkgutil.resolve_name(target)
    except (Exception, SystemExit) as error:
        raise ConfigError(f"cannot load the {sort} {name}: {describe(error)}") from None
    try:
        inspect.signature(plugin).bind(None, None)
        is_async = any(map(inspect.iscoroutinefunction, (plugin, type(plugin).__call__)))
    except (TypeError, ValueError):
        is_async = None
    if is_async != (sort != "observer"):
        raise ConfigError(f"the {sort} {name} must have the form `{_FORMS[sort]}`")
    return plugin


def _entry_point(sort: Sort, name: str) -> str:
    from importlib.metadata import entry_points

    installed = {entry.name: entry.value for entry in entry_points(group=f"kinestream.{sort}s")}
    if name not in installed:
        known = ", ".join(sorted(installed)) or "none"
        raise ConfigError(
            f"there is no {sort} named {name!r} (installed: {known}); or give module:callable"
        )
    return installed[name]


def named_in(config: Config) -> list[tuple[Sort, str]]:
    return [(sort, name) for sort in _FORMS for name in getattr(config, sort)]


def complaint_about(config: Config) -> str:
    """Loads each plug-in. Returns what is wrong with the first bad one, if there is one."""
    try:
        for sort, name in named_in(config):
            load(sort, name)
    except ConfigError as error:
        return str(error)
    return ""


def check_in_a_child(config: Config) -> None:
    """Refuse a bad plug-in before the job starts, without letting its imports into this process."""
    if not named_in(config):
        return
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            os.write(writing, complaint_about(config).encode(errors="replace")[:4000])
        finally:
            os._exit(0)
    os.close(writing)
    os.waitpid(pid, 0)
    os.set_blocking(reading, False)
    with open(reading, "rb", buffering=0) as pipe:
        if complaint := pipe.read(4096):
            raise ConfigError(complaint.decode(errors="replace"))
