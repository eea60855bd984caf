"""What a client of /view can ask for. Text in, requests out. See docs/protocol.md."""

import re
from dataclasses import dataclass, replace
from typing import Any

import orjson

from ...stream.model.errors import KinestreamError
from ...stream.model.rows import LATEST_NS
from ...stream.results.flame import WEIGHTS
from .timeline.lookup import ANY_LANE, Place
from .timeline.matches import TABLES, Match

MAX_PIXELS = 16_384
MAX_PROCESSES = 32
MAX_TEXT = 256


class RequestError(KinestreamError):
    pass


@dataclass(frozen=True)
class Stretch:
    """With no `start_ns`, the latest `span_ns`, wherever that is."""

    start_ns: int | None
    span_ns: int
    processes: tuple[int, ...] | None
    flame: str = ""  # in a summary: the weight of the flame graph that is wanted with it


@dataclass(frozen=True)
class View:
    id: str
    stretch: Stretch
    pixels: int
    match: Match


@dataclass(frozen=True)
class Summary:
    stretch: Stretch


@dataclass(frozen=True)
class Select:
    place: Place


@dataclass(frozen=True)
class Search:
    match: Match
    after: Place
    backwards: bool
    stretch: Stretch | None = None  # in which to look; otherwise all that is held
    lane: int = ANY_LANE


@dataclass(frozen=True)
class History:
    """From now on, show what the store has too."""


Request = View | Summary | Select | Search | History


def whole_number(value: object, name: str, least: int = -LATEST_NS, most: int = LATEST_NS) -> int:
    if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,19}", value):
        value = int(value)
    if type(value) is not int or not least <= value <= most:
        raise RequestError(f"{name} must be a whole number from {least} to {most}")
    return value


def _text(fields: dict[str, Any], name: str, otherwise: str = "") -> str:
    if not isinstance(text := fields.get(name, otherwise), str) or len(text) > MAX_TEXT:
        raise RequestError(f"{name} must be text of at most {MAX_TEXT} characters")
    return text


def _stretch(fields: dict[str, Any]) -> Stretch:
    start_ns, keys = fields.get("start_ns"), fields.get("processes")
    if keys is not None and (not isinstance(keys, list) or len(keys) > MAX_PROCESSES):
        raise RequestError(f"processes must be a list of at most {MAX_PROCESSES} keys")
    return Stretch(
        None if start_ns is None else whole_number(start_ns, "start_ns", -LATEST_NS // 2),
        whole_number(fields.get("span_ns"), "span_ns", 1, LATEST_NS // 2),
        None if keys is None else tuple(whole_number(key, "a process's key", 0) for key in keys),
    )


def _match(fields: dict[str, Any], name: str) -> Match:
    if (table := _text(fields, "table")) not in ("", *TABLES):
        raise RequestError(f"table must be one of {', '.join(TABLES)}")
    return Match(_text(fields, name), table)


def _lane(fields: dict[str, Any]) -> int:
    return whole_number(fields.get("lane", 0), "lane", 0, (1 << 63) - 1)


def _place(fields: object) -> Place:
    if not isinstance(fields, dict):
        raise RequestError("a place must be an object")
    return Place(
        whole_number(fields.get("start_ns"), "start_ns"),
        whole_number(fields.get("process", 0), "process", 0),
        _lane(fields),
        whole_number(fields.get("end_ns", fields.get("start_ns")), "end_ns"),
    )


def parse_request(data: str | bytes) -> Request:
    try:
        fields = orjson.loads(data)
    except orjson.JSONDecodeError:
        fields = None
    if not isinstance(fields, dict):
        raise RequestError("a request must be a JSON object")
    match fields.get("type"):
        case "view":
            pixels = whole_number(fields.get("pixels"), "pixels", 1, MAX_PIXELS)
            view_id = _text(fields, "id", "main")
            return View(view_id, _stretch(fields), pixels, _match(fields, "match"))
        case "summary":
            if (flame := _text(fields, "flame")) not in ("", *WEIGHTS):
                raise RequestError(f"flame must be {' or '.join(WEIGHTS)}")
            return Summary(replace(_stretch(fields), flame=flame))
        case "select":
            return Select(
                _place(fields) if "lane" in fields else _place(fields)._replace(lane=ANY_LANE)
            )
        case "search":
            after = _place(fields.get("after", {"start_ns": -LATEST_NS}))
            return Search(
                _match(fields, "text"),
                after,
                fields.get("backwards") is True,
                _stretch(fields) if "span_ns" in fields else None,
                _lane(fields) if "lane" in fields else ANY_LANE,
            )
        case "history":
            return History()
    raise RequestError("type must be view, summary, select, search or history")
