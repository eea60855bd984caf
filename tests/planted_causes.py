"""Runs jobs/planted_ranks.py, and checks the report on each of its causes."""

import json
import os

import kinestream as api

from .support import JOBS

STEPS, WARM_UP = 13, 3
SCRIPT = JOBS / "planted_ranks.py"
EVERY_RANK = [0, 1, 2, 3]
# The rule, its ranks or None for whichever were drawn, and the function or kernel that it names.
EXPECTED = {
    "host": ("straggler", [3], "tokenize"),
    "gpu": ("straggler", [2], "simulated_gemm"),
    "uneven": ("uneven_work", None, "attend_to_a_long_sequence"),
    "gc": ("gc", None, "collect"),
    "link": ("slow_link", [1, 3], ""),
    "stage": ("stage_imbalance", [3], "slow_head"),
    "bubble": ("pipeline_bubble", EVERY_RANK, ""),
}
JOB_RULES = {rule for rule, *_ in EXPECTED.values()}


def assert_causes_are_named(job, causes, layout):
    """The healthy twin comes first."""
    measured = json.loads(job.succeeds().stdout.splitlines()[-1])
    for at, cause in enumerate(causes):
        first = WARM_UP + at * STEPS + 1
        report = api.report(job.folder, steps=f"{first}-{first + STEPS - 2}")
        (ranks,), findings = report["jobs"], report["findings"]
        assert (ranks["layout"]["stages"], ranks["layout"]["group_sizes"]) == layout
        if cause == "none":
            assert ranks["verdict"] == "no rank, stage or link holds the others up"
            assert JOB_RULES.isdisjoint(finding["rule"] for finding in findings)
            continue
        (rule, expected_ranks, place), found = EXPECTED[cause], findings[0]
        assert (found["rule"], found["ranks"]) == (rule, expected_ranks or found["ranks"]), cause
        assert found["place"].removeprefix("in ").startswith(place), cause
        assert_predicted(cause, found, measured["none"])


def assert_predicted(cause, finding, measured_ns):
    """Only in `make soak`, since a job's own clock needs a quiet machine."""
    if os.environ.get("PREDICTIONS"):
        predicted_ns = finding["predicted_step_ns"]
        print(f"{cause}: predicted {predicted_ns / 1e6:.1f} ms, measured {measured_ns / 1e6:.1f}")
        assert predicted_ns <= 1.1 * measured_ns, cause
        assert finding["at_most"] or predicted_ns >= 0.9 * measured_ns, cause
