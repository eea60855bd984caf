"""What a client of /view can ask for. Text in, requests out. See docs/protocol.md."""

import re
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from ...stream.model.errors import KinestreamError
from ...stream.model.rows import FOREVER, LATEST_NS, Period
from ...stream.results.flame import WEIGHTS
from .timeline.lookup import ANY_LANE, Place
from .timeline.matches import SEARCHABLE

MAX_PIXELS = 16_384
MAX_PROCESSES = 32
MAX_TEXT = 256

_Text = Annotated[str, Meta(max_length=MAX_TEXT)]
_Time = Annotated[int, Meta(ge=-LATEST_NS, le=LATEST_NS)]
_Span = Annotated[int, Meta(ge=1, le=LATEST_NS // 2)]
_Id = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
_INVALID = re.compile(r"Expected (?P<expected>.*?)(, got .*)? - at `\$\.(?P<field>.*)`")


class RequestError(KinestreamError):
    pass


class _OfStretch(Struct, frozen=True, kw_only=True):
    start_ns: Annotated[int, Meta(ge=-LATEST_NS // 2, le=LATEST_NS)] | None = None
    processes: Annotated[tuple[_Id, ...], Meta(max_length=MAX_PROCESSES)] | None = None


class Stretch(_OfStretch, frozen=True):
    """With no `start_ns`, the latest `span_ns`, wherever that is."""

    span_ns: _Span

    def period(self, now_ns: int = 0) -> Period:
        if self.start_ns is None:
            return now_ns - self.span_ns, FOREVER
        return self.start_ns, self.start_ns + self.span_ns


class View(Stretch, frozen=True, tag="view"):
    pixels: Annotated[int, Meta(ge=1, le=MAX_PIXELS)]
    id: _Text = "main"
    match: _Text = ""
    table: str = ""


class Summary(Stretch, frozen=True, tag="summary"):
    flame: str = ""  # the weight of the flame graph that is wanted with it


class _Place(Struct):
    start_ns: _Time
    process: _Id = 0
    lane: _Id = ANY_LANE
    end_ns: _Time | None = None

    @property
    def place(self) -> Place:
        end_ns = self.start_ns if self.end_ns is None else self.end_ns
        return Place(self.start_ns, self.process, self.lane, end_ns)


class Select(_Place, tag="select"):
    pass


class Search(_OfStretch, frozen=True, tag="search"):
    span_ns: _Span | None = None  # with none, it looks in all that is held
    text: _Text = ""
    table: str = ""
    after: _Place | None = None
    backwards: bool = False
    lane: _Id = ANY_LANE


class History(Struct, tag="history"):
    """From now on, show what the store has too."""


Request = View | Summary | Select | Search | History
_decoder = msgspec.json.Decoder(Request, strict=False)  # a time may be a string


def whole_number(text: str, name: str) -> int:
    try:
        return int(msgspec.convert(text, _Time, strict=False))
    except msgspec.ValidationError:
        raise RequestError(f"{name} must be a whole number of at most {LATEST_NS}") from None


def parse_request(data: str | bytes) -> Request:
    try:
        request: Request = _decoder.decode(data)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        if invalid := _INVALID.fullmatch(str(error)):
            raise RequestError(f"{invalid['field']} must be {invalid['expected']}") from None
        types = "view, summary, select, search or history"
        raise RequestError(f"a request must be a JSON object of type {types}: {error}") from None
    if isinstance(request, Summary) and request.flame not in ("", *WEIGHTS):
        raise RequestError(f"flame must be {' or '.join(WEIGHTS)}")
    if isinstance(request, View | Search) and request.table not in ("", *SEARCHABLE):
        raise RequestError(f"table must be one of {', '.join(SEARCHABLE)}")
    return request
