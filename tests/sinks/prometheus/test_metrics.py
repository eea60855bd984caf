"""Metrics against plain sums, HTA and a real Prometheus."""

import gzip
import http.server
import itertools
import json
import re
import shutil
import subprocess
import threading
import urllib.parse
import urllib.request
from collections import Counter
from decimal import Decimal

import numpy as np
import pytest
from kinestream.sinks.prometheus.sink import EXPIRY_SECONDS
from kinestream.stream.model.process import Process
from kinestream.stream.model.text import kernel_label
from kinestream.stream.runtime.status import Status
from prometheus_client.parser import text_string_to_metric_families

from tests.activities import SECOND, Driver, annotation, kernel, metrics_sink
from tests.scraping import start_prometheus
from tests.support import GPU_WORK, ROOT, SHARED, eventually, free_port, require, shared

GPU_TRACES = [
    path.name
    for path in sorted((SHARED / "traces").glob("*"))
    if path.suffix != ".tsv" and "viztracer" not in path.name
] or ["a100_ddp_nccl.json.gz"]


def plain_sums(path):
    counts, seconds = Counter(), Counter()
    for file in sorted(path.iterdir()) if path.is_dir() else [path]:
        data = file.read_bytes()
        trace = json.loads(
            gzip.decompress(data) if file.suffix == ".gz" else data, parse_float=Decimal
        )
        for event in trace["traceEvents"] if isinstance(trace, dict) else trace:
            if event.get("cat", "").lower() == "kernel" and event["ph"] == "X":
                counts[event["name"]] += 1
                seconds[event["name"]] += Decimal(event["dur"]) / 10**6
    return counts, seconds


def by_kernel(replay, suffix):
    sums = Counter()
    for one in replay.samples(f"kernel_duration_seconds_{suffix}"):
        sums[one.labels["kernel"]] += one.value
    return sums


@pytest.mark.parametrize("name", GPU_TRACES)
def test_kernel_counts_and_seconds_equal_a_plain_sum(kinestream, name):
    path = shared(f"traces/{name}")
    replay = kinestream("replay", path, "--speed", "max", "--no-trace", "--linger", 99)
    counts, seconds = plain_sums(path)
    replay.says("serving for")
    assert len(set(map(kernel_label, counts))) == len(counts) > 0
    assert by_kernel(replay, "count") == {kernel_label(key): n for key, n in counts.items()}
    assert by_kernel(replay, "sum") == pytest.approx(
        {kernel_label(key): float(own) for key, own in seconds.items()}, rel=1e-9
    )
    replay.stop()


def test_time_split_agrees_with_hta_in_metrics_and_in_the_report(kinestream, tmp_path, hta):
    path = shared("traces/a100_ddp_nccl.json.gz")
    replay = kinestream("replay", path, "--speed", "max", "--no-trace", "--linger", 99)
    report = kinestream("report", path, "--json")
    (tmp_path / "original").mkdir()
    shutil.copy(path, tmp_path / "original")
    analysis = hta(tmp_path / "original")
    theirs = analysis.get_temporal_breakdown(visualize=False).iloc[0]
    overlap = analysis.get_comm_comp_overlap(visualize=False).iloc[0]["comp_comm_overlap_pctg"]
    replay.says("serving for")
    (device,) = json.loads(report.succeeds().stdout)["processes"][0]["devices"]
    ours = {part: ns / 1000 for part, ns in device["split_ns"].items()}
    for part, microseconds in ours.items():
        assert replay.metric(f"gpu_{part}_seconds_total") == pytest.approx(microseconds / 1e6, 1e-9)
    # HTA counts from the first kernel to the last, and we count whole steps.
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    work = [event for event in events if event.get("cat") in GPU_WORK]
    steps = [own for own in events if own.get("cat") == "user_annotation"]
    steps = [own for own in steps if own["name"].startswith("ProfilerStep#")]
    (first, last), (began, ended) = (
        (min(own["ts"] for own in rows), max(own["ts"] + own["dur"] for own in rows))
        for rows in (work, steps)
    )
    ours["idle"] -= max(first - began, 0) + max(ended - last, 0)
    assert ours["idle"] == pytest.approx(theirs["idle_time(us)"], rel=1e-4)
    assert ours["compute"] == pytest.approx(theirs["compute_time(us)"], rel=1e-4)
    assert ours["busy"] - ours["compute"] == pytest.approx(theirs["non_compute_time(us)"], rel=1e-4)
    assert ours["busy"] + ours["idle"] == pytest.approx(theirs["kernel_time(us)"], rel=1e-4)
    hidden = 100 * (1 - ours["exposed_communication"] / ours["communication"])
    assert hidden == pytest.approx(overlap, abs=0.01)
    assert replay.metric("collective_bytes_total", collective="allreduce") == 306_684_384
    replay.stop()


