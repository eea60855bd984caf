"""The store's tables. Each is a folder of Parquet files."""

from enum import IntEnum
from typing import ClassVar, Self

import numpy as np

from ...analysis.time.split import PARTS
from ...columns.table import Array, Column, Table
from ...model.digest import PHASES
from ...model.outline import Outline
from ...model.rows import NO_TIME, Period

FORMAT = 1
NULL = NO_TIME
MINUTE_NS = 60 * 10**9
DAY_NS = 1440 * MINUTE_NS

_TEXT, _JSON = Column(object, ""), Column(object, "{}")
_WHOLE, _OPTIONAL = Column(np.int64, 0), Column(np.int64, NULL)
_REAL, _FLAG = Column(np.float64, np.nan), Column(np.bool_, False)
_OWNER = {"process": _TEXT, "rank": _WHOLE}
_PERIOD = _OWNER | {"start_ns": _WHOLE, "end_ns": _WHOLE}
PHASE_COLUMNS = tuple(f"{phase}_ns" for phase in PHASES)
_PHASES = dict.fromkeys(PHASE_COLUMNS, _OPTIONAL)
_SPAN = _OWNER | {"start_ns": _WHOLE, "duration_ns": _WHOLE}


class Level(IntEnum):
    """The lowest is given up first."""

    EXACT = 1
    KEPT = 2
    SUMMARY = 3


class StoreTable(Table):
    __slots__ = ()
    FOLDER: ClassVar[str]
    LEVEL = Level.SUMMARY
    FILE_NS = DAY_NS  # one file takes the rows of at most this long
    SCATTERED: ClassVar[tuple[str, ...]] = ()  # numbers that their neighbours say nothing about
    LATER: ClassVar[tuple[str, ...]] = ()  # columns that older files lack

    @property
    def ends(self) -> Array:
        if "end_ns" in self.SCHEMA:
            return self["end_ns"]
        return np.asarray(self["start_ns"] + self["duration_ns"])

    def touching(self, period: Period) -> Self:
        return self.where((self.ends >= period[0]) & (self["start_ns"] <= period[1]))

    def by_start(self) -> Self:
        return self.sorted_by("start_ns")


class Activities(StoreTable):
    FOLDER, LEVEL, FILE_NS = "activities", Level.EXACT, 10 * MINUTE_NS
    SCATTERED = ("duration_ns", "launch_delay_ns", "origin_tid")
    SCHEMA = _SPAN | {
        **dict.fromkeys(("kind", "category", "name", "op", "annotation"), _TEXT),
        **dict.fromkeys(("pid", "device", "tid", "id", "correlation", "op_id"), _WHOLE),
        **dict.fromkeys(("annotation_id", "launch_tid", "origin_tid", "graph_node"), _WHOLE),
        "sequence": _OPTIONAL,
        **dict.fromkeys(("launch_delay_ns", "record_function_id", "event_index"), _OPTIONAL),
        "probability": Column(np.float32, 1.0),
        "gb_per_s": _REAL,
        "args": _JSON,
        "event_fields": _JSON,
    }


class Collectives(StoreTable):
    FOLDER, LEVEL, FILE_NS = "collectives", Level.EXACT, 10 * MINUTE_NS
    SCHEMA = _SPAN | {"name": _TEXT, "group_name": _TEXT}
    SCHEMA |= dict.fromkeys(("group_size", "number", "numbering"), _WHOLE)


class Outlines(StoreTable):
    FOLDER, LEVEL, FILE_NS = "outlines", Level.EXACT, 10 * MINUTE_NS
    SCATTERED = ("duration_ns", "compute_ns", "host_ns", "rest_ns")
    SCHEMA = _OWNER | dict(Outline.SCHEMA)


class Steps(StoreTable):
    FOLDER, FILE_NS = "steps", 10 * MINUTE_NS
    SCHEMA = _SPAN | {"number": _WHOLE, "slow": _FLAG} | {f"{part}_ns": _OPTIONAL for part in PARTS}
    SCHEMA |= {"gpu_pace_ns": _OPTIONAL, "op_coverage": _REAL} | _PHASES
    LATER = ("op_coverage", *PHASE_COLUMNS)

    @property
    def times(self) -> Array:
        """As `Step.time_ns`."""
        return np.where(self["gpu_pace_ns"] > 0, self["gpu_pace_ns"], self["duration_ns"])


class Digests(StoreTable):
    FOLDER, FILE_NS = "digests", 10 * MINUTE_NS
    SCATTERED = ("count", "total_ns", "bytes", "max_ns")
    SCHEMA = _PERIOD | {"answer": _TEXT, "device": _WHOLE, "name": _TEXT}
    SCHEMA |= dict.fromkeys(("count", "total_ns", "bytes"), _WHOLE)
    SCHEMA |= dict.fromkeys(("max_ns", "max_start_ns"), _OPTIONAL)


class Minutes(StoreTable):
    FOLDER = "minutes"
    SCHEMA = _PERIOD | {
        **dict.fromkeys(("activities", "steps", "first_step", "last_step"), _WHOLE),
        **dict.fromkeys(("step_total_ns", "step_median_ns", "step_max_ns"), _WHOLE),
        **dict.fromkeys(("busy_ns", "idle_ns", "exposed_communication_ns"), _WHOLE),
        **dict.fromkeys(("waited_ns", "host_median_ns"), _WHOLE),
        "job": _JSON,
        "op_coverage": _REAL,
        **_PHASES,
    }
    LATER = ("op_coverage", *PHASE_COLUMNS)


class Readings(StoreTable):
    FOLDER = "readings"
    SCHEMA = _PERIOD | {"device": _WHOLE, "name": _TEXT}
    SCHEMA |= dict.fromkeys(("lowest", "mean", "highest"), _REAL)


class Interruptions(StoreTable):
    FOLDER = "interruptions"
    SCHEMA = _PERIOD | {"cause": _TEXT, "time_ns": _WHOLE, "visits": _WHOLE}


class Incidents(StoreTable):
    FOLDER = "incidents"
    SCHEMA = _PERIOD | {"type": _TEXT, "text": _TEXT, "details": _JSON}


class Losses(StoreTable):
    FOLDER = "losses"
    SCHEMA = _PERIOD | {"stage": _TEXT, "reason": _TEXT, "count": _WHOLE}


class Kept(StoreTable):
    """The stretches whose exact activities outlive the others."""

    FOLDER = "kept"
    SCHEMA = _PERIOD | {"reason": _TEXT}


class Processes(StoreTable):
    FOLDER = "processes"
    SCHEMA = _PERIOD | {
        **dict.fromkeys(("host", "name", "command", "job", "trace_id", "group_trace_id"), _TEXT),
        **dict.fromkeys(("helper", "simulated", "summarised", "ended"), _FLAG),
        **dict.fromkeys(("world_size", "gpu_start_ns", "gpu_end_ns"), _OPTIONAL),
        "pid": _WHOLE,
        "agent": _TEXT,
        "details": _JSON,
    }


TABLES = (
    *(Activities, Collectives, Outlines, Steps, Digests, Minutes),
    *(Readings, Interruptions, Incidents, Losses, Kept, Processes),
)
