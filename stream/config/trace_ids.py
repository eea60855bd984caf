"""The IDs that tie a trace to its session, and the ranks of a job to each other."""

import os
import uuid

from ..model.text import valid_unicode
from .values import parse_id


def new_id() -> str:
    return uuid.uuid4().hex


def _values_of(*variables: str) -> list[str]:
    return [os.environ[name] for name in variables if name in os.environ]


def default_group_id() -> str:
    """The same for ranks that each start an agent, where their launcher tells them their job."""
    torchrun = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID") if "RANK" in os.environ else ()
    job = "".join(_values_of(*torchrun)) or os.environ.get("PMIX_NAMESPACE", "")
    job += ".".join(_values_of("SLURM_JOB_ID", "SLURM_STEP_ID"))
    return uuid.uuid5(uuid.NAMESPACE_URL, valid_unicode(job)).hex if job else new_id()


class TraceIds:
    """A trace ID, and the group trace ID that all ranks of a job share.

    One from the configuration wins over any that is set; with neither, one is generated.
    """

    def __init__(self, trace_id: str | None = None, group_trace_id: str | None = None) -> None:
        self._configured = {"trace_id": trace_id, "group_trace_id": group_trace_id}
        self._local = {"trace_id": new_id(), "group_trace_id": default_group_id()}

    @property
    def trace_id(self) -> str:
        return self._get("trace_id")

    @trace_id.setter
    def trace_id(self, value: str) -> None:
        self._set("trace_id", value)

    @property
    def group_trace_id(self) -> str:
        return self._get("group_trace_id")

    @group_trace_id.setter
    def group_trace_id(self, value: str) -> None:
        self._set("group_trace_id", value)

    def ids(self) -> dict[str, str]:
        return {name: self._get(name) for name in self._local}

    def _get(self, name: str) -> str:
        return valid_unicode(self._configured[name] or self._local[name])

    def _set(self, name: str, value: str) -> None:
        try:
            self._local[name] = parse_id(value)
        except (TypeError, ValueError):
            raise ValueError(f"{name} must be a string of 1 to 256 characters") from None
