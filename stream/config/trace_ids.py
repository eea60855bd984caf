"""The IDs that tie a trace to its session, and the ranks of a job to each other."""

import os
import uuid
from typing import Any

from ..model.text import valid_unicode

NAMES = ("trace_id", "group_trace_id")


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
        self.trace_id, self.group_trace_id = new_id(), default_group_id()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in NAMES:
            if not isinstance(value, str) or not 0 < len(value) <= 256:
                raise ValueError(f"{name} must be a string of 1 to 256 characters")
            value = valid_unicode(self._configured[name] or value)
        super().__setattr__(name, value)

    def ids(self) -> dict[str, str]:
        return {name: getattr(self, name) for name in NAMES}
