"""Runs jobs/stopping.py with a hub beside it, and checks each verdict against what was planted."""

import json
import re

from .support import JOBS, eventually

CRASHES = {
    "exception": ("exception", None),
    "kill": ("killed", "SIGKILL"),
    "segfault": ("signal", "SIGSEGV"),
}
HANGS = {
    "skip": r"rank {0} is in (all_gather|recv), while \d, \d and \d are in all_reduce #13",
    "size": r"rank {0} sends 8 elements and the others 4, in all_reduce #13",
    "lock": r"rank {0} never came, and is at `read_shard` \(stopping.py:37\)",
    "gil": r"rank {0} never came, and is at `read_shard` \(stopping.py:39\)",
}


def check_stops(kinestream, report_on, nats, python, shape, culprit, **env):
    options = "--observer", "jsonl", "--hang-seconds", 5, "--slow-step-factor", 0
    hub = kinestream("serve", "--subscribe", nats.url, "--trace-dir", "hub", *options[:2])
    hub.folder = hub.folder.with_name("hub")
    command = python, JOBS / "stopping.py", shape, culprit, *CRASHES, *HANGS
    job = kinestream("run", "--publish", nats.url, *options, "--", *command, **env)
    told = {}
    for fault in (*CRASHES, *HANGS):
        if fault in HANGS:
            told[fault] = [_next_stop(agent, "hang", fault, told) for agent in (job, hub)]
            for agent in (job, hub):
                (stuck,) = agent.samples("stuck_rank")
                assert (stuck.labels["group"], stuck.labels["rank"]) == (fault, str(culprit))
            shown = kinestream("top", job.url).succeeds().stdout if fault == "skip" else ""
            assert not shown or " ".join(shown.split()).count("in all_reduce #13") > 1
            job.tell()
        assert job.line().strip() == fault
        crashes = [_next_stop(agent, "crash", fault, told) for agent in (job, hub)]
        told[f"{fault} crash"] = crashes
    assert "internal error" not in job.finish().stderr + hub.stop().stderr
    assert not job.incidents("hang_ended") and not hub.incidents("hang_ended")

    reports = [report_on(agent.folder)["incidents"] for agent in (job, hub)]
    for name, (live, on_hub) in told.items():
        later = [own for report in reports for own in report if own["end_ns"] == live["end_ns"]]
        assert later and live["text"] in [own["text"] for own in later]
        for stop in (live, on_hub):
            _check(name, stop, culprit)
    for report in reports:
        stops = [own for own in report if own["type"] in ("crash", "hang")]
        assert [own["details"]["culprits"] for own in stops] == [[culprit]] * len(told)
    assert "hunter2" not in json.dumps([reports, told])


def _next_stop(agent, incident_type, fault, told):
    count = sum(own[0]["type"] == incident_type for own in told.values())
    return eventually(lambda: agent.incidents(incident_type)[count:], f"{fault}'s {incident_type}")[
        0
    ]


def _check(name, stop, culprit):
    details, fault = stop["details"], name.removesuffix(" crash")
    assert details["culprits"] == [culprit], stop["text"]
    if stop["type"] == "hang":
        assert re.search(HANGS[fault].format(culprit), details["verdict"]), stop["text"]
        return
    assert (stop["rank"], details["victims"]) == (culprit, sorted({0, 1, 2, 3} - {culprit}))
    if fault in CRASHES:
        assert (details["cause"], details["signal"], details["step"]) == (*CRASHES[fault], 12)
    if fault == "exception":
        assert details["exception"].startswith("ValueError: corrupt sample 4711")
        assert details["line"]["label"] == "read_shard (stopping.py:31)"
