"""Finds and reads the dumps of PyTorch's Flight Recorder, as pickles or JSON."""

import contextlib
import io
import json
import pickle
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

from ...stream.model.rows import LATEST_NS
from .unpacking import Chunks, NotATraceError, Unpacker

MOST_BYTES, MOST_RANKS = 256 << 20, 1 << 16
_HEAD_BYTES = 4096
_KEYS = "version|entries|pg_config|pg_status|comm_lib_version|nccl_version|nccl_comm_state"
_JSON = re.compile(
    rf'\s*\{{\s*(?="({_KEYS})").*?'
    r'"(collective_seq_id"|comm_lib_version"|pg_(status|config)"\s*:\s*\{)',
    re.DOTALL,
)
_PICKLE = re.compile(rb"\x80[\x02-\x05].*?(pg_config|pg_status|collective_seq_id)", re.DOTALL)
_RANK = re.compile(r"rank[_-]?([0-9]+)", re.IGNORECASE), re.compile(r"([0-9]+)[^0-9/]*\Z")
_Count = Annotated[int, Meta(ge=0, le=LATEST_NS)]
_Name = Annotated[str, Meta(max_length=512)]
_Shape = Annotated[list[_Count], Meta(max_length=64)]


class DumpFrame(Struct):
    name: str
    filename: str
    line: int


class Entry(Struct):
    process_group: tuple[_Name, str]
    profiling_name: _Name
    collective_seq_id: _Count
    p2p_seq_id: _Count = 0
    pg_id: int = -1
    record_id: int = -1
    state: str = ""
    retired: bool = False
    time_created_ns: _Count = 0
    # A pickle can repeat one large list in every entry, so these are checked only when used.
    input_sizes: Any = ()
    input_dtypes: Any = ()
    frames: Any = ()

    def shapes(self) -> list[list[int]]:
        """Empty for a batch of many tensors."""
        return _converted(self.input_sizes, Annotated[list[_Shape], Meta(max_length=16)])

    def dtypes(self) -> list[str]:
        return _converted(self.input_dtypes, Annotated[list[str], Meta(max_length=16)])

    def stack(self) -> list[DumpFrame]:
        """The innermost frame comes first."""
        return _converted(self.frames, list[DumpFrame])


def _converted(value: Any, wanted: Any) -> list[Any]:
    with contextlib.suppress(msgspec.ValidationError):
        return list(msgspec.convert(value, wanted))
    return []


class Group(Struct):
    ranks: Annotated[str, Meta(max_length=1 << 20)] | list[int] = ""


class GroupStatus(Struct):
    last_enqueued_collective: int = -1
    last_completed_collective: int = -1


class Dump(Struct):
    entries: Annotated[list[Entry], Meta(max_length=1 << 20)] = []
    pg_config: Annotated[dict[_Name, Group], Meta(max_length=4096)] = {}
    pg_status: Annotated[dict[int, GroupStatus], Meta(max_length=4096)] = {}


class DumpFile(NamedTuple):
    name: str
    rank: int
    dump: Dump | None
    refusal: str = ""


class _PlainData(pickle.Unpickler):
    """Only through this method can a pickle reach anything to call."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError("it holds more than plain data, and loading could run code")


def _is_dump(head: bytes) -> bool:
    return bool(
        _PICKLE.match(head) or _JSON.match(head.decode(json.detect_encoding(head), "ignore"))
    )


def has_dumps(path: Path) -> bool:
    """By how the file begins, or the first file in it."""
    with contextlib.suppress(OSError, NotATraceError), path.open("rb") as file:
        for name, chunks in Unpacker(file).files(checks_size_first=False):
            if not Path(name).name.startswith("."):
                return _is_dump(next(chunks, b"")[:_HEAD_BYTES])
    return False


def read_dumps(path: Path) -> Iterator[DumpFile]:
    """Raises OSError, or NotATraceError for a broken archive and a name with no rank."""
    with path.open("rb") as file:
        for member, chunks in Unpacker(file).files():
            if _is_dump((data := _within_limit(chunks))[:_HEAD_BYTES]):
                name = str(path / member)
                try:
                    yield DumpFile(name, _rank_of(Path(name)), _decoded(data))
                except _UNREADABLE as error:
                    yield DumpFile(name, _rank_of(Path(name)), None, str(error) or "it is damaged")


# What a damaged pickle can raise is not specified.
_UNREADABLE = (
    *(pickle.UnpicklingError, msgspec.ValidationError, ValueError, EOFError, RecursionError),
    *(AttributeError, LookupError, TypeError, OverflowError, MemoryError),
)


def _within_limit(chunks: Chunks) -> bytes:
    data = bytearray()
    for chunk in chunks:
        data += chunk
        if len(data) > MOST_BYTES:
            raise NotATraceError(
                f"it is larger than the {MOST_BYTES >> 20} MB that a dump may have"
            )
    return bytes(data)


def _decoded(data: bytes) -> Dump:
    plain = _PlainData(io.BytesIO(data)).load() if _PICKLE.match(data) else json.loads(data)
    return msgspec.convert(plain, Dump, strict=False, str_keys=True)


def _rank_of(path: Path) -> int:
    """A dump does not say whose it is."""
    name = re.sub(r"\.bz2\Z", "", path.name)
    for text in (name, path.parent.name):
        for pattern in _RANK[: 2 if text is name else 1]:
            if (found := pattern.search(text)) and int(found[1][:9]) < MOST_RANKS:
                return int(found[1])
    raise NotATraceError("its name must end with its rank, as in nccl_trace_rank_3")
