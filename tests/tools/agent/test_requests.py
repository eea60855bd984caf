"""Servers: the latency of requests, the slow and the stuck one, and marks from outside."""

import itertools
import json
import math
import re
import sys

import duckdb
import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from tests.browsing import Tab
from tests.support import JOBS, eventually
from tests.traces import Trace

from .test_stacks import lines_of, place


def spans_in(report):
    return {one["name"]: one for one in report["spans"]}


@pytest.mark.parametrize(
    ("server", "slow", "stuck"),
    [("threads", "query_database", "await_reply"), ("asyncio", "query_later", "await_later")],
)
def test_a_server_has_its_latencies_one_slow_request_and_one_hang(
    kinestream, report_on, server, slow, stuck
):
    # With this factor, a busy machine makes no other request slow.
    options = "--hang-seconds", 3, "--slow-step-factor", 10, "--observer", "jsonl"
    job = kinestream("run", *options, "--", sys.executable, JOBS / "servers.py", server)
    eventually(lambda: job.incidents("hang"))
    eventually(lambda: job.metric("span_duration_seconds_count", span="request") == 59)
    assert job.metric("span_duration_seconds_bucket", span="request", le="0.025") == 0
    assert job.metric("user_value", counter="served", series="value") == 59
    assert re.search(
        r"\nrequest +\d+ ", kinestream("top", job.url, "--seconds", 60).succeeds().stdout
    )
    job.tell()
    took_ns, script = sorted(json.loads(job.succeeds().stdout)), (JOBS / "servers.py").read_text()
    assert "incidents: 1 slow span, 1 hang" in job.stderr

    (window,) = job.folder.glob("*Z")
    for source in (job.folder, window):
        report = report_on(source)
        request = spans_in(report)["request"]
        assert request["count"] == 60
        for key, share in (("p50_ns", 0.5), ("p99_ns", 0.99), ("max_ns", 1)):
            assert request[key] == pytest.approx(took_ns[math.ceil(60 * share) - 1], rel=0.05)
        told = [one for one in report["incidents"] if one["type"] != "hang_ended"]
        assert [one["type"] for one in told] == ["slow_span", "hang"]
        found = {one["type"]: one for one in told}
        for sort, number, function in (("slow_span", 30, slow), ("hang", 45, stuck)):
            assert found[sort]["details"]["metadata"] == {"number": number}
            assert lines_of([found[sort]]) == [place(function, script, "servers.py")]
    readings = f"'{job.folder}/store/readings/*.parquet'"
    query = f"SELECT max(highest) FROM {readings} WHERE name = 'counter/served/value'"
    assert duckdb.sql(query).fetchall() == [(60,)]


def test_the_tail_of_the_histogram_and_its_exemplar_lead_to_the_request_and_its_kernels(
    simulate, page
):
    script = """
        import time, kinestream
        for number in range(200):
            with kinestream.span(f"request {number}", number=number):
                for _ in range(3 if number == 120 else 1):
                    sim.launch("decode")
                time.sleep(1.1 if number == 120 else 0.001)
    """
    job = simulate(script, "--linger", 100, "--no-trace", "--observer", "jsonl")
    job.says("serving for")
    (slow,) = eventually(lambda: job.incidents("slow_span", span="request 120", gpu_ns=3000))
    assert 1.1e9 < slow["end_ns"] - slow["start_ns"] < 2e9
    text = job.get("metrics", Accept="application/openmetrics-text; version=1.0.0").decode()
    samples = [one for family in text_string_to_metric_families(text) for one in family.samples]
    buckets = [one for one in samples if one.name == "kinestream_span_duration_seconds_bucket"]
    assert {one.labels["span"] for one in buckets} == {"request N"} and buckets[-1].value == 200
    exemplar = [one.exemplar for one in buckets if one.exemplar][-1]
    assert exemplar.value > 1.1

    def has_selected_it():
        tab.shows("#details .name", "request 120")
        tab.shows("#details h3", "Launched 3")

    tab = Tab(page, f"{job.url}#span={exemplar.labels['span_at']}")
    has_selected_it()
    tab.shows("#events", "(number=120)")
    tab.press("Escape", "0")
    tab.shows("#spans tr", "request N200")
    assert page.locator("#details-section").is_hidden()
    page.locator("#latencies button").last.click()
    has_selected_it()


def test_diff_compares_the_latencies_of_spans(cli, tmp_path):
    for side, duration_us in (("before", 1000), ("after", 100_000)):
        trace = Trace()
        for number in range(10):
            trace.add("user_annotation", f"request {number}", number * 200_000, duration_us)
        options = "--speed", "max", "--trace-dir", side, "--files", "store"
        cli("replay", trace.write(tmp_path / "trace.json"), *options).succeeds()
    (span,) = json.loads(cli("diff", "before", "after", "--json").succeeds().stdout)["spans"]
    assert span["name"] == "request N" and span["p50"]["change_ns"] == pytest.approx(99e6, rel=0.05)
    assert re.search(r"Span, p99.*\nrequest N", cli("diff", "before", "after").succeeds().stdout)


