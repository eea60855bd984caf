"""Causes that are planted in real parallel jobs on gloo, and one that was published."""

import gzip
import json
import shutil
import sys

import kinestream as api
import pytest

from tests.browsing import Tab
from tests.planted_causes import SCRIPT, STEPS, assert_causes_are_named
from tests.scraping import start_prometheus
from tests.support import ROOT, eventually, free_port, shared

MEGATRON = "truth/megatron_long_last_stage"


@pytest.mark.parametrize(
    ("shape", "causes", "layout"),
    [
        ("mesh", ["none", "host", "uneven", "gc", "link"], (1, [2, 2])),
        ("pipeline", ["none", "stage", "bubble"], (4, [])),
    ],
)
def test_each_planted_cause_comes_first_with_its_ranks_and_line(kinestream, shape, causes, layout):
    meeting = "--master-addr", "127.0.0.1", "--master-port", free_port(), "--nproc-per-node", 4
    command = sys.executable, "-m", "torch.distributed.run", *meeting, SCRIPT, shape
    job = kinestream("run", "--", *command, ",".join(causes), STEPS=STEPS, GLOO_SOCKET_IFNAME="lo")
    assert_causes_are_named(job, causes, layout)
    # A wait for DTensor or for a send is communication, and the send itself holds nothing up.
    for process in api.report(job.folder, top=100)["processes"]:
        times = {(own["cause"], own["name"]): own["total_ns"] for own in process["main_thread"]}
        assert process["helper"] or times.get(("op", "aten::add"), 0) < times["collective", ""] / 4


def test_megatrons_long_last_stage_is_named_everywhere_with_its_published_cost(
    kinestream, page, start, tmp_path
):
    agent = kinestream("replay", shared(MEGATRON), "--speed", "max", "--linger", 100)
    agent.says("serving for")
    settings = (ROOT / "deploy/prometheus.yml").read_text().replace("15s", "500ms")
    ask = start_prometheus(start, tmp_path, settings.replace("127.0.0.1:9477", agent.url[7:-1]))
    (cause,) = agent.samples("cause_saving_ratio")
    assert (cause.labels["rule"], cause.labels["rank"]) == ("stage_imbalance", "6")
    imbalance = agent.metric("imbalance_ratio")
    assert imbalance == pytest.approx(1.18, rel=0.05)
    assert "a long pipeline stage (ranks 6-7)" in kinestream("top", agent.url).succeeds().stdout

    tab = Tab(page, agent.url)
    tab.shows("#ranks .alarm", "A long pipeline stage (ranks 6-7)")
    tab.press("0")
    tab.shows("#findings", "Move layers from that stage")
    rows = page.locator("#rank-grid .cells")
    assert [row.locator("button").all_inner_texts() for row in rows.all()] == [
        [str(rank), str(rank + 1)] for rank in range(0, 8, 2)
    ]
    colours = page.eval_on_selector_all(
        "#rank-grid button", "cells => cells.map((cell) => getComputedStyle(cell).backgroundColor)"
    )
    assert len(set(colours[:6])) == 1 and colours[0] not in colours[6:]
    path = page.locator("#critical-path button").all_inner_texts()
    assert {int(label.split()[1]) // 2 for label in path} == {0, 1, 2, 3}
    page.locator("#rank-grid button").nth(6).click()
    page.wait_for_function("() => /rank 6/.test(document.querySelector('#focus :checked').text)")
    page.close()

    panels = json.loads((ROOT / "deploy/dashboard.json").read_text())["panels"]
    queries = [one["expr"] for panel in panels for one in panel.get("targets", ())]
    for metric, value in (("cause_saving", cause.value), ("imbalance", imbalance)):
        (query,) = (one.replace("$instance", ".*") for one in queries if f"_{metric}_" in one)
        (shown,) = eventually(lambda query=query: ask("query", query=query)["result"], query)
        assert float(shown["value"][1]) == value

    assert "wait for rank" not in agent.stop().stderr and "long pipeline stage" in agent.stderr
    stored = api.report(agent.folder)
    shutil.rmtree(agent.folder / "store/outlines")  # as the quota does, long before the minutes
    for report in (api.report(shared(MEGATRON)), stored, api.report(agent.folder)):
        (found,), (job,) = report["findings"], report["jobs"]
        assert (found["rule"], found["ranks"]) == ("stage_imbalance", [6, 7])
        assert (job["imbalance"], found["share"]) == (imbalance, cause.value)
        assert job["layout"]["ranks"] == [[0, 1], [2, 3], [4, 5], [6, 7]]


def test_a_folder_from_before_sequence_numbers_and_with_other_clocks_gives_the_same(tmp_path):
    for at, path in enumerate(sorted(shared(MEGATRON).iterdir())):
        trace = json.loads(gzip.decompress(path.read_bytes()))
        trace["baseTimeNanoseconds"] += at * 10**9
        for event in trace["traceEvents"]:
            event.get("args", {}).pop("Seq", None)
        (tmp_path / path.stem).write_text(json.dumps(trace))
    (job,), (expected,) = (api.report(folder)["jobs"] for folder in (tmp_path, shared(MEGATRON)))
    assert job["inferred"] and job["replay"] == expected["replay"]


def test_a_job_that_subclasses_gloos_work_runs_as_it_does_without_us(kinestream, start, tmp_path):
    (tmp_path / "job.py").write_text("""if True:
        import datetime, os, torch, torch.distributed as dist

        meeting, rank = "file://" + os.environ["MEETING"], int(os.environ["RANK"])
        dist.init_process_group("gloo", meeting, rank=rank, world_size=2)
        (dist.recv if dist.get_rank() else dist.send)(torch.ones(1), 1 - dist.get_rank())
        dist.barrier()

        class Own(dist.Work):
            pass

        try:
            Own().wait(datetime.timedelta(milliseconds=1))
        except RuntimeError as error:
            print(type(error).__name__)
        dist.destroy_process_group()
    """)
    env = {"MEETING": tmp_path / "meeting", "GLOO_SOCKET_IFNAME": "lo"}
    ours = kinestream("run", "--", sys.executable, tmp_path / "job.py", RANK=0, **env)
    plain = start(sys.executable, tmp_path / "job.py", RANK=1, **env)
    assert ours.succeeds().stdout == plain.succeeds().stdout == "RuntimeError\n"
    (send,) = (one for one in ours.traces().of("user_annotation") if one["name"] == "gloo:send")
    assert (send["args"]["Dst Rank"], send["args"]["bytes"]) == (1, 4)
