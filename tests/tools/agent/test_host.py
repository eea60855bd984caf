"""Real jobs that leak or wait for their loader, and their healthy twins."""

import sys

import kinestream as api
import pytest

from tests.stores import sql
from tests.support import JOBS, eventually

# It keeps 2 MiB in each step up to the last that it is given, and has room for 400.
KEEPS = """
    import os, resource, select, sys, kinestream
    kinestream.step()
    os.read(0, 1)
    size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + (800 << 20),) * 2)
    kept = []
    while not select.select([sys.stdin], [], [], 0.04)[0]:
        if len(kept) < int(os.environ["LAST"]):
            kept.append(b"x" * (2 << 20))
        kinestream.step()
"""
QUIET = "--slow-step-factor", 0, "--stack-hz", 0


def test_a_leak_is_told_before_its_limit_and_a_cache_that_levels_off_is_not(run, tmp_path):
    leaks, levels = (
        run(KEEPS, *QUIET, "--trace-dir", last, LAST=last, MALLOC_ARENA_MAX=1)
        for last in (375, 180)
    )
    for job in (leaks, levels):
        eventually(lambda job=job: job.metric("processes"))
        job.tell()
    leaks.says("host memory grows by .* it reaches RLIMIT_AS")
    assert eventually(lambda: leaks.metric("leak_seconds_left")) > 0
    assert leaks.metric("leaks_total") == 1 and leaks.metric("host_cpu_seconds_total") > 0
    eventually(lambda: levels.metric("step_duration_seconds_count") > 300)
    assert 360 << 20 < levels.metric("host_memory_bytes") < 420 << 20
    assert not levels.samples("leak_seconds_left")
    assert leaks.succeeds() and levels.succeeds()

    assert not api.report(tmp_path / "180")["incidents"]
    (leak,) = (one for one in api.report(tmp_path / "375")["incidents"] if one["type"] == "leak")
    assert leak["details"]["bytes_per_step"] == pytest.approx(2 << 20, rel=0.1)
    query = "select max(highest) from readings where name = 'Host memory/bytes'"
    assert sql(tmp_path / "375", query)[0][0] > 500 << 20


ADVICE = {
    "no_workers": "num_workers",
    "few_workers": "more workers",
    "one_core": "more cores",
    "one_device": "one file, device or lock",
    "restarts": "persistent_workers",
}


@pytest.mark.parametrize(
    "names",
    [
        ("no_workers", "few_workers", "enough_workers"),
        ("one_device", "restarts", "persistent"),
        ("one_core",),
    ],
    ids="-".join,
)
def test_each_loader_gets_the_advice_for_its_fault(kinestream, tmp_path, names):
    command = "--", sys.executable, "-W", "ignore", JOBS / "loaders.py"
    jobs = [kinestream("run", *QUIET, "--trace-dir", name, *command, name) for name in names]
    for name, job in zip(names, jobs, strict=True):
        job.succeeds()
        report = api.report(tmp_path / name)
        found = [one for one in report["findings"] if one["rule"] == "data_loading"]
        if name in ADVICE:
            assert [words for words in ADVICE.values() if words in found[0]["remedy"]] == [
                ADVICE[name]
            ]
        else:  # a crowded machine can still make it wait a little
            assert not found or (
                found[0]["share"] < 0.25 and "persistent" not in found[0]["remedy"]
            )