def test_one_span_object_is_shared_by_tasks_that_end_in_any_order(run):
    script = """
        import asyncio, contextlib, kinestream
        shared = kinestream.span("r")
        async def first(begun, entered, ended):
            with shared:
                begun.set()
                await entered.wait()
            ended.set()
        async def second(begun, entered, ended):
            await begun.wait()
            with contextlib.ExitStack() as stack:
                stack.enter_context(shared)
                entered.set()
                await ended.wait()
        async def main():
            events = asyncio.Event(), asyncio.Event(), asyncio.Event()
            await asyncio.gather(first(*events), second(*events))
        asyncio.run(main())
    """
    one, other = run(script).succeeds().traces().of("user_annotation")
    assert one["start_ns"] < other["start_ns"] < one["end_ns"] < other["end_ns"]


def test_functions_are_marked_from_outside_and_a_name_that_never_resolves_is_reported(
    run, cli, report_on, tmp_path
):
    (tmp_path / "engine.py").write_text(
        "class Engine:\n"
        "    def step(self): return 1\n"
        "    @staticmethod\n"
        "    def load(): return 2\n"
        "    @classmethod\n"
        "    async def fetch(cls): return 3\n"
    )
    script = """
        import asyncio, sys, time
        from engine import Engine
        def handle(): return 4
        print(sys.gettrace(), Engine().load(), asyncio.run(Engine.fetch()), handle())
        for number in range(30):
            time.sleep(0.001)
            Engine().step()
    """
    spans = "engine:Engine.load,engine:Engine.fetch,job:handle,engine:Engine.typo,absent:f"
    job = run(script, "--span", spans, "--step", "engine:Engine.step")
    assert job.succeeds().stdout == "None 2 3 4\n"
    assert re.findall(r"warning: (.*)", job.stderr) == [
        "engine:Engine.typo was not marked: engine has no Engine.typo",
        "absent:f was not marked: no Python process has imported its module",
    ]
    report = report_on(job.folder)
    counts = {name: one["count"] for name, one in spans_in(report).items()}
    assert counts == {"Engine.step": 30, "Engine.load": 1, "Engine.fetch": 1, "handle": 1}
    assert len(report["processes"][0]["steps"]) == 30 and not report["incidents"]
    spans = [one for one in job.traces().of("user_annotation") if "ProfilerStep" in one["name"]]
    assert all(step["end_ns"] < later["start_ns"] for step, later in itertools.pairwise(spans))
    refused = cli("run", "--span", "engine.Engine", "--", "true")
    assert refused.status == 2 and "is not module:function" in refused.stderr


def test_marks_leave_the_job_as_it_was(run, tmp_path):
    script = """
        import functools, inspect, pickle, subprocess, sys, cloudpickle, kinestream, torch
        class Base:
            def name(self): return "base"
        class Marked(Base): pass
        class Mixin(Base):
            def name(self): return "mixin"
        class Both(Marked, Mixin): pass
        class Model(torch.nn.Module):
            def forward(self, x): return torch.relu(x)
        model = Model()
        @functools.lru_cache
        def cached(): pass
        def work(x): return torch.neg(x)

        assert (Both().name(), Marked().name()) == ("mixin", "base")
        assert inspect.getfullargspec(Model.forward).args == ["self", "x"]
        assert not list(model.parameters()) and cached.cache_clear
        one = torch.ones(1)
        assert torch.jit.script(model)(one) == model(one) == -torch.jit.script(work)(one)
        for n in range(10):  # more than Dynamo compiles of one code object
            exec(f"@kinestream.span('s')\\ndef add{n}(x): return x + {n}")
            assert torch.compile(eval(f"add{n}"), backend="eager", fullgraph=True)(one) == n + 1
        def plain(): return 7
        load = "import pickle, sys; assert pickle.load(sys.stdin.buffer)() == 7"
        subprocess.run([sys.executable, "-I", "-c", load], input=cloudpickle.dumps(plain), check=1)
        plain(), work(one)
    """
    names = ["Marked.name", "Model.forward", "model", "model.forward", "cached", "work", "plain"]
    job = run(script, "--span", ",".join(f"__main__:{one}" for one in names)).succeeds()
    assert re.findall(r"warning: __main__:(.*)", job.stderr) == [
        "model was not marked: model is a Model, and not a function",
        "model.forward was not marked: model is an object: name the method of its class, Model",
        "cached was not marked: cached is a _lru_cache_wrapper, and not a function",
    ]
    assert job.traces().names("user_annotation").count("Marked.name") == 2


