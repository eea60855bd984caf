"""What a whole agent can take on one core, and what it uses."""

import importlib
import random
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .agents import served
from .clients import watch
from .figures import check, show
from .jobs import PeerPerOp, PeerTransformer
from .load import GRAPHS, NODES, REAL_RATE
from .programs import KINESTREAM, LOAD, alone, alone_once

_MOST_MB = 400
KILLS = 50


def agent_cost() -> None:
    peer_rate, sustained, megabytes = PeerPerOp(*alone("add_peer")).per_second, 0, 0.0
    with served(one_core=True) as agent, agent.attach(LOAD):
        watch(agent)
        agent.cost_ns(rate=REAL_RATE, seconds=1)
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
            ends = [database.execute(query, [pattern]).fetchall()[0][0] for pattern in patterns]
        return float(killed_ns - min(ends)) / 1e9


def kill_loss() -> None:
    with ThreadPoolExecutor(10) as agents:
        lost_s = max(agents.map(_kill_one, [random.uniform(0, 10) for _ in range(KILLS)]))
    show(f"most that one of {KILLS} random kills has lost", lost_s, "s", at_most=10)
