"""An observer for the soak. On SIGUSR1, each stage of its agent raises once."""

import signal
from collections.abc import Callable
from typing import Any

from ...sinks.chrome.rolling import RollingFiles
from ...sinks.websocket.view_route import ViewRoute
from ...sources.collector.decoder import Decoder
from ...stream.analysis.analyser import Analyser
from ...stream.link.linker import Linker

STAGES = (
    (Decoder, "decode"),
    (Linker, "feed"),
    (Analyser, "feed"),
    (ViewRoute, "add"),
    (RollingFiles, "write"),
)


def _raise_once(owner: type, name: str) -> None:
    original: Callable[..., Any] = getattr(owner, name)

    def raising(*_: object) -> None:
        setattr(owner, name, original)
        raise RuntimeError("raised by the soak")

    setattr(owner, name, raising)


def observer(*_: object) -> None:
    """Being imported is all that it needs."""


def arm(*_: object) -> None:
    for stage in STAGES:
        _raise_once(*stage)


signal.signal(signal.SIGUSR1, arm)