def test_marks_that_cannot_give_what_was_asked_say_so(run):
    script = """
        import asyncio
        routes = []
        def route(function): return routes.append(function) or function
        @route
        def registered(): pass
        def twice(): pass
        def twice(): pass
        async def handle(): await asyncio.sleep(0)
        async def main(): await asyncio.gather(handle(), handle())
        routes[0](), twice(), asyncio.run(main())
    """
    job = run(script, "--span", "job:registered,job:twice", "--step", "job:handle").succeeds()
    assert sorted(job.traces().names("user_annotation")) == ["handle", "handle", "twice"]
    overlap, uncalled = re.findall(r"warning: (.*)", job.stderr)
    assert overlap == "calls of handle overlap, so they are spans and no longer steps"
    assert uncalled.startswith("job:registered was marked, but no call of it was recorded.")


def test_the_model_steps_of_vllm_and_sglang_are_marked_unless_they_have_moved(run, tmp_path):
    modules = {
        "vllm/v1/worker/gpu_worker.py": "class Worker:\n def execute_model(self, output): pass",
        "sglang/srt/managers/scheduler.py": "class Scheduler:\n def renamed(self): pass",
    }
    for path, text in modules.items():
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(text)
    script = """
        import sglang.srt.managers.scheduler, vllm.v1.worker.gpu_worker as module
        for _ in range(3):
            module.Worker().execute_model(None)
    """
    job = run(script).succeeds()
    expected = [*(f"ProfilerStep#{at}" for at in range(3)), *["execute_model"] * 3]
    assert sorted(job.traces().names("user_annotation")) == expected and "warning" not in job.stderr


def test_a_step_of_vllm_has_its_sampling_and_a_call_with_no_tokens_is_none(run, tmp_path):
    (folder := tmp_path / "vllm/v1/worker").mkdir(parents=True)
    (folder / "gpu_worker.py").write_text(
        "import time\nclass Worker:\n"
        " def execute_model(self, scheduler_output): return scheduler_output.pooled\n"
        " def sample_tokens(self, grammar_output): return time.sleep(0.05) or 'sampled'"
    )
    script = """
        from types import SimpleNamespace as Scheduled
        from vllm.v1.worker.gpu_worker import Worker
        worker, usual = Worker(), (8, None)
        for tokens, pooled in usual, (0, "empty"), usual, (0, None), (8, "pooled"), usual:
            scheduled = Scheduled(total_num_scheduled_tokens=tokens, pooled=pooled)
            print(worker.execute_model(scheduler_output=scheduled) or worker.sample_tokens(None))
    """
    job = run(script).succeeds()
    assert job.stdout.split() == ["sampled", "empty", "sampled", "sampled", "pooled", "sampled"]
    spans = job.traces().of("user_annotation")
    steps = [one for one in spans if one["name"].startswith("ProfilerStep#")]
    calls = [one for one in spans if one not in steps]
    ends = [0, *(step["end_ns"] for step in steps)]
    ending_in = [
        [one["name"] for one in calls if before < one["end_ns"] <= end_ns]
        for before, end_ns in itertools.pairwise(ends)
    ]
    assert all(steps[at]["dur"] >= 50_000 for at in (0, 1, 3))
    both = ["execute_model", "sample_tokens"]
    assert ending_in == [both, both, ["execute_model"], both] and len(calls) == 7


