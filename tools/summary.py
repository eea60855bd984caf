"""The lines that close a session."""

from collections.abc import Iterator

from ..stream.model.text import duration_text, kernel_label, short_label
from ..stream.runtime.session import Session

TOP_KERNELS = 5


def summary_lines(session: Session) -> Iterator[str]:
    totals, config = session.totals, session.config
    counts = sorted(totals.by_kind.items(), key=lambda item: -item[1])
    kinds = ", ".join(f"{count:,} {kind.label}" for kind, count in counts[:4] if count)
    yield f"{totals.activities:,} activities" + (f" ({kinds})" if kinds else "")
    if totals.gpu_work:
        share = 1000 * totals.linked // totals.gpu_work / 10  # down, so that 100% means all
        what = "simulated GPU activities" if session.simulated else "GPU activities"
        yield f"{share:g}% of {totals.gpu_work:,} {what} linked to an op"
    if top := totals.top_kernels(TOP_KERNELS):
        yield "top kernels, with the ops that launched them:"
    for one in top:
        time = f"{duration_text(one.total_ns):>10} {one.total_ns / max(totals.kernel_ns, 1):>4.0%}"
        op = short_label(one.op) or "no op"
        yield f"{time} {one.count:>8,}x  {kernel_label(one.kernel)} <- {op}"
    dropped = session.ledger.counts()
    reasons = ", ".join(f"{count:,} {stage} {reason}" for (stage, reason), count in dropped.items())
    yield f"dropped: {reasons or 'nothing'}"
    if not config.no_trace:
        files = f"{session.finished_files:,} trace file{'s' * (session.finished_files != 1)}"
        yield f"wrote {files} in {config.trace_dir}"
