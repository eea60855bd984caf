"""What is posted when, on a fake clock. test_posting.py has the real failures."""

import contextlib
import json
from collections import Counter
from types import SimpleNamespace

import pytest
import trio
import trio.testing
from kinestream.sinks.notify import notifier as notifying
from kinestream.sinks.notify.messages import Places
from kinestream.sinks.notify.posting import TRY_SECONDS, Failure
from kinestream.stream.config.webhook import Webhook
from kinestream.stream.model.incident import ReportedIncident
from kinestream.stream.runtime.observers import Observers
from kinestream.stream.runtime.status import Status

DOWN, HANGS = Failure("it is down"), Failure("it hangs")


@pytest.fixture
def play(monkeypatch):
    """Takes each incident's second, type and job, and what the receiver does with a try."""

    def play(incidents, end_s, answer=lambda facts, now_s: None, cause="exception"):
        seen = SimpleNamespace(tries=[], posted=[], log=[])

        async def post(_webhook, body, _threads):
            facts = json.loads(body)["kinestream"] | {"at": trio.current_time()}
            seen.tries.append(facts)
            failure = answer(facts, facts["at"])
            await trio.sleep(TRY_SECONDS if failure == HANGS else 0)
            seen.posted += [] if failure else [facts]
            return failure

        async def main():
            places = Places("http://127.0.0.1:1/", None, "host")
            notifier = notifying.Notifier(Webhook(""), places, Status(), observers)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(notifier.run)
                for second, sort, job in incidents:
                    if second > trio.current_time():
                        await trio.sleep_until(second)
                    details = {"cause": cause}
                    notifier.add(ReportedIncident(sort, 0, 0, "", details, 1, 1, 1, "h", 0), job)
                await trio.sleep_until(end_s)
                await notifier.finish()
                seen.waited_s = trio.current_time() - end_s

        monkeypatch.setattr(notifying, "post", post)
        observers = Observers(lambda event: seen.log.append(event.data.get("text")))
        with contextlib.closing(observers):
            trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
        seen.log = list(filter(None, seen.log))
        return seen

    return play


def times(messages, sort):
    return [facts["at"] for facts in messages if facts["type"] == sort]


def test_a_flood_is_limited_and_counted_and_holds_up_no_crash_or_hang(play):
    flood = [(second, "slow_step", "a") for second in range(1000)]
    seen = play(sorted([*flood, (1.5, "hang", "a"), (999, "crash", "a")]), 1000)
    assert times(seen.posted, "slow_step") == [0, 1, 2, 600, 601, 602]
    assert (times(seen.posted, "hang"), times(seen.posted, "crash")) == ([1.5], [999])
    told = [row for facts in seen.posted for row in facts.get("counts", ())]
    assert len(told) == 2 and sum(row["count"] for row in told) == 994
    assert seen.log == [
        "--notify: 597 incidents were not posted: 597 slow_step (rate limit)",
        "--notify: in all, 994 incidents were not posted: 994 slow_step (rate limit)",
    ]


def test_one_job_does_not_use_up_anothers_allowance_and_many_jobs_have_a_limit(play):
    crashes = [(0, "crash", "loops")] * 100 + [(0, "crash", "other")]
    seen = play(crashes + [(0, "slow_span", f"job {number}") for number in range(100)], 100)
    jobs = Counter(facts["job"] for facts in seen.posted if facts["type"] == "crash")
    assert jobs == {"loops": 10, "other": 1}
    assert times(seen.posted, "slow_span") == list(range(15))  # one a second


def test_a_message_is_tried_five_times_with_one_id(play):
    seen = play([(0, "hang", "a")], 100, lambda facts, _: DOWN if facts["type"] == "hang" else None)
    assert times(seen.tries, "hang") == [0, 1, 5, 21, 81]
    assert len({facts["id"] for facts in seen.tries if facts["type"] == "hang"}) == 1
    assert seen.posted[0]["counts"] == [{"type": "hang", "reason": "failed", "count": 1}]
    assert seen.log.count("--notify: a post failed: it is down") == 1


def test_a_refusal_is_not_tried_again_and_the_next_incident_is(play):
    seen = play([(0, "hang", "a"), (9, "hang", "a")], 100, lambda *_: Failure("no", False))
    assert times(seen.tries, "hang") == [0, 9] and "2 hang (failed)" in seen.log[-1]


def test_retry_after_holds_back_every_message(play):
    def answer(_, now_s):
        return Failure("too many", retry_after_s=30) if now_s < 30 else None

    seen = play([(0, "slow_step", "a"), (3, "hang", "a")], 100, answer)
    assert [facts["at"] for facts in seen.tries] == [0, 30, 30] and len(seen.posted) == 2


def test_an_endless_retry_after_does_not_silence_it_for_ever(play):
    def answer(_, now_s):
        return None if now_s else Failure("too many", retry_after_s=10**9)

    seen = play([(0, "slow_step", "a"), (700, "crash", "a")], 800, answer)
    assert times(seen.posted, "crash") == [700]


def test_the_last_crash_passes_a_try_that_hangs_and_is_itself_tried_again(play):
    def answer(facts, now_s):
        return HANGS if facts["type"] == "slow_step" else DOWN if now_s < 2 else None

    seen = play([(0, "slow_step", "a"), (1, "crash", "a")], 1, answer)
    assert len(times(seen.posted, "crash")) == 1 and seen.waited_s == notifying.LAST_SECONDS
    assert seen.log[-1].endswith("1 incident was not posted: 1 slow_step (agent ended)")


@pytest.mark.parametrize("failure", [DOWN, HANGS, Failure("later", retry_after_s=60)])
def test_with_a_dead_receiver_the_end_is_bounded_and_every_incident_is_counted(play, failure):
    sorts = "crash", "hang", "out_of_memory", "slow_step"
    incidents = [(at, sort, f"job {at % 50}") for at in range(0, 2000, 7) for sort in sorts]
    seen = play(incidents, 2000, lambda *_: failure)
    assert seen.waited_s <= notifying.LAST_SECONDS and "(queue full)" in seen.log[-1]
    assert f"in all, {len(incidents):,} incidents were not posted" in seen.log[-1]


def test_ctrl_c_notifies_nobody_and_an_idle_notifier_ends_at_once(play):
    seen = play([(0, "crash", "a")], 0, cause="interrupted")
    assert (seen.tries, seen.log, seen.waited_s) == ([], [], 0)