class Scraped:
    """A metrics sink on a made-up clock, which checks at each scrape that no counter has fallen."""

    def __init__(self, **options):
        self.now = 0
        self._before = {}
        self.metrics = metrics_sink(now=lambda: self.now, **options)

    def scrape(self):
        families = text_string_to_metric_families(self.metrics.snapshot()().decode())
        listed = [(family.type, one) for family in families for one in family.samples]
        values = {(one.name, *one.labels.items()): one.value for _, one in listed}
        assert len(values) == len(listed)
        for (sort, _), key in zip(listed, values, strict=True):
            assert sort == "gauge" or values[key] >= self._before.get(key, 0)
        self._before = values
        return [one for _, one in listed]

    def kernels(self, suffix="count"):
        name = f"kinestream_kernel_duration_seconds_{suffix}"
        return {one.labels["kernel"]: one.value for one in self.scrape() if one.name == name}


def test_the_slowdown_gauge_is_there_only_while_it_lasts():
    scraped, driver = Scraped(status=(status := Status())), Driver()
    now, numbers, seen = 0, itertools.count(1), []
    for count, length in ((60, SECOND), (30, 2 * SECOND), (40, SECOND)):
        for _ in range(count):
            step = annotation(f"ProfilerStep#{next(numbers)}", now, now := now + length)
            status.answers.add(driver.ship(now, step))
        seen.append([one.value for one in scraped.scrape() if "slowdown_ratio" in one.name])
    assert seen == [[], [pytest.approx(2, rel=0.05)], []]


def test_many_long_names_give_capped_series_short_labels_and_exact_totals():
    scraped, driver = Scraped(), Driver()
    names = [f"void kernel<{'x' * 5000}, {number}>(float*)" for number in range(10_000)]
    for at in range(4):
        starts = at * SECOND + np.arange(2500) * 2000
        own = names[at * 2500 :][:2500]
        rows = kernel(own, starts, starts + 1000, op=own, annotation=own)
        scraped.metrics.add(driver.ship((at + 1) * SECOND, rows))
        assert sum(scraped.kernels().values()) == (at + 1) * 2500
    samples = scraped.scrape()
    assert 9000 < len(samples) <= 10_000
    assert max(len(value) for one in samples for value in one.labels.values()) <= 96
    assert scraped.kernels()["other"] > 9000
    for name in ("kernel_duration_seconds_sum", "op_gpu_seconds_total"):
        total = sum(one.value for one in samples if one.name == f"kinestream_{name}")
        assert total == pytest.approx(10_000 * 1e-6, rel=1e-9)

    heavy = [kernel(f"late {n}", (5 + n) * SECOND, (6 + n) * SECOND) for n in range(3)]
    scraped.metrics.add(driver.ship(9 * SECOND, *heavy))
    first, seconds = scraped.kernels("sum"), scraped.kernels("sum")
    assert first["late 0"] == 0 and sum(first.values()) == pytest.approx(sum(seconds.values()))
    assert [seconds[f"late {n}"] for n in range(3)] == [1, 1, 1]
    assert sum(scraped.kernels().values()) == 10_003 and len(scraped.scrape()) <= 10_000


def test_many_ranks_stay_under_the_cap_and_ended_ones_expire():
    scraped = Scraped(max_series=2000)
    drivers = [Driver(Process(pid, rank=pid)) for pid in range(1, 41)]
    for driver in drivers:
        starts = np.arange(50) * 2000
        rows = kernel([f"k{n}" for n in range(50)], starts, starts + 1000)
        scraped.metrics.add(driver.ship(SECOND, rows))
    samples = scraped.scrape()
    assert len(samples) <= 2000
    assert sum(one.value for one in samples if one.name.endswith("duration_seconds_count")) == 2000

    def ranks():
        return {one.labels["rank"] for one in scraped.scrape() if "rank" in one.labels}

    scraped.metrics.add(drivers[0].ship(2 * SECOND, final=True))
    assert {"1", "2", "other"} <= ranks()
    scraped.now += EXPIRY_SECONDS + 1
    assert "1" not in ranks() and "2" in ranks()


def promtool(*arguments, **more):
    tool = require(shutil.which("promtool"), "Prometheus")
    done = subprocess.run([tool, *map(str, arguments)], capture_output=True, **more)
    assert done.returncode == 0, done.stdout + done.stderr


def test_alert_rules_fire_when_they_should():
    promtool("check", "config", ROOT / "deploy" / "prometheus.yml")
    promtool("test", "rules", ROOT / "tests/sinks/prometheus/alerts_test.yml")


BUSY_RANK = """
    import ctypes, itertools, json, os, select, sys, time, kinestream, sim
    ctypes.CDLL("libcuda.so.1").cuInit(0)
    for number in itertools.count():
        with kinestream.span("forward"):
            time.sleep(0.02)
            with sim.op('aten::"mm"'):
                sim.launch("gemm\\n"), sim.memcpy(4096)
            fields = {"Process Group Name": "0", "Seq": number, "Group size": 2, "In msg nelems": 8}
            key = sim.begin("record_param_comms", json=json.dumps(fields).encode(), flags=8)
            sim.launch("ncclDevKernel_AllReduce", ns=1000 * (1 + int(os.environ["RANK"])))
            sim.end(key)
        kinestream.step()
        kinestream.counter("loss", 0.5)
        if os.path.exists("stop"):
            break
"""


