"""Accounts for a window of one process's time. Every answer about time comes from here.

What a moment counts as does not depend on where the window ends, so windows add up.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...columns.intervals import flatten_innermost, union
from ...model.digest import Tables
from ...model.extent import CPU
from ...model.kinds import Kind
from ...model.latencies import family_of
from ...model.losses import Loss
from ...model.rows import NO_ROWS, Rows
from ...model.tally import tally_of
from ..tables.classify import Role
from .idle import Explanation
from .split import PARTS, Split
from .symptoms import Symptoms


class Window(NamedTuple):
    start_ns: int
    end_ns: int
    devices: Sequence[int]  # the GPUs whose time counts, or else CPU for the main thread's
    main_tid: int
    work: Rows  # all that overlaps it, and each device's last before it and first after it
    spans: Rows  # all that overlap it, each with a `role`
    stretches: Rows = NO_ROWS  # in which ops were observed or were not, under a budget
    losses: Sequence[Loss] = ()


class DeviceAccount(NamedTuple):
    device: int
    split: Split
    gaps: Rows
    as_seen: Explanation  # as if every op had been observed
    explanation: Explanation
    symptoms: Symptoms


class Account(NamedTuple):
    """The tables, and the periods behind them, for steps, estimates and lines of code."""

    tables: Tables
    devices: list[DeviceAccount]
    annotated: Rows  # ordered, disjoint stretches, each with the main thread's innermost annotation


def account(window: Window) -> Account:
    annotated = _annotated_on(window.spans, window.main_tid)
    accounts = [_account_device(window, device, annotated) for device in window.devices]
    tables: Tables = {}
    for device, split, _, _, explanation, symptoms in accounts:
        tables["idle", device] = explanation.between(window.start_ns, window.end_ns)
        tables["symptoms", device] = symptoms.tally()
        if device != CPU:
            (totals,) = split.between(np.array(split.period)).tolist()
            tables["split", device] = tally_of(dict(zip(PARTS, totals, strict=True)))
            if no_data_ns := split.no_data_ns:
                tables["no_data", device] = tally_of({"": no_data_ns})
    return Account(tables, accounts, annotated)


def _account_device(window: Window, device: int, annotated: Rows) -> DeviceAccount:
    work, main_tid = window.work.where(window.work["device"] == device), window.main_tid
    # With no GPU there is no busy time to be unsure of, and a loss is a cause like the others.
    split = Split(work, window.start_ns, window.end_ns, () if device == CPU else window.losses)
    gaps = split.gaps(main_tid)
    explanation = as_seen = Explanation(gaps, window.spans, main_tid, window.losses)
    if len(unobserved := window.stretches.where(window.stretches["probability"] == 0)):
        explanation = as_seen.unobserved_in(*union(unobserved["start_ns"], unobserved["end_ns"]))
    symptoms = Symptoms(split, gaps, explanation, window.spans, annotated, main_tid)
    return DeviceAccount(device, split, gaps, as_seen, explanation, symptoms)


def _annotated_on(spans: Rows, tid: int) -> Rows:
    own = spans.where((spans["kind"] == Kind.USER_ANNOTATION.value) & (spans["tid"] == tid))
    if not len(own) or not len(own := own.where(own["role"] != Role.STEP.value)):
        return NO_ROWS
    starts, ends, at = flatten_innermost(own["start_ns"], own["end_ns"])
    return Rows({"start_ns": starts, "end_ns": ends, "name": family_of.column(own["name"])[at]})