def test_the_calls_and_steps_of_serving_libraries_have_their_sizes(run, tmp_path):
    modules = {
        "vllm/v1/worker/gpu_worker.py": "class Worker:\n"
        " def execute_model(self, scheduled): return scheduled.run() or 1",
        "sglang/srt/managers/scheduler.py": "class Scheduler:\n"
        " def run_batch(self, batch): return batch.run()",
        "transformers/__init__.py": "",
        "transformers/generation/utils.py": "class GenerationMixin:\n"
        " def generate(self, inputs=None, *, output, **_): return output",
    }
    for path, text in modules.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    script = """
        from types import SimpleNamespace as Of
        import torch
        from sglang.srt.managers.scheduler import Scheduler
        from transformers.generation.utils import GenerationMixin
        from vllm.v1.worker.gpu_worker import Worker
        class Graph:
            def replay(self): pass
        torch.cuda.CUDAGraph = Graph
        replay = lambda: Graph().replay()

        Worker().execute_model(Of(
            run=replay, total_num_scheduled_tokens=9, num_scheduled_tokens={"a": 8, "b": 1},
            scheduled_new_reqs=[Of(num_computed_tokens=16)],
            scheduled_cached_reqs=Of(num_computed_tokens=[100]),
        ))
        Worker().execute_model(Of(run=bool, total_num_scheduled_tokens=5))
        batch = Of(run=bool, reqs="ab", extend_num_tokens=70, seq_lens_sum=80)
        batch.forward_mode = Of(is_decode=lambda: batch.run is replay)
        Scheduler().run_batch(batch)
        batch.run, batch.seq_lens_sum, batch.seq_lens_cpu = replay, None, torch.tensor([41, 41])
        Scheduler().run_batch(batch=batch)

        model, ids = GenerationMixin(), torch.ones(2, 7, dtype=torch.long)
        model.generate(input_ids=ids[:, :3], output=Of(sequences=ids))
        model.generate(inputs_embeds=torch.ones(2, 5, 8), output=ids)
        model.config = Of(is_encoder_decoder=True)
        model.generate(ids[:, :3], output=ids)
        model.generate("moved", output=None)
    """
    traces = run(script).succeeds().traces()

    def sizes_of(category, *names):
        events = (event for event in traces.of(category) if event["name"] in names)
        others = "External id", "step", "call_ns"
        return [{k: v for k, v in event["args"].items() if k not in others} for event in events]

    steps = [
        {"tokens": 9, "batch_size": 2, "context_tokens": 125, "graph": True},
        {"tokens": 5, "graph": False},
        {"tokens": 70, "batch_size": 2, "context_tokens": 80, "graph": False},
        {"tokens": 2, "batch_size": 2, "context_tokens": 82, "graph": True},
    ]
    assert sizes_of("user_annotation", "execute_model", "run_batch") == steps
    assert sizes_of("instant", "kinestream.model_step") == steps
    assert sizes_of("user_annotation", "generate") == [
        *(
            {"prompt_tokens": prompt, "batch_size": 2, "new_tokens": new}
            for prompt, new in ((3, 4), (5, 7), (3, 6))
        ),
        {},
    ]


def test_generate_is_a_span_and_no_mark_breaks_a_compiled_graph(run, report_on, tmp_path):
    (tmp_path / "layers.py").write_text("def double(x): return 2 * x")
    script = """
        import time, kinestream, layers, torch, transformers
        config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=8)
        model = transformers.GPT2LMHeadModel(config).eval()
        def ban_words(_, scores):
            time.sleep(0.5 if number == 9 else 0)  # ban_words
            return scores
        for number in range(12):
            model.generate(torch.ones(1, 2).long(), max_new_tokens=3, logits_processor=[ban_words])

        def forward(x):
            with kinestream.span("inner"):
                return layers.double(x)
        assert torch.compile(forward, backend="eager", fullgraph=True)(torch.ones(1)) == 2
        forward(1)
    """
    job = run(script, "--span", "layers:double", "--files", "store").succeeds()
    report = report_on(job.folder)
    counts = {name: one["count"] for name, one in spans_in(report).items()}
    assert (counts["generate"], counts["double"], counts["inner"]) == (12, 1, 1)
    (slow,) = report["incidents"]
    assert slow["details"]["metadata"] == {"prompt_tokens": 2, "batch_size": 1, "new_tokens": 3}
    assert slow["details"]["span"] == "generate" and lines_of([slow]) == [
        place("ban_words", script)
    ]
    (process,) = report["processes"]
    assert "<module> (job.py:2)" in [one["label"] for one in process["startup"]["lines"]]


def test_the_allocator_is_read_and_running_out_of_memory_is_an_incident_though_it_is_caught(
    on_cuda,
):
    script = """
        import contextlib, sim, torch
        assert not torch.cuda.is_initialized()
        torch.cuda.set_device(1)
        held = torch.empty(1 << 34, dtype=torch.uint8, device="cuda")
        del held
        held = torch.empty(1 << 33, dtype=torch.uint8, device="cuda")
        def make_cache():
            torch.empty(30 * 10**9, dtype=torch.uint8, device="cuda")
        for _ in range(3):
            with contextlib.suppress(torch.OutOfMemoryError):
                make_cache()
        print(torch.cuda.memory_stats()["num_alloc_retries"], flush=True)
        sim.checkpoint()
    """
    job = on_cuda(script, "--no-trace")
    retries = int(job.line())
    eventually(lambda: job.metric("allocator_retries_total") == retries > 0)
    assert job.metric("allocator_allocated_bytes", device="1") == 1 << 33
    assert [one.value for one in job.samples("allocator_reserved_bytes")] == [1 << 34]
    job.says(r"GPU 1 ran out of memory: 30,00\d MB wanted, 17,180 MB free; at `make_cache`")
    job.says("out-of-memory: saved the flight recorder")
    assert job.metric("out_of_memory_total") == 1
    assert job.succeeds() and list(job.folder.glob("captures/out-of-memory/*/*.gz"))