def test_real_prometheus_scrapes_a_live_run_and_answers_every_dashboard_query(
    run, start, tmp_path, with_driver
):
    launcher = f"""
        import os, subprocess, sys
        script = {BUSY_RANK!r}.replace("\\n    ", "\\n")
        ranks = [os.environ | {{"RANK": rank, "WORLD_SIZE": "2"}} for rank in "01"]
        for rank in [subprocess.Popen([sys.executable, "-c", script], env=env) for env in ranks]:
            assert rank.wait() == 0
    """
    job = run(launcher, "--no-trace", CUDA_VISIBLE_DEVICES="1", **with_driver)
    settings = (ROOT / "deploy" / "prometheus.yml").read_text().replace("15s", "500ms")
    ask = start_prometheus(start, tmp_path, settings.replace("127.0.0.1:9477", job.url[7:-1]))

    def has_data(expression):
        query = re.sub(r"\$(instance|rank)", ".*", expression.replace("$__rate_interval", "1m"))
        return any(one["value"][1] != "NaN" for one in ask("query", query=query)["result"])

    dashboard = json.loads((ROOT / "deploy" / "dashboard.json").read_text())
    queries = [one["expr"] for panel in dashboard["panels"] for one in panel.get("targets", ())]
    for variable in dashboard["templating"]["list"][1:]:
        queries.append(re.fullmatch(r"label_values\((.*), \w+\)", variable["query"])[1])
    # test_deploy and test_planted_causes ask the rest.
    queries = [
        one for one in queries if not re.search("_upload|_budget_|_saving_|_imbalance_", one)
    ]
    assert len(queries) > 25
    for query in (*queries, 'kinestream_op_gpu_seconds_total{op="aten::\\"mm\\"",rank="1"} > 0'):
        eventually(lambda query=query: has_data(query), query)
    assert {rule["health"] for rule in ask("rules")["groups"][0]["rules"]} == {"ok"}
    assert not has_data("ALERTS{alertstate='firing'}")
    promtool("check", "metrics", input=job.get("metrics"))
    (tmp_path / "stop").touch()
    job.succeeds()


def test_rates_stay_true_in_a_real_prometheus_while_series_are_evicted(start, tmp_path):
    server = require(shutil.which("prometheus"), "Prometheus")
    scraped, driver, port = Scraped(max_series=1000), Driver(), free_port()
    true_seconds, body = [0.0], b""  # at each scrape

    def add_work(count, each_ns):
        at = len(true_seconds)
        own, starts = [f"kernel {at}.{n}" for n in range(count)], np.full(count, at * 1000 * SECOND)
        rows = kernel(own, starts, starts + each_ns)
        scraped.metrics.add(driver.ship((at + 1) * 1000 * SECOND, rows))
        true_seconds.append(true_seconds[-1] + count * each_ns / 1e9)

    class Target(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    def ask(query):
        url = f"http://127.0.0.1:{port}/api/v1/query?{urllib.parse.urlencode({'query': query})}"
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
            return json.load(reply)["data"]["result"]

    with http.server.HTTPServer(("127.0.0.1", 0), Target) as target:
        threading.Thread(target=target.serve_forever, daemon=True).start()
        settings = (ROOT / "deploy" / "prometheus.yml").read_text().replace("15s", "200ms")
        (tmp_path / "prometheus.yml").write_text(settings.replace("9477", str(target.server_port)))
        start(
            *(server, "--config.file=prometheus.yml", "--storage.tsdb.path=data"),
            f"--web.listen-address=127.0.0.1:{port}",
        ).says("ready to receive")
        for scrape in range(1, 13):
            # After the first scrape, each finds new kernels, heavy enough to evict the old.
            if scrape < 10:
                add_work(*(200, 10**6) if scrape == 1 else (12, 3**scrape * 10**6))
            # It is served until it has arrived, since a scrape can time out on a busy host.
            body = b"scrape %d\n%b" % (scrape, scraped.metrics.snapshot()())
            eventually(lambda scrape=scrape: ask(f"scrape == {scrape}"))
        metric = "kinestream_kernel_duration_seconds_sum"
        # What increase() adds up, without its extrapolation to the edges of the range.
        (gained,) = ask(f"sum(max_over_time({metric}[5m]) - min_over_time({metric}[5m]))")
        (total,) = eventually(lambda: ask(f"sum({metric})"))
        present = len(eventually(lambda: ask(metric)))
        assert len(ask(f"last_over_time({metric}[5m])")) > present + 50
        assert not ask(f"resets({metric}[5m]) > 0")
        target.shutdown()
    assert float(gained["value"][1]) == pytest.approx(true_seconds[-1] - true_seconds[1])
    assert float(total["value"][1]) == pytest.approx(true_seconds[-1])
