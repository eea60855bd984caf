"""What being profiled costs a real PyTorch job."""

import tempfile
import time
from statistics import median

from ..client.remote import set_paused
from .agents import served
from .clients import watch
from .figures import show
from .jobs import PeerPerOp, PeerTransformer
from .programs import KINESTREAM, TORCH_JOB, alone, alone_once, started


def _per_op() -> None:
    ours, peers = [], []
    with served(one_core=True) as agent, agent.attach(TORCH_JOB) as job:
        for _ in range(3):
            peers.append(PeerPerOp(*alone("add_peer")).added_ns)
            ours += [job.ask("add_observed"), job.ask("add_observed")]
            agent.settle()
        set_paused(agent.url, None, True)
        paused_ns = job.ask("add_observed")
    peer = "torch.profiler", median(peers)
    show("CPU time added per op, shipping included", median(ours), "ns", peer, at_most=peer[1] / 3)
    show("  while paused", paused_ns, "ns")


def _pauses() -> None:
    ours, plain = [], []
    with served(one_core=True) as agent, agent.attach(TORCH_JOB) as job:
        watch(agent)
        with started(TORCH_JOB) as control:
            for _ in range(8):
                agent.settle()
                plain.append(control.ask("longest_pause_ms"))
                ours.append(job.ask("longest_pause_ms"))
    del ours[0], plain[0]  # which warmed up
    peer = "torch.profiler", PeerTransformer(*alone_once("transformer_peer")).pause_ms
    note = f"worst {max(ours):.1f}; alone {median(plain):.1f}, worst {max(plain):.1f}"
    show("longest pause in 600,000 ops", median(ours), "ms", peer, at_most=5, note=note)


def _start_up() -> None:
    def seconds(*prefix: str) -> float:
        began = time.monotonic()
        with started([*prefix, *TORCH_JOB], is_quiet=True) as job:
            job.ask("first_op")
            return time.monotonic() - began

    with tempfile.TemporaryDirectory() as folder:
        run = *KINESTREAM, "run", "--listen", "127.0.0.1:0", "--trace-dir", folder, "--"
        added_s = median(seconds(*run) - seconds() for _ in range(5))
    show("start-up added, to the first op", added_s, "s", at_most=0.5)


def _spans() -> None:
    with served(one_core=True) as agent, agent.attach(TORCH_JOB) as job:
        profiled = job.ask("span_ns")
    for measure, times_ns, key in (
        ("span(), profiled", profiled, "span"),
        ("span() with two metadata fields, profiled", profiled, "with_metadata"),
        ("span(), not profiled", alone("span_ns"), "span"),
    ):
        show(measure, times_ns[key], "ns", ("nullcontext", times_ns["nullcontext"]))


def job_cost() -> None:
    for measure in (_per_op, _pauses, _start_up, _spans):
        measure()
