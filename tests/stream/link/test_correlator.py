import tracemalloc

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from kinestream.stream.link.correlator import STALE_NS, Correlator, Unwrapper
from kinestream.stream.link.gpu_spans import GpuSpans
from kinestream.stream.model.batch import Shipment
from kinestream.stream.model.kinds import Kind
from kinestream.stream.model.process import COLLECTOR, Process
from kinestream.stream.model.rows import NO_TIME, Rows

PROCESS = Process(1, "host")
WAIT_NS = 1000


def ship(*parts, **fields):
    return Shipment(PROCESS, Rows.concat(parts), **fields)


def op(id, name="op", start_ns=0, end_ns=100, kind=Kind.CPU_OP, **more):
    return Rows.of(kind=kind, id=id, name=name, start_ns=start_ns, end_ns=end_ns, **more)


def launch(correlation, start_ns=10, **more):
    return Rows.of(kind=Kind.CUDA_RUNTIME, correlation=correlation, start_ns=start_ns, **more)


def kernel(correlation, start_ns=50, **more):
    return Rows.of(kind=Kind.KERNEL, correlation=correlation, start_ns=start_ns, **more)


def external(correlation, op_id):
    return Rows.of(correlation=correlation, op_id=op_id)


def kernels_of(rows, *columns):
    kernels = rows.where(rows["kind"] == Kind.KERNEL)
    return list(zip(*(kernels[column].tolist() for column in columns), strict=True))


def test_kernel_that_arrives_before_its_launch_waits_for_it():
    correlator = Correlator(WAIT_NS)
    assert not correlator.feed(ship(kernel(7)))
    linked = correlator.feed(ship(op(1), launch(7), externals=external(7, 1)))
    assert kernels_of(linked, "op", "launch_ns") == [("op", 10)]


def test_launch_with_no_op_leaves_at_once_unless_an_earlier_buffer_is_out():
    correlator = Correlator(WAIT_NS)
    assert not correlator.feed(ship(launch(7, buffer=4), kernel(7), buffers_done=3))
    assert kernels_of(correlator.feed(ship(buffers_done=5)), "op_id", "launch_ns") == [(0, 10)]


def test_kernel_whose_launch_never_comes_is_delivered_unlinked_at_the_bound():
    correlator = Correlator(WAIT_NS)
    correlator.feed(ship(kernel(7)))
    assert not correlator.feed(ship(steady_ns=WAIT_NS - 1))
    assert kernels_of(correlator.feed(ship(steady_ns=WAIT_NS)), "op_id", "launch_ns") == [
        (0, NO_TIME)
    ]


def test_waiting_is_bounded_by_count_too():
    correlator = Correlator(WAIT_NS, capacity=16)
    assert correlator.feed(ship(kernel(range(20))))["correlation"].tolist() == [0, 1, 2, 3]
    assert correlator.waiting == 16


def test_launch_is_retained_by_count_and_not_by_age():
    correlator = Correlator(WAIT_NS)
    correlator.feed(ship(op(1), launch(7), externals=external(7, 1)))
    minute_ns = 60 * 10**9
    linked = correlator.feed(ship(kernel(7, start_ns=minute_ns), steady_ns=minute_ns))
    assert kernels_of(linked, "op") == [("op",)]


def test_same_id_hours_later_is_another_launch():
    correlator = Correlator(WAIT_NS)
    correlator.feed(ship(op(1), launch(7), externals=external(7, 1)))
    later_ns = 12 * STALE_NS
    assert not correlator.feed(ship(kernel(7, start_ns=later_ns + 5), steady_ns=later_ns))
    linked = correlator.feed(ship(launch(7, start_ns=later_ns), steady_ns=later_ns))
    assert kernels_of(linked, "op_id", "launch_ns") == [(0, later_ns)]


def test_ids_widen_across_a_wrap_in_either_order():
    top = 1 << 32
    assert Unwrapper().widen(np.array([top - 2, 1, top - 1, 2])).tolist() == [
        top - 2,
        top + 1,
        top - 1,
        top + 2,
    ]


def test_forgotten_op_or_annotation_gives_no_link_and_never_a_wrong_one():
    correlator = Correlator(WAIT_NS, capacity=16)
    outer = op(99, "outer", 0, 0, Kind.USER_ANNOTATION)
    correlator.feed(ship(op(1), op(2, "inner", 5, 15, Kind.USER_ANNOTATION), open_spans=outer))
    crowd = op(range(257, 300), "crowd", 200, 210, Kind.USER_ANNOTATION)
    linked = correlator.feed(
        ship(crowd, launch(7), kernel(7), externals=external(7, 1), open_spans=outer)
    )
    assert kernels_of(linked, "op_id", "annotation") == [(0, "")]


def live(*parts, **fields):
    return Shipment(Process(1, origin=COLLECTOR), Rows.concat(parts), **fields)


def test_launch_from_before_the_clock_was_set_back_does_not_wait_for_it_to_catch_up():
    correlator = Correlator(WAIT_NS)
    correlator.feed(live(op(1, "early", 9000, 9100), watermark_ns=9200))
    late = live(launch(7, 9010), kernel(7, 9050), externals=external(7, 1), watermark_ns=100)
    assert kernels_of(correlator.feed(late), "op") == [("early",)]


def test_annotations_are_found_again_after_the_clock_is_set_back():
    correlator = Correlator(WAIT_NS, capacity=16)
    before = op(range(1, 20), "before", 9000, 9100, Kind.USER_ANNOTATION)
    correlator.feed(live(before, watermark_ns=9200))
    correlator.feed(live(watermark_ns=100))
    after = op(30, "after", 200, 9500, Kind.USER_ANNOTATION)
    again = live(after, launch([7, 8], [210, 9010]), kernel([7, 8], 9600), watermark_ns=9700)
    assert kernels_of(correlator.feed(again), "annotation") == [("after",)] * 2


