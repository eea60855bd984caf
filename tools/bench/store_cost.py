"""What the store costs beside Chrome traces, and what a kill leaves of it."""

import importlib
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .agent_cost import PEAK_RATE, REAL_RATE, cost_ns, loaded
from .harness import KINESTREAM, Bench, Result

KILLS = 50


def _kill_one(seconds: float) -> float:
    """Returns the seconds that the store lacks. Raises if it does not open."""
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
            tables = {one.parent for one in Path(folder).glob("store/*/*.parquet")}
            for table in tables:
                database.read_parquet(f"{table}/*.parquet").fetchall()
            query = "select max(start_ns + duration_ns) from read_parquet(?)"
            patterns = (f"{folder}/store/{one}/*.parquet" for one in ("activities", "steps"))
            ends = [database.execute(query, [one]).fetchall()[0][0] for one in patterns]
        return float(killed_ns - min(ends)) / 1e9


def store_cost(bench: Bench) -> Iterator[Result]:
    with loaded(bench, "--files=store") as store, loaded(bench, "--files=chrome") as chrome:
        for rate in (REAL_RATE, PEAK_RATE):
            runs = [
                [cost_ns(*own, rate=rate, seconds=8) for own in (store, chrome)] for _ in range(3)
            ]
            ours, theirs = map(statistics.median, zip(*runs, strict=True))
            yield Result(
                *(
                    f"agent's time per activity, --files store, {rate:,}/s",
                    ours,
                    "ns",
                    "chrome",
                    theirs,
                ),
                "peak {:.0f} and {:.0f} MB".format(
                    *(own[0].megabytes() for own in (store, chrome))
                ),
                ("below it", ours < theirs),
            )
    yield kills()


def kills() -> Result:
    with ThreadPoolExecutor(10) as agents:
        lost = list(agents.map(_kill_one, [random.uniform(0, 10) for _ in range(KILLS)]))
    return Result(
        *(f"most that one of {KILLS} random kills has lost", max(lost), "s"),
        note="every store opens, in DuckDB too",
        target=("at most 10", max(lost) <= 10),
    )
