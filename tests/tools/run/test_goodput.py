"""Goodput of real jobs, and on the page."""

import sys
from collections import Counter

import kinestream as api
import pytest

from tests.browsing import Tab
from tests.made_up_training import Cluster
from tests.stores import sql
from tests.support import JOBS

SAVING = """
    import pickle, traceback, warnings
    import safetensors.torch, torch, torch.distributed.checkpoint as dcp

    warnings.simplefilter("ignore")
    state = {"weight": torch.ones(4)}
    torch.save(state, "plain.pt")
    safetensors.torch.save_file(state, "safe")
    dcp.save(state, checkpoint_id="shards", no_dist=True)
    print(pickle.loads(pickle.dumps(state)), torch.load("plain.pt"))
    for saver in (torch.save, safetensors.torch.save_file):
        print(pickle.dumps(saver), pickle.loads(pickle.dumps(saver)) is saver)
        try:
            saver({"weight": lambda: 0}, "bad")
        except Exception as error:
            print([frame.name for frame in traceback.extract_tb(error.__traceback__)])

    @torch.compile(backend="eager")
    def step(weight):
        torch.save(weight * 2, "compiled.pt")
        return weight + 1

    step(torch.ones(4))
    counters = torch._dynamo.utils.counters
    print(counters["graph_break"].total(), counters["frames"])
"""


def test_a_restarted_job_agrees_with_its_own_clock(kinestream, tmp_path):
    launcher = sys.executable, "-m", "torch.distributed.run", "--standalone", "--max-restarts=1"
    job = kinestream("run", "--", *launcher, JOBS / "restarted.py").finish()
    assert job.status == 0, job.stderr
    truth = Counter()
    for part, start_ns, end_ns in map(str.split, (tmp_path / "clock.txt").read_text().splitlines()):
        truth[part] += int(end_ns) - int(start_ns)
    found = api.report(job.folder)["goodput"]
    parts = found["lost_ns"] | {"productive": found["productive_ns"]}
    assert sum(parts.values()) == found["wall_ns"]
    assert (found["productive_steps"], found["repeated_steps"], found["restarts"]) == (40, 10, 1)
    # On a loaded machine, a step that the job calls ordinary can be a stall.
    slack_ns = parts["stalls"] + 10**8
    assert {part: parts[part] for part in truth} == pytest.approx(truth, rel=0.1, abs=slack_ns)
    assert parts["stalls"] < truth["evaluation"] / 2


def test_libraries_mark_their_checkpoints_unseen_by_the_job(run, start):
    job = run(SAVING).succeeds()
    assert job.stdout == start(sys.executable, "job.py").succeeds().stdout
    marks = "SELECT count(*) FROM activities WHERE name = 'kinestream.checkpoint' AND tid = pid"
    # The shards are written by torch.save, and what failed or was only pickled is no checkpoint.
    assert sql(job.folder, marks) == [(5,)]


def test_the_page_shows_the_job_across_its_runs(kinestream, page, tmp_path):
    cluster = Cluster(tmp_path / "traces")
    cluster.run().steps(10).spend("checkpoints", 1, saves=True).steps(20).crash()
    cluster.wait(8)
    cluster.run().steps(20).end()
    tab = Tab(page, kinestream("view", "traces").url)
    tab.shows("#goodput .headline", "15% of 20 s was productive")
    tab.shows("#goodput .bar", "steps done twice2 s")
    tab.shows("#goodput .note", "to have done 20 steps twice")
