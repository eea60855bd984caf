"""The metrics of one profiled process that are not tables of names."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from ...stream.analysis.tables.readings import COUNTER, MAX_COUNTERS
from ...stream.analysis.time.split import PARTS
from ...stream.config.trace_ids import TraceIds
from ...stream.model.digest import CPU, Digest
from ...stream.model.process import Process
from ...stream.model.tally import HISTOGRAM_WIDTH, OTHER
from .exposition import histograms, label_text, samples
from .families import COSTS, READINGS, SPLIT, STEP_BUCKETS_NS, THROTTLING

OTHER_PROCESSES = label_text(rank=OTHER, process=OTHER)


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
        self.split: dict[str, Counter[str]] = {}
        self.readings: dict[tuple[str, str], float] = {}
        self.costs: dict[str, float] = {}
        self.is_sampled = False
        self.series = 0  # that are set aside for it
        self.steps = np.zeros(HISTOGRAM_WIDTH, np.int64)
        self.step_parts: Counter[str] = Counter()
        self.last_step_s = 0.0
        self.incidents: Counter[str] = Counter()

    def add(self, process: Process, digest: Digest) -> None:
        hang = digest.hang
        self.living[process] = (hang.end_ns - hang.start_ns) / 1e9 if hang else 0.0
        self.incidents.update(incident.type for incident in digest.incidents)
        self.ranks[process], self.job = process.rank, process.job
        for step in digest.steps:
            self.startup_s = self.startup_s if step.number else (step.end_ns - step.start_ns) / 1e9
        if steps := [step for step in digest.steps if step.number]:  # step 0 is the start-up
            durations = np.array([step.time_ns for step in steps])
            buckets = np.bincount(STEP_BUCKETS_NS.searchsorted(durations), minlength=10)
            self.steps += np.append([len(durations), durations.sum()], buckets)
            self.last_step_s = int(durations[-1]) / 1e9
            for step in steps:
                self.step_parts.update(step.split)
        if self.labels != OTHER_PROCESSES:  # readings do not add up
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


def render_counters(processes: list[ProcessMetrics], most: int) -> Iterator[str]:
    """Each process gets its share, for the counters that it has set last."""
    own = [one for one in processes if one.counters]
    values = {
        f"{label_text(counter=name, series=series)},{one.labels}": value
        for one in own[:most]
        for key, value in list(one.counters.items())[-max(most // len(own), 1) :]
        for name, _, series in [key.removeprefix(COUNTER).rpartition("/")]
    }
    return samples("user_value", "The latest value given to kinestream.counter().", values.items())


def render_processes(processes: list[ProcessMetrics], ids: TraceIds) -> Iterator[str]:
    yield from samples(
        "process_info",
        "Always 1. It names the job of a process.",
        (
            (f"{label_text(group=one.job or ids.group_trace_id, job_name=one.job)},{one.labels}", 1)
            for one in processes
            if one.labels != OTHER_PROCESSES
        ),
    )
    startups = ((one.labels, one.startup_s) for one in processes if one.startup_s)
    yield from samples("startup_seconds", "From its start to the end of step 0.", startups)
    for part, column in SPLIT.items():
        own = ((labels, ns[part] / 1e9) for one in processes for labels, ns in one.split.items())
        yield from samples(column.name, column.help, own)
    yield from samples(
        "gpu_unknown_seconds_total",
        "Time that is neither busy nor idle, since records were lost.",
        (
            (labels, split["no_data"] / 1e9)
            for process in processes
            for labels, split in process.split.items()
            if split["no_data"]
        ),
    )
    readings = [
        (*key, value) for one in processes if one.living for key, value in one.readings.items()
    ]
    for counter, (name, help_text, scale) in READINGS.items():
        own = ((labels, value * scale) for key, labels, value in readings if key == counter)
        yield from samples(name, help_text, own)
    yield from samples(
        "gpu_throttled",
        "1 while the clocks are held down for this reason.",
        (
            (f"{label_text(reason=key.removeprefix(THROTTLING))},{labels}", value)
            for key, labels, value in readings
            if key.startswith(THROTTLING)
        ),
    )
    for reading, (name, help_text) in COSTS.items():
        own = ((one.labels, one.costs[reading]) for one in processes if reading in one.costs)
        yield from samples(name, help_text, own)
    yield from _steps([one for one in processes if one.steps[0]])
    for name, help_text, incident in (
        ("slow_steps_total", "Steps far slower than their neighbours.", "slow_step"),
        ("slow_spans_total", "Annotations far slower than others of their name.", "slow_span"),
        ("out_of_memory_total", "Times that it ran out of GPU memory.", "out_of_memory"),
        ("hangs_total", "Hangs.", "hang"),
        ("slowdowns_total", "Stretches of steps that stayed slower than usual.", "slowdown"),
    ):
        yield from samples(
            name, help_text, ((one.labels, one.incidents[incident]) for one in processes)
        )
    yield from samples(
        "hang_seconds",
        "For how long the process has hung; 0 while it does not.",
        ((one.labels, max(one.living.values(), default=0)) for one in processes),
    )
    lags = {
        one.labels: [process.gpu_lag_ns for process in one.living if process.gpu_status == "on"]
        for one in processes
    }
    yield from samples(
        "gpu_lag_seconds",
        "Age of the oldest buffer that CUPTI holds.",
        ((labels, max(own) / 1e9) for labels, own in lags.items() if own),
    )


def _steps(processes: list[ProcessMetrics]) -> Iterator[str]:
    values = np.array([one.steps for one in processes], np.int64).reshape(-1, HISTOGRAM_WIDTH)
    labels = [one.labels for one in processes]
    yield from histograms(
        "step_duration_seconds", "Step durations.", STEP_BUCKETS_NS, labels, values
    )
    yield from samples(
        "last_step_seconds",
        "The duration of the latest step.",
        ((one.labels, one.last_step_s) for one in processes),
    )
    yield from samples(
        "step_gpu_seconds_total",
        "The time split of finished steps, over all devices.",
        (
            (f'part="{part}",{one.labels}', one.step_parts[part] / 1e9)
            for one in processes
            for part in PARTS
            if one.step_parts
        ),
    )
