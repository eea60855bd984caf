"""A sink and an observer. Install this folder, then: --sink longest --observer stages"""

import sys
from collections.abc import AsyncIterable

from kinestream import Batch, Event, Kind, Session


async def longest(batches: AsyncIterable[Batch], session: Session) -> None:
    """Name the longest kernel, once the stream has ended."""
    worst = None
    async for batch in batches:
        for activity in batch:
            if activity.kind == Kind.KERNEL and activity.duration_ns > (
                worst.duration_ns if worst else -1
            ):
                worst = activity
    if worst:
        session.observers.log(f"longest kernel: {worst.name}, from {worst.op}")


def stages(event: Event, session: Session) -> None:
    if event.type == "stage":
        sys.stderr.write(f"{session.trace_id} is {event.data['name']}\n")
