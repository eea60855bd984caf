"""kinestream: an always-on, event-streaming GPU profiler.

Importing it loads only the standard library. The names for agents, clients and plug-ins are
imported when they are first used.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .sources.collector.job.spans import RawJson, counter, mark, span, step

if TYPE_CHECKING:
    from .sources.subscription import Subscription as subscribe
    from .stream.model.activity import Activity
    from .stream.model.batch import Batch, Shipment
    from .stream.model.catalog import CATALOG, FieldType, MetadataTypeError
    from .stream.model.errors import KinestreamError
    from .stream.model.kinds import Kind
    from .stream.model.losses import Loss
    from .stream.model.process import Process
    from .stream.runtime.observers import Event
    from .stream.runtime.session import Session
    from .tools.report.python_api import read, report
    from .tools.run.profile import Profile as profile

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
    "read",
    "report",
    "span",
    "step",
    "subscribe",
]

_LAZY = {
    "Activity": "stream.model.activity.Activity",
    "Batch": "stream.model.batch.Batch",
    "CATALOG": "stream.model.catalog.CATALOG",
    "Event": "stream.runtime.observers.Event",
    "FieldType": "stream.model.catalog.FieldType",
    "Kind": "stream.model.kinds.Kind",
    "KinestreamError": "stream.model.errors.KinestreamError",
    "Loss": "stream.model.losses.Loss",
    "MetadataTypeError": "stream.model.catalog.MetadataTypeError",
    "Process": "stream.model.process.Process",
    "Session": "stream.runtime.session.Session",
    "Shipment": "stream.model.batch.Shipment",
    "profile": "tools.run.profile.Profile",
    "read": "tools.report.python_api.read",
    "report": "tools.report.python_api.report",
    "subscribe": "sources.subscription.Subscription",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'kinestream' has no attribute {name!r}")
    module, _, attribute = _LAZY[name].rpartition(".")
    return getattr(import_module(f".{module}", __name__), attribute)


def __dir__() -> list[str]:
    return __all__
