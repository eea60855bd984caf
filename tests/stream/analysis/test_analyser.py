"""The answers, against brute force and on a made-up clock."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kinestream.stream.analysis.tables.classify import kernel_class
from kinestream.stream.model.digest import Cut
from kinestream.stream.model.kinds import Kind
from kinestream.stream.model.losses import Loss
from kinestream.stream.model.metadata import encode_metadata
from kinestream.stream.model.process import COLLECTOR, Process

from tests.activities import MS, SECOND, Driver, annotation, kernel, span

UNIT = 100 * MS
SORTS = {"gemm": Kind.KERNEL, "ncclKernel": Kind.KERNEL, "Memcpy HtoD": Kind.GPU_MEMCPY}
work = st.tuples(
    st.sampled_from(list(SORTS)), st.integers(5, 60), st.integers(1, 12), st.integers(0, 5)
)


@given(st.lists(work, min_size=1, max_size=14), st.lists(st.integers(0, 80), max_size=6))
def test_split_equals_brute_force_and_never_falls_however_work_is_shipped(pieces, beats):
    driver, left = Driver(), list(pieces)
    for at in [*sorted(beats), 90]:
        done, left = ([p for p in left if (p[1] + p[2] <= at) == is_done] for is_done in (1, 0))
        rows = [
            kernel(name, start * UNIT, (start + size) * UNIT, (start - wait) * UNIT, SORTS[name])
            for name, start, size, wait in done
        ]
        settled = min([at, *(start - wait for _, start, _, wait in left)])
        driver.ship(
            at * UNIT, *rows, settled_ns=settled * UNIT, has_more_work=bool(left), final=at == 90
        )
    compute, talk, copy = (
        {
            tick
            for name, start, size, _ in pieces
            if name == sort
            for tick in range(start, start + size)
        }
        for sort in SORTS
    )
    busy = compute | talk | copy
    idle = max(busy) + 1 - min(busy) - len(busy)
    sizes = {"busy": busy, "compute": compute, "communication": talk, "copy": copy}
    sizes |= {"exposed_communication": talk - compute, "idle": range(idle)}
    assert driver.table("split") == {key: len(own) * UNIT for key, own in sizes.items() if own}
    assert sum(driver.table("idle").values()) == idle * UNIT
    assert all((one.values >= 0).all() for d in driver.digests for one in d.tables.values())


doing = st.tuples(
    st.sampled_from(["gc", "data_loading", "sync", "op", "annotation"]),
    st.integers(0, 40),
    st.integers(1, 20),
)


@given(st.lists(doing, max_size=8), st.sets(st.integers(1, 49), max_size=6))
def test_each_idle_nanosecond_has_the_cause_that_ranks_highest(spans, starts):
    makers = {
        "gc": lambda *times: span("Python GC", *times, Kind.PYTHON_GC, tid=9),
        "data_loading": lambda *times: annotation("enumerate(DataLoader)#Iter.__next__", *times),
        "sync": lambda *times: span("cudaStreamSynchronize", *times, Kind.CUDA_RUNTIME),
        "op": lambda *times: span("aten::mm", *times),
        "annotation": lambda *times: annotation("forward", *times),
    }
    starts |= {0, 50}
    rows = [makers[cause](start, start + size) for cause, start, size in spans]
    rows += [kernel("k", start, start + 1) for start in starts]
    driver = Driver()
    driver.ship(99, *rows, span("aten::elsewhere", 0, 60, tid=2), final=True)
    expected = Counter()
    for tick in set(range(50)) - starts:
        active = {cause for cause, start, size in spans if start <= tick < start + size}
        cause = next((cause for cause in makers if cause in active), "python")
        expected[cause + {"op": ":aten::mm", "annotation": ":forward"}.get(cause, ":")] += 1
    assert driver.table("idle") == expected


def test_idle_names_the_outer_op_the_inner_annotation_and_the_main_thread_behind_autograd():
    driver = Driver()
    driver.ship(
        200,
        kernel("first", 0, 10),
        annotation("step", 0, 200),
        annotation("augment", 10, 30),
        span("aten::linear", 40, 60),
        span("aten::addmm", 45, 55),
        span("MmBackward0", 70, 90, tid=2),
        kernel("second", 85, 100, launch=80, launch_tid=2),
        kernel("queued", 103, 110, launch=88, launch_tid=2),
        kernel("after a drop", 150, 160),
        losses=(Loss("collector", "backlog_full", 5, 120, 140),),
        final=True,
    )
    assert driver.table("idle") == {
        "annotation:augment": 20,
        "annotation:step": 10 + 10 + 10 + 10,
        "op:aten::linear": 20,
        "op:MmBackward0": 10,
        "launch:": 5 + 3,
    }
    assert driver.table("no_data") == {"": 20}
    assert driver.table("split")["idle"] == sum(driver.table("idle").values())


def test_gap_that_is_still_open_is_counted_and_one_behind_a_held_buffer_is_not():
    idle, stuck = Driver(), Driver()
    for driver in (idle, stuck):
        driver.ship(SECOND, kernel("k", 0, SECOND))
    for at in range(2, 9):
        loading = [annotation("load_batch", SECOND, at * SECOND)]
        idle.ship(at * SECOND, open_spans=loading)
        stuck.ship(at * SECOND, settled_ns=SECOND)
    # Its last second waits for the launch that ends it.
    assert idle.table("idle") == {"data_loading:": 6 * SECOND}
    assert stuck.table("idle") == {}


def test_work_that_comes_later_than_promised_is_still_busy_time_once():
    driver = Driver()
    driver.ship(5 * SECOND, kernel("k", 0, SECOND))
    driver.ship(6 * SECOND, kernel("late", SECOND // 2, 2 * SECOND), final=True)
    assert driver.table("split")["busy"] == 2 * SECOND


def test_step_owns_the_work_that_it_launched_even_if_the_gpu_runs_behind():
    driver = Driver()
    driver.ship(
        400,
        annotation("ProfilerStep#1", 0, 100),
        annotation("ProfilerStep#2", 100, 200),
        kernel("gemm", 50, 150, launch=10),
        kernel("ncclKernel", 170, 300, launch=110),
        final=True,
    )
    first, second = (step.split for step in driver.total.steps)
    assert (first["busy"], first["idle"], first["communication"]) == (100, 0, 0)
    assert (second["busy"], second["idle"], second["exposed_communication"]) == (130, 20, 130)


def serve(seconds, has_span=True):
    """The last of four calls, each after a lull. Its GPU is busy for a tenth of the time."""
    driver, at = Driver(), 0
    for number in range(4):
        start = at = at + SECOND
        for _ in range(seconds * 4):
            work = kernel("k", at + 10 * MS, at + 35 * MS)
            at += 250 * MS
            driver.ship(at, work, open_spans=[annotation("generate", start, at)] * has_span)
        step = annotation(f"ProfilerStep#{number}", start, at), annotation("generate", start, at)
        driver.ship(at + 1, *step)
    driver.ship(at + 2 * SECOND, final=True)
    return driver.total.steps[-1]


@pytest.mark.parametrize("seconds", [1, 4, 25])
def test_a_step_after_a_lull_has_all_its_time_however_long_it_is(seconds):
    split = serve(seconds).split
    assert (split["busy"], split["idle"]) == (seconds * 100 * MS, seconds * 900 * MS)


def test_a_step_whose_start_was_taken_for_the_lull_has_no_split():
    assert serve(4, has_span=False).split == {}


def run_steps(durations_ms, **options):
    driver, at = Driver(**options), 0
    for number, duration in enumerate(durations_ms):
        start, at = at, at + duration * MS
        rows = annotation(f"ProfilerStep#{number}", start, at), kernel("k", at - 20 * MS, at)
        driver.ship(at, *rows, annotation("checkpoint", start, at - 30 * MS))
    driver.ship(at + 1, final=True)
    return driver.total.incidents


def test_only_a_step_far_slower_than_its_neighbours_is_an_incident():
    (slow,) = run_steps([9000, *[100] * 8, 5000, 110, 250, 100])
    assert (slow.type, slow.details["step"], slow.details["name"]) == ("slow_step", 9, "checkpoint")
    assert slow.text == "step 9 took 5.0 s, not 100.0 ms; 5.0 s went to annotation checkpoint"
    assert run_steps([100, 900, 150, 1200, 120, 130, 1000, 140, 110, 1300]) == []
    assert run_steps([*[100] * 8, 5000], slow_step_factor=0) == []


def wait_in(*spans, beside=(), training=False, lag=False, seconds=100, **more):
    process = Process(1, origin=COLLECTOR, gpu_status="on")
    driver = Driver(process)
    driver.ship(SECOND, annotation("Optimizer.step#SGD.step" if training else "warm up", 0, 1))
    for at in range(2 * SECOND, seconds * SECOND, SECOND):
        process.gpu_lag_ns = lag * (at - SECOND)
        rows = [make(at) for make in beside]
        driver.ship(at, *rows, open_spans=[make(name, SECOND, at) for make, name in spans], **more)
    return driver


@pytest.mark.parametrize(
    ("spans", "more", "cause"),
    [
        ([(annotation, "train"), (span, "aten::item")], {}, "op"),
        ([(span, "aten::item")], {"beside": [lambda at: span("log", at - 1, at, tid=2)]}, "op"),
        ([(annotation, "enumerate(DataLoader)#Iter.__next__")], {}, "data_loading"),
        ([(annotation, "gloo:all_reduce")], {}, "collective"),
        ([(annotation, "train")], {"training": True}, "annotation"),
        ([], {"lag": True}, "gpu"),
        # None of these is a hang.
        ([], {}, None),
        ([(annotation, "wait for a request")], {}, None),
        ([(span, "aten::item")], {"seconds": 55}, None),
        ([(span, "aten::item")], {"blind": True}, None),
        ([(span, "Torch-Compiled Region")], {"beside": [lambda at: span("mm", at - 1, at)]}, None),
        ([(annotation, "compile_inner (dynamo_timed)")], {"training": True}, None),
        ([], {"lag": True, "beside": [lambda at: kernel("k", at - 1, at)]}, None),
    ],
)
def test_hangs_are_told_from_waiting(spans, more, cause):
    total = wait_in(*spans, **more).total
    assert [one.details["cause"] for one in total.incidents] == [cause] * bool(cause)
    if cause:
        assert 95 * SECOND < total.hang.end_ns - total.hang.start_ns < 100 * SECOND
        stacks = [[one["name"] for one in own["spans"]] for own in total.hang.details["threads"]]
        assert stacks == [[name for _, name in spans]] * bool(spans)


def test_silent_process_hangs_and_recovers():
    driver = wait_in(seconds=3)
    digests = [driver.analyser.tick(SECOND) for _ in range(70)]
    (hang,) = [one for digest in digests if digest for one in digest.incidents]
    assert hang.details["cause"] == "silent"
    after = driver.ship(72 * SECOND).digest
    assert (after.hang, [one.type for one in after.incidents]) == (None, ["hang_ended"])


@pytest.mark.parametrize("step", [3600 * SECOND, -3600 * SECOND])
def test_step_of_the_wall_clock_is_no_hang_no_slow_step_and_no_idle_time(step):
    driver, before = Driver(), 9000 * SECOND
    for beat in range(1, 21):
        at = (9000 + beat) * SECOND + step * (beat > 10)
        rows = kernel("k", at - SECOND, at), annotation(f"ProfilerStep#{beat}", min(before, at), at)
        spans = [span("aten::wait", 9000 * SECOND, at, tid=2)]
        driver.ship(at, *rows, open_spans=spans, steady_ns=beat * SECOND, final=beat == 20)
        before = at
    assert driver.total.incidents == []
    assert driver.table("split") == {"busy": 20 * SECOND, "compute": 20 * SECOND}


@pytest.mark.parametrize("ends_with_beat", [11, 13])
@pytest.mark.parametrize("is_a_stall", [False, True])
def test_request_is_slow_for_an_hour_that_passed_but_not_for_one_that_was_skipped(
    ends_with_beat, is_a_stall
):
    driver, began = Driver(hang_seconds=0), 9010 * SECOND - 10 * MS
    for beat in range(1, 21):
        hour = 3600 * SECOND * (beat > 10)
        at, rows, spans = (9000 + beat) * SECOND + hour, [], []
        if beat < 10:
            rows = [
                annotation("request", at - n * 100 * MS, at - n * 100 * MS + 20 * MS)
                for n in (3, 2)
            ]
        if 10 <= beat <= ends_with_beat:
            (rows if beat == ends_with_beat else spans).append(annotation("request", began, at))
        steady_ns = beat * SECOND + hour * is_a_stall
        driver.ship(at, *rows, open_spans=spans, steady_ns=steady_ns, final=beat == 20)
    # By the steady clock, it was open from the tenth beat.
    passed_ns = (ends_with_beat - 10 + 3600 * is_a_stall) * SECOND + 10 * MS
    told_ns = sum(one.end_ns - one.start_ns for one in driver.total.incidents)
    assert passed_ns - 2 * SECOND < told_ns <= passed_ns


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("ampere_sgemm_128x64_nn", "matmul"),
        ("nvjet_tst_64x64_64x16_2x1_2cta_v_bz_bias_TNT", "matmul"),
        ("triton_tem_fused_addmm_0", "matmul"),
        ("Cijk_Alik_Bljk_BBS_BH", "matmul"),
        ("sm80_xmma_fprop_implicit_gemm_indexed_tf32", "convolution"),
        ("void pytorch_flash::flash_fwd_kernel<Flash_fwd_kernel_traits<64>>()", "attention"),
        ("fmha_cutlassF_f16_aligned_64x64<cutlass::gemm::GemmShape>", "attention"),
        ("ncclDevKernel_AllGather_RING_LL(ncclDevKernelArgs)", "communication"),
        ("multimem_all_reduce_kernel<bf16>", "communication"),
        ("at::native::vectorized_elementwise_kernel<4, convert>", "elementwise"),
        ("triton_poi_fused_convolution_relu_3", "elementwise"),
        ("triton_poi_fused_all_reduce_0", "elementwise"),
        ("triton_red_fused_all_gather_into_tensor_addmm_2", "other"),
        ("triton_per_fused__scaled_dot_product_flash_attention_1", "other"),
        ("triton_tem_fused_mm_reduce_scatter_tensor_4", "matmul"),
        ("triton_all_reduce_kernel", "communication"),  # a user's own
        ("small_reduce_kernel", "other"),
        ("at::native::reduce_kernel<512, 1, symmetric>", "other"),
    ],
)
def test_kernel_classes(name, expected):
    assert kernel_class[name] == expected


@pytest.mark.parametrize(
    ("name", "elements", "on_bus"),
    [  # the factors of nccl-tests, for four ranks
        ("allreduce", (100, 100), 400 * 2 * 3 / 4),
        ("_allgather_base", (100, 400), 1600 * 3 / 4),
        ("gather", (100, 400), 1600 * 3 / 4),
        ("scatter", (400, 100), 1600 * 3 / 4),
        ("broadcast", (100, 100), 400),
        ("sendrecv", (100, 100), 400),
    ],
)
def test_bytes_on_the_bus(name, elements, on_bus):
    fields = dict(zip(("In msg nelems", "Out msg nelems"), elements, strict=True))
    fields |= {"Collective name": name, "dtype": "Float", "Group size": 4}
    driver = Driver()
    driver.ship(
        SECOND, kernel("ncclDevKernel", 0, MS, metadata=encode_metadata(fields)), final=True
    )
    assert list(driver.total.tables["bus", 0].column(2).values()) == [on_bus]


def test_a_slow_step_on_two_gpus_is_told_in_the_time_of_one():
    driver, at = Driver(), 0
    for number, length in enumerate([50 * MS] * 8 + [SECOND, 50 * MS]):
        work = [
            kernel("gemm", at + length - ns, at + length, device=device)
            for device, ns in enumerate((10 * MS, 5 * MS))
        ]
        step = annotation(f"ProfilerStep#{number}", at, at := at + length)
        driver.ship(at, step, *work, final=number == 9)
    (incident,) = driver.total.incidents
    assert incident.text == "step 8 took 1.0 s, not 50.0 ms; 990.0 ms went to plain Python"


@pytest.mark.parametrize("has_dropped", [True, False])
def test_steps_whose_ends_were_dropped_are_not_one_slow_step(has_dropped):
    driver, ends = Driver(), [*range(0, SECOND + 1, SECOND // 10), 3 * SECOND]
    names = [f"ProfilerStep#{number}" for number in range(1, len(ends))]
    losses = (Loss("collector", "backlog_full", 9, SECOND, 3 * SECOND),) * has_dropped
    driver.ship(3 * SECOND, annotation(names, ends[:-1], ends[1:]), losses=losses, final=True)
    assert len(driver.total.incidents) == len(driver.total.steps) - 10 == (not has_dropped)


def test_gpu_is_not_idle_while_a_capture_has_switched_its_kinds_off():
    driver = Driver()
    for at in range(1, 11):
        driver.analyser.collects_gpu_work = is_on = not 3 <= at <= 8
        work = [kernel("k", (at - 1) * SECOND, at * SECOND)] * is_on
        driver.ship(at * SECOND, *work, final=at == 10)
    assert driver.table("split") == {"busy": 4 * SECOND, "compute": 4 * SECOND}


def test_a_stream_that_is_continued_keeps_the_steps_after_its_last_gpu_work():
    driver = Driver(Process(1, cut=Cut((0, 150), whole_steps_only=False)))
    steps = [annotation(f"ProfilerStep#{n}", 100 * n - 150, 100 * n - 50) for n in (1, 2, 3)]
    driver.ship(250, kernel("k", 100, 150), *steps, final=True)
    assert [step.number for step in driver.total.steps] == [1, 2, 3]
    assert driver.table("split")["idle"] == 100
