"""The metrics of one profiled process that are not tables of names."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from ...stream.analysis.incidents.policy import POLICIES
from ...stream.analysis.tables.host import OF_WORKERS
from ...stream.analysis.tables.readings import COUNTER, MAX_COUNTERS
from ...stream.analysis.time.split import PARTS
from ...stream.config.trace_ids import TraceIds
from ...stream.model.digest import Digest
from ...stream.model.extent import CPU
from ...stream.model.host import State
from ...stream.model.process import Process
from ...stream.model.tally import COUNT, HISTOGRAM_WIDTH, OTHER, column_of
from ...stream.model.text import short_label
from .exposition import histograms, label_text, samples
from .families import COSTS, HOST_GAUGES, HOST_TIMES, READINGS, SPLIT, STEP_BUCKETS_NS, THROTTLING

OTHER_PROCESSES = label_text(rank=OTHER, process=OTHER)
REGULAR_PHASES = 4  # that have a series of their own, in one process


def labels_of(process: Process, suffix: str = "") -> str:
    # On a hub, pids repeat from host to host.
    name = f"{process.host}:{process.pid}" if process.origin.is_remote else process.pid
    return label_text(rank=process.rank, process=f"{name}{suffix}")


class ProcessMetrics:
    """All that is exported under one `rank` and `process`."""

    def __init__(self, labels: str) -> None:
        self.labels = labels
        self.living: dict[Process, float] = {}  # each with the seconds for which it has hung
        self.ranks: dict[Process, int] = {}  # as they are in its labels
        self.job, self.startup_s = "", 0.0
        self.counters: dict[str, float] = {}
        self.ended_at = 0.0
        self.devices: dict[int, str] = {}
        self.split: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.readings: dict[tuple[str, str], float] = {}
        self.costs: dict[str, float] = {}
        self.host_times_ns = Counter[str]()
        self.host_gauges: dict[str, float] = {}
        self.is_sampled = False
        self.series = 0  # that are set aside for it
        self.steps = np.zeros(HISTOGRAM_WIDTH, np.int64)
        self.step_parts: Counter[str] = Counter()
        self.phases, self.regular_phases = Counter[str](), Counter[str]()
        self.last_step_s = 0.0
        self.incidents: Counter[str] = Counter()

    @property
    def gpu_lags_ns(self) -> list[int]:
        return [process.gpu_lag_ns for process in self.living if process.gpu_status == "on"]

    def add(self, process: Process, digest: Digest, devices: dict[int, str]) -> None:
        """`devices` has the labels of those in the digest."""
        hang = digest.hang
        self.living[process] = (hang.end_ns - hang.start_ns) / 1e9 if hang else 0.0
        self.ranks[process], self.job = process.rank, process.job
        for device, labels in devices.items():
            if split := digest.tables.get(("split", device)):
                self.split[labels].update(split.column())
            if no_data := digest.tables.get(("no_data", device)):
                self.split[labels]["no_data"] += sum(no_data.column().values())
        for step in digest.steps:
            self.startup_s = self.startup_s if step.number else (step.end_ns - step.start_ns) / 1e9
        if steps := [step for step in digest.steps if step.number]:  # step 0 is the start-up
            durations = np.array([step.time_ns for step in steps])
            buckets = np.bincount(STEP_BUCKETS_NS.searchsorted(durations), minlength=10)
            self.steps += np.append([len(durations), durations.sum()], buckets)
            self.last_step_s = int(durations[-1]) / 1e9
            for step in steps:
                self.step_parts.update(step.split)
                self.phases.update(step.phases)
        for name, time_ns in column_of(digest.tables, "regular_phases").items():
            has_room = name in self.regular_phases or len(self.regular_phases) < REGULAR_PHASES
            self.regular_phases[short_label(name) if has_room else OTHER] += time_ns
        self.host_times_ns.update(column_of(digest.tables, "host_time"))
        if self.labels != OTHER_PROCESSES:  # readings do not add up
            self._read_host(digest)
            for (name, device), value in digest.readings.items():
                if device == CPU and name in COSTS:
                    self.costs[name] = value
                elif name.startswith(COUNTER):
                    self.counters.pop(name, None)
                    self.counters[name] = value
                    if len(self.counters) > MAX_COUNTERS:
                        del self.counters[next(iter(self.counters))]
                elif device in self.devices and len(self.readings) < 20 * len(self.devices):
                    self.readings[name, self.devices[device]] = value

    def _read_host(self, digest: Digest) -> None:
        self.host_gauges.pop("leak_seconds_left", None)  # every digest has it while it lasts
        for name, (_, readings) in HOST_GAUGES.items():
            if found := [
                digest.readings[key, CPU] for key in readings if (key, CPU) in digest.readings
            ]:
                self.host_gauges[name] = min(found)


def incident_counters() -> dict[str, tuple[str, str]]:
    """By type of incident: the counter and its help."""
    return {
        name: policy.metric or (f"{name}_incidents_total", f"Incidents of the type {name}.")
        for name, policy in POLICIES.items()
        if policy.detector or policy.metric
    }


def render_processes(
    processes: list[ProcessMetrics], ids: TraceIds, most_counters: int
) -> Iterator[str]:
    jobs = (
        (f"{label_text(group=own.job or ids.group_trace_id, job_name=own.job)},{own.labels}", 1)
        for own in processes
        if own.labels != OTHER_PROCESSES
    )
    yield from samples("process_info", "Always 1. It names the job of a process.", jobs)
    startups = ((own.labels, own.startup_s) for own in processes if own.startup_s)
    yield from samples("startup_seconds", "From its start to the end of step 0.", startups)
    for reading, (name, help_text) in COSTS.items():
        costs = ((own.labels, own.costs[reading]) for own in processes if reading in own.costs)
        yield from samples(name, help_text, costs)
    for incident_type, (name, help_text) in incident_counters().items():
        counts = ((own.labels, own.incidents[incident_type]) for own in processes)
        yield from samples(name, help_text, counts)
    hangs = ((own.labels, max(own.living.values(), default=0)) for own in processes)
    yield from samples(
        "hang_seconds", "For how long the process has hung; 0 while it does not.", hangs
    )
    lags = ((own.labels, max(lags_ns) / 1e9) for own in processes if (lags_ns := own.gpu_lags_ns))
    yield from samples("gpu_lag_seconds", "Age of the oldest buffer that CUPTI holds.", lags)
    yield from _host(processes)
    yield from _devices(processes)
    yield from _steps([own for own in processes if own.steps[COUNT]])
    regular = (
        (f"{label_text(phase=name)},{own.labels}", time_ns / 1e9)
        for own in processes
        for name, time_ns in own.regular_phases.items()
    )
    yield from samples(
        "regular_phase_seconds_total",
        "Time in what returns regularly, as evaluation does.",
        regular,
    )
    yield from _counters([own for own in processes if own.counters], most_counters)


def _host(processes: list[ProcessMetrics]) -> Iterator[str]:
    read = [(own.labels, own.host_times_ns) for own in processes if own.host_times_ns]
    for row, (name, help_text) in HOST_TIMES.items():
        yield from samples(name, help_text, ((labels, ns[row] / 1e9) for labels, ns in read))
    states = (
        (f'state="{state}",{labels}', ns[OF_WORKERS + state] / 1e9)
        for labels, ns in read
        for state in State
        if OF_WORKERS + state in ns
    )
    yield from samples("loader_seconds_total", "The time of its DataLoader workers.", states)
    living = [(own.labels, own.host_gauges) for own in processes if own.living]
    for name, (help_text, _) in HOST_GAUGES.items():
        values = ((labels, gauges[name]) for labels, gauges in living if name in gauges)
        yield from samples(name, help_text, values)


def _devices(processes: list[ProcessMetrics]) -> Iterator[str]:
    splits = [device for own in processes for device in own.split.items()]
    for part, (name, help_text) in SPLIT.items():
        yield from samples(name, help_text, ((labels, ns[part] / 1e9) for labels, ns in splits))
    yield from samples(
        "gpu_unknown_seconds_total",
        "Time that is neither busy nor idle, since records were lost.",
        ((labels, ns["no_data"] / 1e9) for labels, ns in splits if ns["no_data"]),
    )
    readings = [
        (*key, value) for own in processes if own.living for key, value in own.readings.items()
    ]
    for counter, (name, help_text, scale) in READINGS.items():
        values = ((labels, value * scale) for key, labels, value in readings if key == counter)
        yield from samples(name, help_text, values)
    reasons = (
        (f"{label_text(reason=key.removeprefix(THROTTLING))},{labels}", value)
        for key, labels, value in readings
        if key.startswith(THROTTLING)
    )
    yield from samples(
        "gpu_throttled", "1 while the clocks are held down for this reason.", reasons
    )


def _steps(processes: list[ProcessMetrics]) -> Iterator[str]:
    values = np.array([own.steps for own in processes], np.int64).reshape(-1, HISTOGRAM_WIDTH)
    labels = [own.labels for own in processes]
    yield from histograms(
        "step_duration_seconds", "Step durations.", STEP_BUCKETS_NS, labels, values
    )
    latest = ((own.labels, own.last_step_s) for own in processes)
    yield from samples("last_step_seconds", "The duration of the latest step.", latest)
    yield from samples(
        "step_gpu_seconds_total",
        "The time split of finished steps, over all devices.",
        (
            (f'part="{part}",{own.labels}', own.step_parts[part] / 1e9)
            for own in processes
            for part in PARTS
            if own.step_parts
        ),
    )
    phases = (
        (f'phase="{phase}",{own.labels}', time_ns / 1e9)
        for own in processes
        for phase, time_ns in own.phases.items()
    )
    yield from samples("step_phase_seconds_total", "The time of training steps by phase.", phases)


def _counters(processes: list[ProcessMetrics], most: int) -> Iterator[str]:
    """Each process gets its share, for the counters that it has set last."""
    values = {
        f"{label_text(counter=name, series=series)},{own.labels}": value
        for own in processes[:most]
        for key, value in list(own.counters.items())[-max(most // len(processes), 1) :]
        for name, _, series in [key.removeprefix(COUNTER).rpartition("/")]
    }
    return samples("user_value", "The latest value given to kinestream.counter().", values.items())
