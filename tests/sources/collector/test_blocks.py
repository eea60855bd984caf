"""A block of a second holds ten times what one shipment does, and comes that much later."""

import numpy as np
import pytest
from kinestream.sources.collector import frames
from kinestream.sources.collector.decoder import Decoder
from kinestream.sources.collector.stacks.inside import InsideStacks
from kinestream.sources.collector.texts import TextType
from kinestream.stream.link.correlator import Correlator
from kinestream.stream.model.activity import activities
from kinestream.stream.model.kinds import Kind
from kinestream.stream.model.process import COLLECTOR, Process
from kinestream.stream.model.stacks import StackNeeds

SECOND = 10**9


def records(count, kind, **fields):
    made = np.zeros(count, frames.RECORD)
    made["kind"], made["start_ns"], made["end_ns"] = kind, 10, 20
    for name, values in fields.items():
        made[name] = values
    return made


def linked(texts, *parts):
    raw = frames.RawShipment(
        100, 0, (0,) * 5, 1, 0, frames.COMPLETE | frames.GPU_ON, np.concatenate(parts), texts
    )
    shipment = Decoder(Process(1, origin=COLLECTOR), print).decode(raw, 0)
    return list(activities(Correlator().feed(shipment)))


def test_a_launch_keeps_its_op_among_the_correlation_records_of_calls_that_are_not_shipped():
    found = linked(
        [(1, TextType.PLAIN, b"aten::mm")],
        records(1, Kind.CPU_OP, id=7, name=1),
        records(59_000, frames.EXTERNAL, id=np.arange(1, 59_001), value=7),
        records(1, Kind.CUDA_RUNTIME, id=1),
        records(1, Kind.KERNEL, id=1),
    )
    assert [own.op for own in found if own.kind == Kind.KERNEL] == ["aten::mm"]


def test_each_wait_finds_its_own_record_of_an_event_that_is_used_again_and_again():
    recorded = np.arange(1, 1000, 2)
    found = linked(
        [(1, TextType.SYNC, bytes([2, 0, 0, 0, 1, 0, 0, 0]))],
        records(500, frames.CUDA_EVENT, id=recorded, value=5, tid=9),
        records(500, Kind.CUDA_RUNTIME, id=recorded + 1),
        records(500, Kind.CUDA_SYNC, id=recorded + 1, value=5, name=1, detail=1),
    )
    waits = [own.metadata for own in found if own.kind == Kind.CUDA_SYNC]
    assert [own["wait_on_cuda_event_record_corr_id"] for own in waits] == recorded.tolist()


@pytest.mark.parametrize(("quiet_ns", "is_asked"), [(0, False), (2 * SECOND, True)])
def test_stacks_are_taken_of_a_job_that_stalls_and_not_of_one_that_we_hear_late(quiet_ns, is_asked):
    orders, heard_ns = [], 100 * SECOND
    needs = StackNeeds(progress_ns=heard_ns - quiet_ns, clock_ns=heard_ns)
    InsideStacks(orders.append).ask(needs, 0, heard_ns + 2 * SECOND)
    assert bool(orders) == is_asked
