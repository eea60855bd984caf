"""Turns the collector's texts into names and arguments, spelled as Kineto spells them."""

import contextlib
import re
import struct
from collections.abc import Callable
from enum import IntEnum
from typing import Any

import cxxfilt

from ...stream.model.catalog import CATALOG, MetadataTypeError, check_user_field
from ...stream.model.metadata import decode_json, encode_metadata, encode_shallow_metadata
from .frames import ProtocolError

Described = tuple[str, dict[str, Any]]

_PLACE = struct.Struct("<4IQ")
_COPY_KINDS = (
    "???",
    "HtoD",
    "DtoH",
    "HtoA",
    "AtoH",
    "AtoA",
    "AtoD",
    "DtoA",
    "DtoD",
    "HtoH",
    "PtoP",
)
_MEMORY_KINDS = (
    *("Unknown", "Pageable", "Pinned", "Device", "Array", "Managed"),
    *("Device Static", "Managed Static"),
)
_SYNC_KINDS = ("Unknown", "Event Sync", "Stream Wait Event", "Stream Sync", "Context Sync")
_OVERHEADS = {
    1: "Driver Compiler",
    1 << 16: "Buffer Flush",
    2 << 16: "Instrumentation",
    3 << 16: "Resource",
    4 << 16: "Runtime Triggered Module Loading",
    5 << 16: "Lazy Function Loading",
    6 << 16: "Command Buffer Full",
    7 << 16: "Activity Buffer Request",
    8 << 16: "UVM Activity Init",
}


class TextType(IntEnum):
    PLAIN = 0
    JSON = 1
    SYMBOL = 2
    API = 3
    KERNEL = 4
    MEMCPY = 5
    MEMSET = 6
    SYNC = 7
    OVERHEAD = 8


def describe_text(text_type: int, content: bytes, warn: Callable[[str], None]) -> tuple[str, bytes]:
    """The name and the encoded metadata that a text stands for."""
    if text_type == TextType.JSON:
        return "", _user_metadata(content, warn)
    try:
        name, values = _READERS[text_type](content)
    except (KeyError, struct.error):
        raise ProtocolError(f"its text of type {text_type} cannot be read") from None
    return name, encode_metadata(values) if values else b""


def _user_metadata(content: bytes, warn: Callable[[str], None]) -> bytes:
    with contextlib.suppress(ValueError, RecursionError):
        values = decode_json(content)
        if isinstance(values, dict):
            for name in values.keys() & CATALOG.keys():
                try:
                    check_user_field(name, values[name])
                except MetadataTypeError as error:
                    warn(f"{error}; it was left out")
                    del values[name]
            return encode_shallow_metadata(values)
    warn("a span's metadata is over 64 KiB or nested too deeply, and was left out")
    return encode_metadata({"metadata left out": True})


def _pick(names: tuple[str, ...], number: int) -> str:
    return names[number if number < len(names) else 0]


def _symbol(content: bytes) -> Described:
    name = content.decode(errors="replace")
    with contextlib.suppress(cxxfilt.Error, UnicodeError, ValueError):
        name = cxxfilt.demangle(name)
    return name, {}


def _api(content: bytes) -> Described:
    (cbid,) = struct.unpack_from("<I", content)
    # CUPTI appends the release that introduced a runtime call: cudaLaunchKernel_v7000.
    name = re.sub(r"_v\d{4,}$", "", content[4:].decode(errors="replace"))
    return name or f"CUDA call {cbid}", {"cbid": cbid}


def _place(content: bytes) -> dict[str, Any]:
    device, context, stream, graph, node = _PLACE.unpack_from(content)
    in_graph = {"graph id": graph, "graph node id": node} if graph or node else {}
    return {"device": device, "context": context, "stream": stream, **in_graph}


def _kernel(content: bytes) -> Described:
    *sizes, shared_memory, registers = struct.unpack("<6i2I", content[_PLACE.size :])
    return "", _place(content) | {
        "registers per thread": registers,
        "shared memory": shared_memory,
        "grid": sizes[:3],
        "block": sizes[3:],
    }


def _memcpy(content: bytes) -> Described:
    size, kind, source, target, is_peer, *ends = struct.unpack("<Q6I", content[_PLACE.size :])
    values = _place(content) | {"bytes": size}
    if is_peer:
        values |= {"fromDevice": ends[0], "inDevice": values["device"], "toDevice": ends[1]}
    route = f"{_pick(_MEMORY_KINDS, source)} -> {_pick(_MEMORY_KINDS, target)}"
    return f"Memcpy {_pick(_COPY_KINDS, kind)} ({route})", values


def _memset(content: bytes) -> Described:
    size, memory, _ = struct.unpack("<Q2I", content[_PLACE.size :])
    return f"Memset ({_pick(_MEMORY_KINDS, memory)})", _place(content) | {"bytes": size}


def _sync(content: bytes) -> Described:
    kind, context = struct.unpack("<2I", content)
    name = _pick(_SYNC_KINDS, kind)
    return name, {"cuda_sync_kind": name, "context": context}


_READERS: dict[int, Callable[[bytes], Described]] = {
    TextType.PLAIN: lambda content: (content.decode(errors="replace"), {}),
    TextType.SYMBOL: _symbol,
    TextType.API: _api,
    TextType.KERNEL: _kernel,
    TextType.MEMCPY: _memcpy,
    TextType.MEMSET: _memset,
    TextType.SYNC: _sync,
    TextType.OVERHEAD: lambda raw: (_OVERHEADS.get(struct.unpack("<I", raw)[0], "Unknown"), {}),
}
