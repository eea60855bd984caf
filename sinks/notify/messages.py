"""What a notification says, as JSON that Slack shows and that a program can read."""

import re
import shlex
import uuid
from collections import Counter
from typing import NamedTuple
from urllib.parse import urlencode

import msgspec

from ...stream.analysis.incidents.policy import policy_of
from ...stream.config.times import time_text, zone_text
from ...stream.model.incident import ReportedIncident
from ...stream.model.redaction import redact
from ...stream.model.text import printable

_MOST_CHARS = 3000  # Slack refuses a block with more
_MOST_NAME_CHARS = 128  # so that a link fits into one, however it is encoded
_BEFORE_AN_INSTANT_NS = 2 * 10**9
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_MENTION = re.compile(r"(?<![A-Za-z0-9])@(?=\w)")


class Places(NamedTuple):
    """Where an incident can be looked at."""

    page: str
    files: str | None  # a folder or a bucket
    host: str  # the agent's


def incident_message(
    incident: ReportedIncident, job: str, places: Places, is_simulated: bool
) -> bytes:
    """Its details stay out, since they hold a span's metadata."""
    # One of the job may have come with another rank's process.
    is_of_process = not policy_of(incident.type).is_of_job or "pid" in incident.details
    job, host = (_shareable(name, _MOST_NAME_CHARS) for name in (job, incident.host))
    text, sort = _shareable(incident.text, _MOST_CHARS), _shareable(incident.type, _MOST_NAME_CHARS)
    moment = _moment(incident, f"{host}:{incident.pid}" if is_of_process else None)
    link = places.page + moment
    heading = "simulated " * is_simulated + sort.replace("_", " ") + f" in job {job}" * bool(job)
    heading += f", rank {incident.rank}, pid {incident.pid} on {host}" * is_of_process
    footer = f"{time_text(incident.end_ns)} {zone_text(incident.end_ns)}."
    if places.files:
        where = f" on {places.host}" * (not places.files.startswith("s3://"))
        footer += (
            f" Once the agent has ended, run this{where} and add {moment} to the page's address:"
            f" kinestream view {shlex.quote(places.files)}"
        )
    summary, footer = _inert(f"{heading}: {text}"), _inert(footer)
    anchor = f"<{link.translate(_ENTITIES)}|Open this moment>"
    blocks = [
        {"type": "section", "text": _plain(summary)},
        {"type": "section", "text": {"type": "mrkdwn", "text": anchor, "verbatim": True}},
        {"type": "context", "elements": [_plain(footer)]},
    ]
    facts = {
        "type": sort,
        "text": text,
        "job": job,
        "rank": incident.rank,
        "host": host if is_of_process else None,
        "pid": incident.pid if is_of_process else None,
        "start_ns": incident.start_ns,
        "end_ns": incident.end_ns,
        "simulated": is_simulated,
        "link": link,
    }
    return _encode(f"{summary}\n{link}\n{footer}", blocks, facts)


def left_out_text(counts: Counter[tuple[str, str]]) -> str:
    """Takes them by type and reason."""
    parts = (f"{count:,} {sort} ({reason})" for (sort, reason), count in counts.most_common())
    verb = "incident was" if counts.total() == 1 else "incidents were"
    return f"{counts.total():,} {verb} not posted: {', '.join(parts)}"


def left_out_message(counts: Counter[tuple[str, str]], places: Places) -> bytes:
    text = _inert(f"kinestream on {places.host}: {left_out_text(counts)}")
    rows = [
        {"type": printable(sort), "reason": reason, "count": count}
        for (sort, reason), count in counts.items()
    ]
    blocks = [{"type": "section", "text": _plain(text)}]
    return _encode(text, blocks, {"type": "left_out", "counts": rows})


def _moment(incident: ReportedIncident, process: str | None) -> str:
    """As the page's link.js reads it, and with the margin that a click on an incident gives."""
    start_ns, end_ns = incident.start_ns, incident.end_ns
    if start_ns >= end_ns:
        start_ns = end_ns - _BEFORE_AN_INSTANT_NS
    margin_ns = (end_ns - start_ns) // 4
    stretch = {"from": start_ns - margin_ns, "to": end_ns + margin_ns}
    return "#" + urlencode(stretch | ({"process": process} if process else {}))


def _shareable(text: str, most_chars: int) -> str:
    """It is cut only after its secrets are out, since half of one is not recognised."""
    return _cut(printable(redact(text)), most_chars)


def _inert(text: str) -> str:
    """Slack's mentions need <>. Chats that imitate Slack also act on a bare @here."""
    return _cut(_MENTION.sub("@\u200b", printable(text).translate(_ENTITIES)), _MOST_CHARS)


def _cut(text: str, most_chars: int) -> str:
    return text if len(text) <= most_chars else text[: most_chars - 1] + "…"


def _plain(text: str) -> dict[str, object]:
    return {"type": "plain_text", "text": text, "emoji": False}


def _encode(text: str, blocks: object, facts: dict[str, object]) -> bytes:
    return msgspec.json.encode(
        {
            "text": text,
            "blocks": blocks,
            "mrkdwn": False,
            "unfurl_links": False,
            "kinestream": {"id": str(uuid.uuid4()), **facts},
        }
    )
