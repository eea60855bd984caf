"""Whole numbers that a spreadsheet, pandas or a protobuf tool has written as 12.0 or "12"."""

import re
from decimal import Decimal
from typing import Any

from ...stream.model.catalog import CATALOG, FieldType
from ...stream.model.metadata import MAX_NESTING

_LIMIT = 1 << 64
_NUMBER = re.compile(r"-?[0-9]{1,20}(\.[0-9]{0,20})?([eE]\+?[0-9]{1,2})?")
_NOT_NUMBERS = FieldType.BOOL, FieldType.STRING, FieldType.STRINGS
# Any other argument is the user's own, in which "12" may well be meant as text.
_NUMERIC_ARGUMENTS = {key for key, sort in CATALOG.items() if sort not in _NOT_NUMBERS} | {
    *("external id", "step", "call_ns", "probability", "free bytes"),
    *("Total Allocated", "Total Reserved", "Bytes", "Addr", "Device Type", "Device Id"),
}
_NUMERIC_HEADERS = ("baseTimeNanoseconds", "distributedInfo", "deviceProperties", "kinestream")
# What is text in those headers and in an incident, even if it has only digits.
_TEXTS = {
    *("job", "command", "path", "agent", "host_name", "trace_id", "group_trace_id"),
    *("name", "label", "function", "file", "text", "group", "pg_name", "pg_desc", "nccl_version"),
}


def whole(value: Any) -> Any:
    """An int if it spells one, or else the value as it is."""
    number = Decimal(value) if type(value) is str and _NUMBER.fullmatch(value) else value
    is_number = type(number) in (Decimal, float) and -_LIMIT < number < _LIMIT
    return int(number) if is_number and number == int(number) else value


def all_whole(value: Any, depth: int = 0) -> Any:
    """The same inside lists and objects."""
    if type(value) is int or depth > MAX_NESTING:
        return value
    if type(value) is list:
        return [all_whole(item, depth + 1) for item in value]
    if type(value) is dict:
        return {
            key: item if key in _TEXTS else all_whole(item, depth + 1)
            for key, item in value.items()
        }
    return whole(value)


def mend_arguments(args: dict[str, Any], is_counter: bool) -> None:
    for key, value in args.items():
        if key in _NUMERIC_ARGUMENTS or (is_counter and type(value) is str):
            args[key] = all_whole(value)


def mended_header(header: dict[str, Any]) -> dict[str, Any]:
    return {
        key: all_whole(value) if key.startswith(_NUMERIC_HEADERS) else value
        for key, value in header.items()
    }
