"""Prometheus's text format, for series whose labels are rendered already.

prometheus-client escapes and sorts the labels of every sample in every scrape, which at the cap
takes over 100 ms with the GIL held.
"""

import re
from collections.abc import Iterable, Iterator, Mapping

from ...stream.columns.table import Array
from ...stream.model.tally import COUNT, NS
from ...stream.model.text import printable

PREFIX = "kinestream_"


def label_value(text: str) -> str:
    """With control characters spelled out, except the newline, which the format can escape."""
    return text if text.isprintable() else "\n".join(map(printable, text.split("\n")))


def escape(value: str) -> str:
    return value.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")


def label_text(**labels: object) -> str:
    return ",".join(f'{name}="{escape(label_value(str(value)))}"' for name, value in labels.items())


def _heading(name: str, help_text: str, metric_type: str) -> str:
    return f"# HELP {PREFIX}{name} {help_text}\n# TYPE {PREFIX}{name} {metric_type}\n"


def as_openmetrics(text: str) -> str:
    """There a counter's family is named without its suffix."""
    return re.sub(r"^(# (?:HELP|TYPE) \w+)_total ", r"\1 ", text, flags=re.MULTILINE)


def samples(name: str, help_text: str, values: Iterable[tuple[str, float]]) -> Iterator[str]:
    """A counter if the name ends as one's does, and otherwise a gauge."""
    yield _heading(name, help_text, "counter" if name.endswith("_total") else "gauge")
    yield "".join([f"{PREFIX}{name}{{{labels}}} {value}\n" for labels, value in values])


def single(name: str, help_text: str, value: float) -> str:
    """A metric with no labels."""
    return f"{next(samples(name, help_text, ()))}{PREFIX}{name} {value}\n"


def histograms(
    name: str,
    help_text: str,
    bounds_ns: Array,
    labels: list[str],
    values: Array,
    exemplars: Mapping[tuple[str, int], str] | None = None,
) -> Iterator[str]:
    yield _heading(name, help_text, "histogram")
    bounds = [*(str(bound / 1e9) for bound in bounds_ns.tolist()), "+Inf"]
    buckets, name = values[:, NS + 1 :].cumsum(axis=1).tolist(), PREFIX + name
    for own, row, counts in zip(labels, values.tolist(), buckets, strict=True):
        for at, (bound, count) in enumerate(zip(bounds, counts, strict=True)):
            exemplar = exemplars.get((own, at), "") if exemplars else ""
            yield f'{name}_bucket{{{own},le="{bound}"}} {count}{exemplar}\n'
        yield f"{name}_count{{{own}}} {row[COUNT]}\n{name}_sum{{{own}}} {row[NS] / 1e9}\n"
