"""What a whole agent can take on one core, and what it uses."""

import contextlib
import importlib
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .agents import Agent, served
from .clients import watch
from .figures import check, medians, show
from .jobs import PeerPerOp, PeerTransformer
from .load import GRAPHS, NODES, PEAK_RATE, REAL_RATE
from .programs import FIRST_RELEASE, KINESTREAM, LOAD, alone, alone_once, first_release

_MOST_MB = 400
KILLS = 50


@contextlib.contextmanager
def loaded(*options: object, jobs: int = 1, program: list[str] = KINESTREAM) -> Iterator[Agent]:
    with served(*options, one_core=True, program=program) as agent, contextlib.ExitStack() as stack:
        watch(agent)
        for _ in range(jobs):
            stack.enter_context(agent.attach(LOAD))
        yield agent


def _idle_percent(program: list[str]) -> float:
    with served(program=program) as agent, agent.attach(LOAD) as job:
        job.ask("train", rate=REAL_RATE, seconds=1)
        time.sleep(7)  # for what waits for late records
        agent.settle()
        before_s = agent.cpu_seconds()
        time.sleep(20)
        return 100 * (agent.cpu_seconds() - before_s) / 20


def node_cost() -> None:
    for jobs, rate, seconds, share in ((8, REAL_RATE, 30, 0.5), (1, PEAK_RATE, 12, 0.75)):
        runs = []
        for files in ("", "--files=chrome", "--files=chrome,store"):
            program = KINESTREAM if files else first_release()  # which writes no store
            with loaded(*files.split(), jobs=jobs, program=program) as agent:
                agent.cost_ns(rate=rate, seconds=3)
                each_ns = agent.cost_ns(rate=rate, seconds=seconds)
                runs.append((files, each_ns, agent.megabytes(), agent.dropped().total()))
        _, peer_ns, peer_mb, peer_dropped = runs.pop(0)
        peer = FIRST_RELEASE, peer_ns
        for files, each_ns, megabytes, dropped in runs:
            measure = f"time per activity, {jobs} at {rate:,}/s, {files}"
            note = f"{dropped:,} dropped, against {peer_dropped:,}"
            show(measure, each_ns, "ns", peer, at_most=share * peer_ns, note=note)
            show("  its peak memory", megabytes, "MB", (FIRST_RELEASE, peer_mb), at_most=_MOST_MB)
    percent, peer = _idle_percent(KINESTREAM), (FIRST_RELEASE, _idle_percent(first_release()))
    show("agent's share of a core with an idle GPU job", percent, "%", peer, at_most=0.5)


def agent_cost() -> None:
    peer_rate, sustained, megabytes = PeerPerOp(*alone("add_peer")).per_second, 0, 0.0
    with loaded() as agent:
        agent.cost_ns(rate=REAL_RATE, seconds=1)
        each_ns = statistics.median(agent.cost_ns(rate=REAL_RATE, seconds=4) for _ in range(3))
        show(f"agent's share of a core at {REAL_RATE:,}/s", each_ns * REAL_RATE / 1e7, "%")
        for rate in range(100_000, 1_600_000, 100_000):
            began = time.monotonic()
            each_ns = agent.cost_ns(rate=rate, seconds=10)
            # Its queues could hide a small shortfall, so it must also have had time to spare.
            if agent.dropped() or each_ns * rate > 1e9 or time.monotonic() - began > 11.5:
                break
            sustained, megabytes = rate, agent.megabytes()
    peer, least = ("torch.profiler", peer_rate), max(5 * peer_rate, 600_000)
    show("activities on one core, with no drop", sustained, "/s", peer, at_least=least)
    peer = "torch.profiler", PeerTransformer(*alone_once("transformer_peer")).megabytes
    show("  peak memory until then", megabytes, "MB", peer, at_least=1, at_most=_MOST_MB)


def _against_a_tenth(what: str, large: Agent, small: Agent, rate: int, names: int = 400) -> None:
    rounds = [
        (large.cost_ns(rate=rate, seconds=3, names=names), small.cost_ns(rate=rate, seconds=3))
        for _ in range(8)
    ]
    large_ns, small_ns = medians(rounds[1:])
    show(f"agent's time per activity with {what}", large_ns, "ns", ("with a tenth", small_ns))
    show("  its peak memory", large.megabytes(), "MB", ("with a tenth", small.megabytes()))


def flatness() -> None:
    with loaded() as large, loaded() as small:
        _against_a_tenth("4,000 kernel names", large, small, rate=300_000, names=4000)
    with loaded(jobs=10) as large, loaded() as small:
        _against_a_tenth("10 processes", large, small, rate=30_000)
    with loaded("--history-mb=96") as large, loaded("--history-mb=9.6") as small:
        _against_a_tenth("96 MB of history", large, small, rate=300_000)


def graph_cost() -> None:
    times_ns: dict[bool, list[float]] = {True: [], False: []}
    with served("--stack-hz=0") as agent, agent.attach(LOAD):
        agent.cost_ns("launch", seconds=2, as_graphs=True)
        for as_graphs in (True, False, False, True):
            times_ns[as_graphs].append(agent.cost_ns("launch", seconds=15, as_graphs=as_graphs))
        graph_ns, eager_ns = map(statistics.mean, times_ns.values())
        measure = f"agent's time per kernel of {GRAPHS} graphs of {NODES:,}"
        show(measure, graph_ns, "ns", ("eager", eager_ns), at_most=1.2 * eager_ns)
        check(f"nothing is dropped: {dict(agent.dropped())}", not agent.dropped())


def _kill_one(seconds: float) -> float:
    """Returns the seconds that the store lacks. Raises if `report` or DuckDB cannot open it."""
    with tempfile.TemporaryDirectory() as folder:
        options = "--simulated", "--files=store", "--store-mb=0.2", "--listen=127.0.0.1:0"
        command = [*KINESTREAM, "demo", *options, "--trace-dir", folder]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as agent:
            while not list(Path(folder).glob("store/processes/*")):
                time.sleep(0.1)
            time.sleep(seconds)
            agent.kill()
            killed_ns = time.time_ns()
        subprocess.run([*KINESTREAM, "report", folder], check=True, stdout=subprocess.DEVNULL)
        with importlib.import_module("duckdb").connect() as database:
            for table in {path.parent for path in Path(folder).glob("store/*/*.parquet")}:
                database.read_parquet(f"{table}/*.parquet").fetchall()
            query = "select max(start_ns + duration_ns) from read_parquet(?)"
            patterns = (f"{folder}/store/{table}/*.parquet" for table in ("activities", "steps"))
            ends = [database.execute(query, [pattern]).fetchone()[0] for pattern in patterns]
        return float(killed_ns - min(ends)) / 1e9


def store_cost() -> None:
    with loaded("--files=store") as store, loaded("--files=chrome") as chrome:
        for rate in (REAL_RATE, PEAK_RATE):
            store_ns, chrome_ns = medians(
                [agent.cost_ns(rate=rate, seconds=8) for agent in (store, chrome)] for _ in range(3)
            )
            measure = f"agent's time per activity, --files store, {rate:,}/s"
            show(measure, store_ns, "ns", ("chrome", chrome_ns), at_most=chrome_ns)
            show("  its peak memory", store.megabytes(), "MB", ("chrome", chrome.megabytes()))
    with ThreadPoolExecutor(10) as agents:
        lost_s = max(agents.map(_kill_one, [random.uniform(0, 10) for _ in range(KILLS)]))
    show(f"most that one of {KILLS} random kills has lost", lost_s, "s", at_most=10)
