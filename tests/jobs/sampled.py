"""Imported by test jobs: a loop on the simulated GPU that can tell when its ops are observed."""

import collections
import select
import sys
import time

import kinestream
import sim

counts = collections.Counter()


def step(extra=None):
    """Returns whether it was observed. Each kernel is named after its op."""
    is_observed = sim.is_observing()
    with sim.annotation("forward"):
        for name in ("mm", "add", *["clip"] * (counts["mm"] % 10 == 9)):
            with sim.op(f"aten::{name}"):
                sim.launch(name, ns=1000 * len(name))
                time.sleep(0.0002)
            counts[name] += 1
        sim.launch("bare")
        for _ in range(30):
            sim.end(sim.begin("aten::view"))
    if extra:
        extra()
    kinestream.step()
    return is_observed


def until_observed(wanted, times=1, extra=None):
    """Run steps until that many have been observed, or not, each after one of the other sort."""
    before = not wanted
    while times:
        now = step(extra)
        times -= now == wanted and before != wanted
        before = now


def until_unobserved_step():
    """Stop at the start of a step that is not observed."""
    step()
    while sim.is_observing():
        step()


def until_told():
    print("ready", flush=True)
    while not select.select([sys.stdin], [], [], 0)[0]:
        step()
    sys.stdin.readline()
