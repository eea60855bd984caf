"""The metadata fields that kinestream itself writes or reads, each with its type.

Any other key is the user's own, and may hold any value.
"""

from collections.abc import Callable, Mapping
from enum import Enum
from types import MappingProxyType
from typing import Any


class FieldType(Enum):
    INT64 = "a signed 64-bit integer"
    UINT64 = "an unsigned 64-bit integer"
    FLOAT = "a number"
    BOOL = "true or false"
    STRING = "a string"
    INTEGERS = "a list of integers"
    INTEGERS_OR_TEXT = "a list of integers, or one printed as a string"
    STRINGS = "a list of strings"
    SHAPES = "a list of shapes, each a list of integers or of shapes"


class MetadataTypeError(TypeError):
    """A catalog field was given a value of another type."""


def _fields(field_type: FieldType, *names: str) -> dict[str, FieldType]:
    return dict.fromkeys(names, field_type)


COLLECTIVE_FIELDS = {
    **_fields(FieldType.STRING, "Collective name", "dtype"),
    **_fields(FieldType.STRING, "Process Group Name", "Process Group Description"),
    **_fields(FieldType.INT64, "In msg nelems", "Out msg nelems", "Group size", "Rank", "Seq"),
    **_fields(FieldType.INT64, "Global rank start", "Global rank stride", "Dst Rank", "Src Rank"),
    **_fields(FieldType.INTEGERS, "Dst Ranks", "Src Ranks", "Sends", "Receives"),
    **_fields(FieldType.INTEGERS_OR_TEXT, "In split size", "Out split size", "Process Group Ranks"),
}
_CUDA_FIELDS = {
    **_fields(FieldType.INT64, "device", "context", "stream", "cbid"),
    **_fields(FieldType.INT64, "fromDevice", "inDevice", "toDevice"),
    **_fields(FieldType.INT64, "registers per thread", "shared memory"),
    **_fields(FieldType.UINT64, "correlation", "bytes", "graph id", "graph node id"),
    **_fields(FieldType.INTEGERS, "grid", "block"),
    "memory bandwidth (GB/s)": FieldType.FLOAT,
    "cuda_sync_kind": FieldType.STRING,
    **_fields(FieldType.INT64, "wait_on_stream", "wait_on_cuda_event_id"),
    "wait_on_cuda_event_record_corr_id": FieldType.INT64,
}
CAPTURE_FIELD, OPTIMIZER_FIELD = "Linked at capture", "Optimizer number"
ASYNC_FIELD = "Async range"
_OP_FIELDS = {
    CAPTURE_FIELD: FieldType.BOOL,
    OPTIMIZER_FIELD: FieldType.INT64,
    "External id": FieldType.UINT64,
    **_fields(FieldType.INT64, "Sequence number", "Fwd thread id"),
    **_fields(FieldType.STRING, "Op name", "Annotation"),
    **_fields(FieldType.SHAPES, "Input Dims", "Input Strides"),
    "Input type": FieldType.STRINGS,
    **_fields(FieldType.BOOL, "unfinished", ASYNC_FIELD),
}
FRAMES_FIELD, RATE_FIELD = "Python stack", "Python stack rate"
_STACK_FIELDS = {FRAMES_FIELD: FieldType.STRINGS, RATE_FIELD: FieldType.FLOAT}
QUEUED_FIELD = "Queued ns"  # of a request: for how long its work waited for an executor's thread
SUSPENDED_FIELD = "Suspended ns"  # of a generator's span: for how long nobody asked it for more
_REQUEST_FIELDS = _fields(FieldType.INT64, QUEUED_FIELD, SUSPENDED_FIELD)
CATALOG: Mapping[str, FieldType] = MappingProxyType(
    _CUDA_FIELDS | _OP_FIELDS | COLLECTIVE_FIELDS | _STACK_FIELDS | _REQUEST_FIELDS
)

_SET_BY_US = ("External id", "correlation", "Op name", "Annotation")


def _is_int64(value: Any) -> bool:
    return type(value) is int and -(1 << 63) <= value < 1 << 63


def _is_list(value: Any, of: Callable[[Any], bool]) -> bool:
    return isinstance(value, list | tuple) and all(map(of, value))


def _is_shape(value: Any) -> bool:
    return _is_list(value, _is_int64) or _is_list(value, lambda item: _is_list(item, _is_int64))


_FITS: dict[FieldType, Callable[[Any], bool]] = {
    FieldType.INT64: _is_int64,
    FieldType.UINT64: lambda value: type(value) is int and 0 <= value < 1 << 64,
    FieldType.FLOAT: lambda value: type(value) in (int, float),
    FieldType.BOOL: lambda value: isinstance(value, bool),
    FieldType.STRING: lambda value: isinstance(value, str),
    FieldType.INTEGERS: lambda value: _is_list(value, _is_int64),
    FieldType.INTEGERS_OR_TEXT: lambda value: isinstance(value, str) or _is_list(value, _is_int64),
    FieldType.STRINGS: lambda value: _is_list(value, lambda item: isinstance(item, str)),
    FieldType.SHAPES: lambda value: _is_list(value, _is_shape),
}


def check_user_field(name: str, value: Any) -> None:
    """Raise MetadataTypeError if this is a catalog field and the value is not of its type."""
    if name in _SET_BY_US:
        raise MetadataTypeError(f"metadata field {name!r} is set by kinestream alone")
    field_type = CATALOG.get(name)
    if field_type and not _FITS[field_type](value):
        given = type(value).__name__
        raise MetadataTypeError(
            f"metadata field {name!r} must be {field_type.value}, not this {given}"
        )
