"""Something that went wrong in a job."""

from typing import Any, NamedTuple

from msgspec import Struct

INCIDENT_EVENT = "kinestream_incident"  # the metadata event that records one in a trace file


class Incident(NamedTuple):
    type: str  # see analysis/incidents/policy.py
    start_ns: int
    end_ns: int
    text: str
    details: dict[str, Any]

    def extended(self, text: str, **details: object) -> "Incident":
        return self._replace(text=self.text + text, details=self.details | details)


class ReportedIncident(Struct):
    """An incident with its number and its process, as the page and `report` list it."""

    type: str
    start_ns: int
    end_ns: int
    text: str
    details: dict[str, Any]
    id: int
    process: int  # its key
    pid: int
    host: str
    rank: int

    @property
    def incident(self) -> Incident:
        return Incident(self.type, self.start_ns, self.end_ns, self.text, self.details)