def test_memory_is_flat_over_100_000_launches_of_an_old_graph():
    correlator, spans = Correlator(capacity=1 << 12), GpuSpans()

    def launch_graphs(first):
        ids = np.arange(first, first + 1000)
        shipment = ship(launch(ids, ids), kernel(ids.repeat(8), ids.repeat(8)))
        linked = correlator.feed(shipment)
        spans.feed(linked, shipment)
        assert (linked["launch_ns"] != NO_TIME).sum() == 8000

    tracemalloc.start()
    try:
        sizes = []
        for first in range(0, 100_000, 1000):
            launch_graphs(first)
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert sizes[-1] - sizes[10] < 50_000  # 8 bytes kept per launch would be 700,000
    assert correlator.waiting == 0


def test_gpu_span_runs_from_first_to_last_work_and_ends_when_the_stream_moves_on():
    correlator, spans = Correlator(), GpuSpans()

    def feed(*parts, **fields):
        shipment = ship(*parts, **fields)
        return spans.feed(correlator.feed(shipment), shipment)

    step = op(1, "step", 0, 40, Kind.USER_ANNOTATION)
    assert not feed(launch(1), kernel(1, 50, end_ns=60), open_spans=step, watermark_ns=20)
    assert not feed(step, launch(2, 30), kernel(2, 70, end_ns=80), watermark_ns=45)
    span = feed(launch(3, 46), kernel(3, 90, end_ns=95), watermark_ns=100)
    assert [span[name].tolist() for name in ("name", "start_ns", "end_ns")] == [
        ["step"],
        [50],
        [80],
    ]


class _Program:
    """A random job: what it records, and the links that are right."""

    def __init__(self, actions):
        self.spans, self.records, self.links = [], [], []
        ops, annotations = {1: [], 2: []}, {1: [], 2: []}
        for number, (tid, action, choice) in enumerate(actions, 1):
            now_ns = 10 * number
            if action in ("op", "annotation"):
                kind = Kind.CPU_OP if action == "op" else Kind.USER_ANNOTATION
                span = {
                    "id": number,
                    "name": f"{action} {number}",
                    "start_ns": now_ns,
                    "end_ns": 10**6,
                    "kind": kind,
                    "tid": tid,
                }
                self.spans.append(span)
                (ops if action == "op" else annotations)[tid].append(span)
            elif action == "end op" and ops[tid]:
                ops[tid].pop()["end_ns"] = now_ns
            elif action == "end annotation" and annotations[tid]:
                annotations[tid].pop(choice % len(annotations[tid]))["end_ns"] = now_ns
            elif action == "launch":
                # Correlation ids overlap the ops' ids on purpose.
                correlation = len(actions) - number
                if ops[tid]:
                    self.records.append(("external", external(correlation, ops[tid][-1]["id"])))
                self.records.append(("row", launch(correlation, now_ns, tid=tid)))
                self.records += [("row", kernel(correlation, now_ns + 3))] * choice
                names = [
                    stack[tid][-1]["name"] if stack[tid] else "" for stack in (ops, annotations)
                ]
                self.links += [(correlation, now_ns, *names)] * choice


_ACTIONS = st.sampled_from(["op", "end op", "annotation", "end annotation", "launch", "launch"])


@given(
    st.lists(st.tuples(st.sampled_from([1, 2]), _ACTIONS, st.integers(0, 3)), max_size=50),
    st.randoms(use_true_random=True),
)
def test_any_order_and_split_within_the_bound_gives_the_same_links(actions, random):
    program, rounds = _Program(actions), random.randint(1, 8)
    watermarks = [*sorted(random.randrange(520) for _ in range(rounds - 1)), 10**6 + 1]
    # Correlation records and calls keep their order across numbered buffers. Kernels go anywhere.
    buffer, placed = 0, []
    for sort, rows in program.records:
        buffer += random.random() < 0.4
        is_kernel = sort == "row" and rows["kind"][0] == Kind.KERNEL
        placed.append((random.randint(0, buffer + 3) if is_kernel else buffer, sort, rows))
    arrives_in = [random.randrange(rounds) for _ in range(buffer + 4)]

    correlator, linked, previous = Correlator(WAIT_NS), [], 0
    for now, watermark_ns in enumerate(watermarks):
        arrived = [one for one in placed if arrives_in[one[0]] == now]
        rows = [
            r.replace(buffer=np.array([number])) for number, sort, r in arrived if sort == "row"
        ]
        rows += [op(**span) for span in program.spans if previous <= span["end_ns"] < watermark_ns]
        random.shuffle(rows)
        still_open = [op(**s) for s in program.spans if s["start_ns"] < watermark_ns <= s["end_ns"]]
        cut, previous = random.randint(0, len(rows)), watermark_ns
        linked.append(correlator.feed(ship(*rows[:cut], watermark_ns=None, steady_ns=now)))
        shipment = ship(
            *rows[cut:],
            externals=Rows.concat(rows for _, sort, rows in arrived if sort == "external"),
            open_spans=Rows.concat(still_open),
            watermark_ns=watermark_ns,
            buffers_done=next((n for n, when in enumerate(arrives_in) if when > now), 999),
            steady_ns=now,
        )
        linked.append(correlator.feed(shipment))

    everything = Rows.concat(linked)
    assert correlator.waiting == 0
    assert len(everything) == len(program.spans) + sum(sort == "row" for sort, _ in program.records)
    assert sorted(kernels_of(everything, "correlation", "launch_ns", "op", "annotation")) == sorted(
        program.links
    )
