"""How a process has ended, if that was not in order."""

from typing import Annotated

from msgspec import Meta, Struct

from .rows import LATEST_NS

EXCEPTION, SIGNAL, EXIT, OUT_OF_MEMORY = "exception", "signal", "exit", "out_of_memory"
KILLED, PREEMPTED, INTERRUPTED = "killed", "preempted", "interrupted"
KILLS = frozenset({KILLED, OUT_OF_MEMORY})
STOPS = frozenset({PREEMPTED, INTERRUPTED})  # it was asked to end
TIMEOUT, LOST_PEER = "timeout", "lost_peer"
_Count = Annotated[int, Meta(ge=0, le=LATEST_NS)]
_Text = Annotated[str, Meta(max_length=4096)]


class Ending(Struct, frozen=True, omit_defaults=True):
    cause: _Text
    at_ns: _Count  # after a signal, when it was last heard
    exception: _Text = ""  # its type and its message, redacted
    signal: _Text = ""  # empty if it is not known
    status: int | None = None
    line: _Text = ""  # a frame
    waited: _Text = ""  # TIMEOUT or LOST_PEER, if another rank has made it fail
    # The analysis adds the rest.
    line_is_sampled: bool = False
    step: _Count | None = None
    hung_ns: _Count = 0
    growth: _Text = ""  # of its memory, in words
