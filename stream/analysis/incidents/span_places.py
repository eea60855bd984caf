"""Which line of code a late annotation was at, and how to speak of it."""

from typing import Any, NamedTuple

from ...model.catalog import FRAMES_FIELD
from ...model.metadata import decode_metadata, encode_metadata
from ...model.stacks import stack_in
from ...model.text import short_label
from ..stacks.recent_stacks import RecentStacks
from .span_times import Span

_METADATA_BYTES = 4096


class Place(NamedTuple):
    stack: str = ""  # empty if it is not known
    time_ns: int = 0  # on that stack's line; 0 if that is not known
    awaits: bool = False  # its task waited there, while its thread went on with others


def place_of(span: Span, stacks: RecentStacks, *, only_sampled: bool = False) -> Place:
    """A sample from just before the span may excuse it as a lull, but is too little to blame."""
    period = span.start_ns, span.end_ns
    from_ns = stacks.sampled_from_ns(span.tid, *period) if only_sampled else span.start_ns
    stack, time_ns = stacks.busiest(span.tid, from_ns, span.end_ns)
    awaited = stack_in(decode_metadata(span.metadata))
    # A thread that stood on one line for most of the time has held up its event loop.
    if awaited and 2 * time_ns < span.duration_ns - span.usual_ns:
        return Place(awaited, awaits=True)
    return Place(stack, time_ns)


def describe_span(span: Span) -> tuple[str, dict[str, Any]]:
    """Its name for an incident's text, which goes to logs, and its metadata for the details."""
    metadata = decode_metadata(span.metadata)
    metadata.pop(FRAMES_FIELD, None)
    if len(encode_metadata(metadata)) > _METADATA_BYTES:
        metadata = {"metadata left out": True}
    details = {"span": span.name[:1024], "tid": span.tid, "usual_ns": span.usual_ns}
    return short_label(span.name), details | {"metadata": metadata}
