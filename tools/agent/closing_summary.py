"""The lines that close a session."""

from collections.abc import Iterator

from ...stream.model.losses import dropped_text
from ...stream.model.text import duration_text, kernel_label, short_label
from ...stream.runtime.status import Status

TOP_KERNELS = 5


def summary_lines(status: Status) -> Iterator[str]:
    totals = status.totals
    counts = sorted(totals.by_kind.items(), key=lambda item: -item[1])
    kinds = ", ".join(f"{count:,} {kind.label}" for kind, count in counts[:4] if count)
    yield f"{totals.activities:,} activities" + (f" ({kinds})" if kinds else "")
    if totals.gpu_work:
        share = 1000 * totals.linked // totals.gpu_work / 10  # down, so that 100% means all
        what = "simulated GPU activities" if status.simulated else "GPU activities"
        yield f"{share:g}% of {totals.gpu_work:,} {what} linked to an op"
    if top := totals.top_kernels(TOP_KERNELS):
        yield "top kernels, with the ops that launched them:"
    for one in top:
        time = f"{duration_text(one.total_ns):>10} {one.total_ns / max(totals.kernel_ns, 1):>4.0%}"
        op = short_label(one.op) or "no op"
        yield f"{time} {one.count:>8,}x  {kernel_label(one.kernel)} <- {op}"
    yield dropped_text(status.ledger.listed())
