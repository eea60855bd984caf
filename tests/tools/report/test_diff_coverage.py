"""`diff` on runs of which we observed different shares. Observing a step makes it 29% longer."""

import random

import pyarrow.parquet as pq
import pytest
from kinestream.stream.model.sampling import LANE_NAMES, OBSERVED_TID, UNOBSERVED_TID
from kinestream.stream.recording import summarise

from tests.stores import sql
from tests.traces import Trace, diff

STEP_US, COST = 500_000, 1.29


def recorded(path, exact, sampled=0, slower=lambda step: 1, slices=False, marked=True):
    """So many steps with every op, and then so many of which every 25th, or a slice, has them."""
    trace, at, dice = Trace(), 1000, random.Random(path.name)

    def stretch(start, length, chance):
        tid = OBSERVED_TID if chance else UNOBSERVED_TID
        trace.add("op_sampling", LANE_NAMES[tid], start, length, tid=tid, probability=chance)

    for step in range(exact + sampled):
        share = 1 if step < exact else 0.04 if slices else float(step % 25 == 7)
        length = round(STEP_US * (1 + (COST - 1) * share) * slower(step) * dice.uniform(0.99, 1.01))
        observed = round(share * length)
        if observed:
            trace.add("cpu_op", "aten::add", at + 1, observed // 2)
        if step >= exact and observed:
            stretch(at, observed, 0.04)
        if step >= exact and observed < length:
            # A step that is overdue is observed from then on.
            missed = min(length - observed, 3 * STEP_US // 2)
            stretch(at + observed, missed, 0)
            if observed + missed < length:
                stretch(at + observed + missed, length - observed - missed, 1)
        trace.add("user_annotation", f"ProfilerStep#{step + 1}" if marked else "work", at, length)
        at += length
    return trace.write(path)


def stored(kinestream, *paths):
    options = "--speed", "max", "--files", "store", "--trace-dir"
    for replay in [kinestream("replay", path, *options, path.stem) for path in paths]:
        replay.succeeds()
    return [path.with_suffix("") for path in paths]


def assert_change(found, percent):
    assert found["verdict"] == ("regression" if percent else "pass")
    for total in ("step", "mean_step"):
        assert found["totals"][total]["percent"] == pytest.approx(percent, abs=3)
    # About half of a step is in its op, also by the estimate.
    causes = {row["label"]: row for row in found["breakdown"]["causes"]}
    assert "op" not in causes or all(
        0.4 < causes["op"][side] / (1000 * STEP_US) < 0.8 for side in ("before_ns", "after_ns")
    )
    assert any("like coverage" in note for note in found["notes"])


SHORT, LONG = {"exact": 30}, {"exact": 100, "sampled": 300}
LONG_STEPS = LONG | {"slices": True}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (SHORT, LONG),
        (LONG, SHORT),
        (LONG_STEPS, {"exact": 200}),
        (LONG, {"exact": 100, "sampled": 70}),
    ],
)
@pytest.mark.parametrize("percent", [0, 15])
def test_only_the_jobs_own_change_is_judged(tmp_path, before, after, percent):
    slower = recorded(tmp_path / "b", **after, slower=lambda _: 1 + percent / 100)
    assert_change(diff(recorded(tmp_path / "a", **before), slower), percent)


def test_the_store_gives_the_same_from_its_steps_and_from_its_minutes(
    kinestream, tmp_path, monkeypatch
):
    full, default, slower = stored(
        kinestream,
        recorded(tmp_path / "full.json", 200),
        recorded(tmp_path / "default.json", 200, 400),
        recorded(tmp_path / "slower.json", 200, 400, lambda _: 1.15),
    )
    for most_steps in (summarise.MOST_STEPS, 0):
        monkeypatch.setattr(summarise, "MOST_STEPS", most_steps)
        assert_change(found := diff(default, full), 0)
        assert ("p99" in found["tail"]) == bool(most_steps)
        assert_change(diff(full, slower), 15)


def test_regression_is_found_in_steps_that_were_observed_for_it_or_have_no_like(tmp_path):
    stalls = recorded(tmp_path / "b", **LONG, slower=lambda at: 30 if at in (200, 300) else 1)
    assert diff(recorded(tmp_path / "a", **LONG), stalls)["exceeded"] == ["mean_step"]
    late = recorded(tmp_path / "b", **LONG_STEPS, slower=lambda at: 1.6 if at >= 100 else 1)
    assert diff(recorded(tmp_path / "a", **SHORT), late)["verdict"] == "regression"


@pytest.mark.parametrize("marked", [True, False])
def test_with_no_like_steps_there_is_a_verdict_only_if_our_cost_speaks_against_it(tmp_path, marked):
    def verdict(old, new, slower=1, **how):
        sides = (
            recorded(tmp_path / name, 20 * is_full, 20 * (not is_full), factor, True, marked)
            for name, is_full, factor in (("a", old, lambda _: 1), ("b", new, lambda _: slower))
        )
        found = diff(*sides, **how)
        return [reason["reason"] for reason in found["not_comparable"]] or found["verdict"]

    assert verdict(False, True) == verdict(True, False, 1.15) == ["op_coverage"]
    assert verdict(False, True, fail_over=None) == ["op_coverage"]
    assert verdict(True, False, 1.5) == verdict(False, False, 1.15) == "regression"
    assert verdict(False, True, 0.5) == verdict(False, False) == "pass"


def test_store_has_each_steps_coverage_and_one_that_lacks_it_is_judged_by_its_whole(
    kinestream, tmp_path
):
    paths = (recorded(tmp_path / f"{exact}.json", exact, 100 - exact) for exact in (0, 100))
    sampled, full = stored(kinestream, *paths)
    query = "select op_coverage, count(*) from steps group by 1 order by 1"
    assert (sql(sampled, query), sql(full, query)) == ([(0, 96), (1, 4)], [(1, 100)])
    for path in (*tmp_path.glob("*/store/steps/*"), *tmp_path.glob("*/store/minutes/*")):
        told = pq.read_metadata(path).metadata
        pq.write_table(
            pq.read_table(path).drop(["op_coverage"]).replace_schema_metadata(told), path
        )
    assert [reason["reason"] for reason in diff(sampled, full)["not_comparable"]] == ["op_coverage"]
    assert diff(full, full)["verdict"] == diff(sampled, sampled)["verdict"] == "pass"
