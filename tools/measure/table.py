"""Measures, and prints the result as a Markdown table."""

import platform
import statistics
from collections import Counter
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

from ...stream.model.text import duration_text, printable
from ...stream.runtime.observers import say
from .runs import Seen, Timing, seen_in, timed, traced

NAMES = {"eager": "eager", "launch_bound": "launch-bound", "graph": "CUDA graph"}
MODES = {"Alone": None, "Every op": ("--budget", "none"), "--budget 1": ("--budget", "1")}


def _agreement(ours: Seen, theirs: Seen, has_gpu: bool) -> list[str]:
    """How many of torch.profiler's kernels or ops we have, and how many with the same op."""
    own, other = (Counter(name for name, _ in seen.elements()) for seen in (ours, theirs))
    extra = f", and {more:,} more" if (more := (own - other).total()) else ""
    names = f"{(own & other).total():,} of {other.total():,}{extra}"
    return [names, f"{(ours & theirs).total():,} of {other.total():,}"] if has_gpu else [names]


def _expected(events: list[Any], name: str) -> Seen:
    """torch.profiler gives a graph's kernels no op, so they should have those of its eager twin."""
    seen = seen_in(events, name)
    if name != "graph":
        return seen
    ops = dict(seen_in(events, "launch_bound").keys())
    return Counter((kernel, ops.get(kernel)) for kernel, _ in seen.elements())


def _rows(
    runs: dict[str, list[Timing]], events: tuple[list[Any], list[Any]]
) -> Iterator[list[str]]:
    has_gpu = bool(runs["Alone"][0].gpu)
    compared = ["Same kernels", "Same links"] if has_gpu else ["Same ops"]
    yield ["Workload", "Step alone", "Noise", *list(MODES)[1:], *compared]
    for name, label in NAMES.items():
        if name not in runs["Alone"][0].step_s:
            yield [label, "needs a GPU", *["-"] * (len(MODES) + len(compared))]
            continue
        alone, *profiled = ([run.step_s[name] for run in own] for own in runs.values())
        usual_s = statistics.mean(alone)
        yield [
            label,
            duration_text(usual_s * 1e9),
            f"{(max(alone) - min(alone)) / usual_s:.1%}" if len(alone) > 1 else "-",
            *(f"{statistics.mean(own) / usual_s:.3f}x" for own in profiled),
            *_agreement(seen_in(events[0], name), _expected(events[1], name), has_gpu),
        ]


def print_measurements(python: str, seconds: float = 3.5, rounds: int = 2) -> int:
    """Each workload runs for `seconds` in each mode and round."""
    say("measuring; this takes one to three minutes")
    events = traced(python, list(NAMES))
    runs: dict[str, list[Timing]] = {mode: [] for mode in MODES}
    for turn in range(rounds):
        # There and back, so that a machine which warms up favours no mode.
        for mode in list(MODES)[:: -1 if turn % 2 else 1]:
            runs[mode].append(timed(python, list(NAMES), seconds, MODES[mode]))
    first = runs["Alone"][0]
    machine = f"{platform.system()} {platform.machine()}, {first.gpu or 'no GPU'}"
    print(printable(f"kinestream {version('kinestream')}, PyTorch {first.torch}, {machine}"))
    rows = list(_rows(runs, events))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    print("", *(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows), "", sep="\n")
    print("Noise is the difference between runs alone. Same means the same as in torch.profiler.")
    if first.gpu:
        print("A graph's links are compared with those of the same ops, run eagerly.")
        print("Both slowdowns include CUPTI's own cost, which is outside the budget.")
    else:
        print("There is no GPU, so this is the CPU side only. CUPTI's own cost was not measured.")
    for mode, own in runs.items():
        if any(run.has_dropped for run in own):
            print(f"{mode}: the agent did not keep up, and activities were dropped.")
    return 0
