"""A server whose requests overlap, on an event loop and in a pool: explained, and one selected."""

import json

import kinestream
import pytest

from tests.support import eventually
from tests.tools.agent.test_stacks import lines_of, place

SCRIPT = """
    import asyncio, sys, threading, time, kinestream
    from concurrent.futures import ThreadPoolExecutor
    pool, released = ThreadPoolExecutor(2), threading.Event()
    def load_adapter():
        time.sleep(1)  # load_adapter
    def await_shard():
        released.wait()  # await_shard
    def infer(number):
        sim.launch(f"model {number}", ns=1_000_000)
        if number == 20: load_adapter()
        if number == 40: await_shard()
    async def handle(number):
        with kinestream.span("request", id=number, user=f"a,{number % 2}"):
            for _ in range(2):
                sim.launch(f"prepare {number}")
                await asyncio.sleep(0.005)
            await asyncio.get_running_loop().run_in_executor(pool, infer, number)
    @kinestream.span("tokens")
    def tokens():
        yield from range(3)
    async def main():
        for _ in range(10):
            list(tokens())
        next(kept := tokens())
        sim.checkpoint()
        threading.Thread(target=lambda: (sys.stdin.readline(), released.set())).start()
        for number in range(0, 42, 2):
            await asyncio.gather(handle(number), handle(number + 1))
        list(kept)
    asyncio.run(main())
"""


def test_a_request_is_followed_into_its_executor_and_can_be_selected(simulate, cli):
    options = "--hang-seconds", 2, "--slow-step-factor", 10, "--observer", "jsonl"
    job = simulate(SCRIPT, *options)
    viewer = job.viewer()
    viewer.wait_for(lambda: viewer.activities("python_stack"))  # the sampler has started
    job.tell()
    (hang,) = eventually(lambda: job.incidents("hang"))
    job.tell()
    script = (job.succeeds().folder.parent / "job.py").read_text()
    assert hang["details"]["metadata"]["id"] == 40 and len(job.incidents("hang")) == 1
    (slow,) = job.incidents("slow_span", span="request")
    assert lines_of([slow, hang]) == [place("load_adapter", script), place("await_shard", script)]
    assert slow["details"]["gpu_ns"] == 1_002_000 and slow["details"]["queued_ns"] > 0

    (window,) = job.folder.glob("*Z")
    for source in (job.folder, window):
        told = cli("report", source, "--json", "--span", "request", "--where", "id=20.0")
        report = json.loads(told.succeeds().stdout)
        assert [(span["name"], span["count"]) for span in report["spans"]] == [("request", 1)]
        assert 'request (id=20, user="a,0", rank 0)' in told.stderr
        batches = kinestream.read(source, span="request", where={"id": 7, "user": "a,1"})
        kernels = [row.name for batch in batches for row in batch if row.category == "kernel"]
        assert sorted(kernels) == ["model 7", "prepare 7", "prepare 7"]
    assert "model 20" in told.stdout and "model 21" not in told.stdout

    for name, where, problem in (
        ("request", {"user": "a,1"}, r"21 spans are named request and have user=a,1.*id=1, "),
        (
            "request",
            {"id": 99},
            r"no span named request has id=99\. There are request \(id=.*34 more",
        ),
        ("absent", None, r"no span is named absent\. There are request \(42\), tokens \(11\)"),
    ):
        with pytest.raises(kinestream.KinestreamError, match=problem):
            kinestream.report(job.folder, span=name, where=where)
