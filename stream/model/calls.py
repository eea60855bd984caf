"""Where a rank stands in its collectives, sends and receives, for the verdict on a hang."""

from typing import Annotated

from msgspec import Meta, Struct

MAX_CHANNELS = 256
_Count = Annotated[int, Meta(ge=0, le=1 << 62)]
_Name = Annotated[str, Meta(max_length=1024)]
_Rank = Annotated[int, Meta(ge=0, lt=1 << 31)]


class IssuedCall(Struct, array_like=True, frozen=True):
    channel: _Name  # a group, or one way between two of its ranks
    number: _Count  # on its channel
    name: _Name
    elements: _Count = 0  # these two are 0 if they are not known
    bytes: _Count = 0
    is_done: bool = False


class Members(Struct, array_like=True, frozen=True):
    """Of a channel. Those of a large group are not listed."""

    size: _Count
    ranks: Annotated[tuple[_Rank, ...], Meta(max_length=1 << 16)] = ()


class RankCalls(Struct, frozen=True, omit_defaults=True):
    calls: Annotated[list[IssuedCall], Meta(max_length=1 << 12)] = []  # in order of issue
    # The latest number on each channel, or None if some of its calls went unseen.
    issued: dict[_Name, _Count | None] = {}
    members: dict[_Name, Members] = {}
    has_left_its_order: bool = False  # lately, after it had kept to one for long
    odd_size: IssuedCall | None = None  # a recent call, whose size it has never had before
