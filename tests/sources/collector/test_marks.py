"""A marked function behaves as it did, in every Python that a job may have."""

import json
import sys
from collections import Counter

import pytest

from tests.support import JOBS, newest_python, python_of, require

CALLS = {
    **dict.fromkeys(("let_go", "let_go_later", "warn", "fail", "old_style", "echo", "stream"), 1),
    "parameters": 2,
    "counting": 2,
    "shares_code": 1,
    "Derived.inherited": 4,
}
VERSIONS = ["3.8", "3.11", "3.12", "3.13", "3.14"]


def python_for(version):
    return sys.executable if sys.version.startswith(f"{version}.") else python_of(version)


def spans_of(job):
    spans = job.traces().of("user_annotation")
    assert not [span["name"] for span in spans if span["args"].get("unfinished")]
    return Counter(span["name"] for span in spans)


def compare(alone, profiled, version):
    alone, profiled = (json.loads(job.succeeds().stdout) for job in (alone, profiled))
    # A wrapper needs a frame or two of its own in the innermost call.
    for key in ("depth", "second depth"):
        assert 0 <= alone.pop(key) - profiled.pop(key) <= 3
    if version == "3.8":  # which lets no wrapper hide from these
        del alone["logged"], alone["traceback"], profiled["logged"], profiled["traceback"]
    assert profiled == alone


@pytest.mark.parametrize("version", VERSIONS)
def test_a_marked_function_behaves_as_it_did(start, kinestream, version):
    command = python_for(version), "-c", "import marked; marked.observe()"
    names = ",".join(f"marked:{name}" for name in [*CALLS, "recurse"])
    alone = start(*command, PYTHONPATH=JOBS)
    options = "--files", "chrome", "--stack-hz", 0
    job = kinestream("run", *options, "--span", names, "--", *command, PYTHONPATH=JOBS)
    compare(alone, job, version)
    spans = spans_of(job)
    assert spans.pop("recurse") > 1900 and spans == CALLS and "warning:" not in job.stderr


def test_the_decorator_is_as_little_seen_as_a_mark(start, run):
    script = f"""
        import kinestream, marked
        for name in {[name for name in CALLS if "." not in name]}:
            setattr(marked, name, kinestream.span(name)(getattr(marked, name)))
        marked.observe()
    """
    alone = start(sys.executable, "-c", "import marked; marked.observe()", PYTHONPATH=JOBS)
    compare(alone, job := run(script), "3.11")
    assert spans_of(job) == {name: calls for name, calls in CALLS.items() if "." not in name}


def test_a_default_mark_leaves_the_depth_and_the_callers_line(run, tmp_path):
    (folder := tmp_path / "sglang/srt/managers").mkdir(parents=True)
    (folder / "scheduler.py").write_text(
        "import warnings\nclass Scheduler:\n def run_batch(self, depth):\n"
        "  return self.run_batch(depth - 1) if depth else warnings.warn('old', stacklevel=2)"
    )
    script = """
        from sglang.srt.managers.scheduler import Scheduler
        Scheduler().run_batch(0)
        Scheduler().run_batch(950)
    """
    job = run(script).succeeds()
    assert "job.py:3: UserWarning" in job.stderr and spans_of(job)["run_batch"] == 952


def test_monitoring_sees_earlier_references_and_makes_way_for_other_tools(run):
    script = """
        import sys
        routes = []
        def route(function): return routes.append(function) or function
        assert sys.gettrace() is None
        @route
        def handle(): return sys._getframe(1).f_code.co_name
        assert routes == [handle] and routes[0]() == "<module>"
        for tool in (4, 3, 5, 0, 1):
            sys.monitoring.use_tool_id(tool, "other")
            assert not sys.monitoring.get_events(tool)
            handle()
        sys.monitoring.use_tool_id(2, "the last")
        handle()
    """
    python = require(newest_python(), "Python 3.12 or later")
    job = run(script, "--step", "__main__:handle", python=python).succeeds()
    assert spans_of(job) == {"handle": 6} | {f"ProfilerStep#{step}": 1 for step in range(6)}


def test_a_function_is_wrapped_if_other_tools_have_every_id(run):
    script = """
        import sys
        for tool in range(6):
            sys.monitoring.use_tool_id(tool, "other")
        import marked
        marked.shares_code()
    """
    python = require(newest_python(), "Python 3.12 or later")
    job = run(script, "--span", "marked:shares_code", python=python).succeeds()
    assert spans_of(job) == {"shares_code": 1}


@pytest.mark.parametrize("version", ["3.8", "3.11", "3.14"])
def test_until_the_script_has_defined_its_function_no_python_of_ours_runs(
    kinestream, tmp_path, version
):
    # A tracer in Python would need one more frame, and Python takes one off that raises.
    probe = "import marked; print(marked.recurse(0))\n"
    (tmp_path / "package").mkdir()
    (tmp_path / "package/__init__.py").write_text(probe)
    (tmp_path / "package/job.py").write_text(
        f"import sys\n{probe}def work(): pass\nwork()\nassert not sys.gettrace()\n{probe}"
    )
    command = python_for(version), "-m", "package.job"
    job = kinestream("run", "--span", "package.job:work", "--", *command, PYTHONPATH=JOBS)
    _, watched, unwatched = job.succeeds().stdout.split()
    assert watched == unwatched and spans_of(job) == {"work": 1}


@pytest.mark.parametrize("version", ["3.11", "3.14"])
def test_what_is_still_open_at_the_end_is_cleaned_up_as_without_us(run, version):
    script = """
        import asyncio, json
        class Log:
            def __del__(self): print(json.dumps("log"))
        def batches():
            try: yield
            finally: print("batches")
        async def stream():
            try: yield
            finally: print(await asyncio.sleep(0, "stream"))
        async def main(): await items.asend(None)
        log, first, items = Log(), batches(), stream()
        next(first), asyncio.run(main())
    """
    marks = "--span", "__main__:batches,__main__:stream"
    job = run(script, *marks, python=python_for(version), PYTHONPATH="").succeeds()
    assert sorted(job.stdout.split()) == ['"log"', "batches", "stream"]
    assert "Error" not in job.stderr
