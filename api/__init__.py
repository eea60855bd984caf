"""kinestream: an always-on, event-streaming GPU profiler.

Importing it loads only the standard library. The names for agents, clients and plug-ins are
imported when they are first used.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._annotations import RawJson, counter, mark, span, step

if TYPE_CHECKING:
    from .sources.subscription import Subscription as subscribe
    from .stream.activity import Activity
    from .stream.batch import Batch, Shipment
    from .stream.catalog import CATALOG, FieldType, MetadataTypeError
    from .stream.errors import KinestreamError
    from .stream.kinds import Kind
    from .stream.losses import Loss
    from .stream.observers import Event
    from .stream.process import Process
    from .stream.session import Session
    from .tools.profile import Profile as profile

__all__ = [
    "CATALOG",
    "Activity",
    "Batch",
    "Event",
    "FieldType",
    "Kind",
    "KinestreamError",
    "Loss",
    "MetadataTypeError",
    "Process",
    "RawJson",
    "Session",
    "Shipment",
    "counter",
    "mark",
    "profile",
    "span",
    "step",
    "subscribe",
]

_LAZY = {
    "Activity": "stream.activity.Activity",
    "Batch": "stream.batch.Batch",
    "CATALOG": "stream.catalog.CATALOG",
    "Event": "stream.observers.Event",
    "FieldType": "stream.catalog.FieldType",
    "Kind": "stream.kinds.Kind",
    "KinestreamError": "stream.errors.KinestreamError",
    "Loss": "stream.losses.Loss",
    "MetadataTypeError": "stream.catalog.MetadataTypeError",
    "Process": "stream.process.Process",
    "Session": "stream.session.Session",
    "Shipment": "stream.batch.Shipment",
    "profile": "tools.profile.Profile",
    "subscribe": "sources.subscription.Subscription",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'kinestream' has no attribute {name!r}")
    module, _, attribute = _LAZY[name].rpartition(".")
    return getattr(import_module(f".{module}", __name__), attribute)


def __dir__() -> list[str]:
    return __all__
