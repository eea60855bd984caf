"""The observers that ship with kinestream, beside the console."""

import os

from ..stream.config.reserve import bytes_to_spare
from ..stream.model.errors import KinestreamError
from ..stream.model.metadata import encode_metadata
from ..stream.runtime.observers import Event
from ..stream.runtime.session import Session

MAX_LOG_BYTES = 16 << 20


def jsonl(event: Event, session: Session) -> None:
    """Append every event to events.jsonl in the trace folder, keeping one older file."""
    path = session.config.trace_dir / "events.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    if bytes_to_spare(path.parent, session.config.reserve_mb) < 0:
        raise KinestreamError("the rest of the disk is kept free for the job (see --reserve-mb)")
    line = {"time_ns": event.time_ns, "type": event.type, **session.ids(), "data": event.data}
    with path.open("ab", buffering=0) as file:
        file.write(b"{%b}\n" % encode_metadata(line))
        if file.tell() > MAX_LOG_BYTES:
            os.replace(path, f"{path}.1")


def trace(event: Event, session: Session) -> None:
    """Put each warning and error into the trace files, as an instant."""
    if event.type == "message" and event.data["level"] != "info":
        session.trace_notes.append(event)
