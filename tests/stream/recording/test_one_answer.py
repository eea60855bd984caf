"""The same stretch has the same answer, whichever way it is asked for."""

import itertools
import os
import random
from collections import Counter

import pytest
import trio
from kinestream.stream.analysis.tables.view import as_shown
from kinestream.stream.config.selection import Selection
from kinestream.stream.config.settings import Config
from kinestream.stream.config.trace_ids import TraceIds
from kinestream.stream.model.digest import merge_tables
from kinestream.stream.model.errors import KinestreamError
from kinestream.stream.recording.exact import accounted, read_in_order
from kinestream.stream.recording.selection import choose
from kinestream.stream.recording.summarise import cuts_of, summarise
from kinestream.tools.agent.downloads import download_route
from kinestream.tools.exporting import export
from kinestream.tools.inputs import study

from tests.random_jobs import START, Plan, record, relayed, shipments_of

# The later ones have a silent rank, a job that ends while paused, or a step at a pause's edge.
SEEDS = sorted({*range(int(os.environ.get("ENGINE_SEEDS", 6))), 33, 43, 110, 115})
EXACT = {"activities", "links", "kernels", "classes", "annotations", "delays", "copies"}
EXACT |= {"collectives", "bus", "spans", "split", "no_data"}


def rows_of(tally, width=3):
    rows = zip(tally.names, tally.values[:, :width].tolist(), strict=True)
    return {name: values for name, values in rows if any(values)}


def tables_in(tables, wanted=None):
    found = {key: rows_of(own) for key, own in tables.items() if not wanted or key[0] in wanted}
    return {key: rows for key, rows in found.items() if rows}


def answers_in(summary):
    """All that is shown, but for the keys and pids that tell processes apart."""
    incidents = [(told.type, told.rank, told.text) for told in summary.incidents]
    by_rank = {
        process.rank: {
            "tables": tables_in(own.tables),
            "steps": {
                name: own.steps[name].tolist()
                for name in own.steps.SCHEMA
                if name not in ("process", "rank")
            },
        }
        for process, own in summary.processes.items()
    }
    return {
        "exact": summary.is_exact,
        "activities": summary.activities,
        "jobs": [job for _, job in summary.jobs],
        "incidents": [told for told in incidents if told[0] != "straggler"],
        "stragglers told": [told for told in incidents if told[0] == "straggler"],
        "dropped": sum(dropped.count for dropped in summary.dropped),
        **by_rank,
    }


def of_memory(recorded, selection):
    return summarise(recorded.memory, choose(recorded.memory, selection))


def of_paths(selection, *paths):
    return study(Config(), paths, selection)


def windows_of(recorded):
    return sorted(recorded.folder.glob("2*"))


def download(recorded, path, start_ns, end_ns):
    route = download_route(recorded.memory, None, TraceIds())
    reply = trio.run(route, {"start_ns": [str(start_ns)], "end_ns": [str(end_ns)]}, "")
    path.write_bytes(reply.body)
    return path


def assert_same(found, expected):
    assert not (own := differences(found, expected)), "\n".join(str(one)[:300] for one in own[:30])


def differences(one, other, path=()):
    if isinstance(one, dict) and isinstance(other, dict):
        keys = sorted(one.keys() | other.keys(), key=str)
        return [
            own for key in keys for own in differences(one.get(key), other.get(key), (*path, key))
        ]
    return [] if one == other or str(one) == str(other) else [(path, one, other)]


@pytest.fixture(scope="module", params=SEEDS)
def job(request, tmp_path_factory):
    dice, folder = random.Random(request.param), tmp_path_factory.mktemp("job")
    plan = Plan.random(dice)
    live = record(folder / "live", shipments_of(plan, request.param))
    hub = record(folder / "hub", relayed(live.batches))
    end_ns = min(recorded.end_ns for recorded in live.memory.processes())
    return plan, live, hub, sorted(dice.randrange(START, end_ns) for _ in range(3))


def test_exact_sources_agree_exactly(job, tmp_path):
    _, live, hub, edges = job
    for at, (start_ns, end_ns) in enumerate(itertools.pairwise(edges)):
        selection = Selection(start=start_ns, end=end_ns)
        exported = tmp_path / f"exported{at}.json"
        if not any(live.memory.activities(choose(live.memory, selection).periods)):
            with pytest.raises(KinestreamError, match="no activity was recorded"):
                export(Config(), [live.folder / "store"], selection, exported)
            continue
        export(Config(), [live.folder / "store"], selection, exported)
        export(Config(), [live.folder / "store"], selection, tmp_path / f"folder{at}")
        sources = {
            "exported folder": of_paths(Selection(), tmp_path / f"folder{at}"),
            "store": of_paths(selection, live.folder / "store"),
            "trace files": of_paths(selection, *windows_of(live)),
            "download": of_paths(
                Selection(), download(live, tmp_path / f"{at}.json.gz", start_ns, end_ns)
            ),
            "download from the store": of_paths(Selection(), exported),
            "hub": of_memory(hub, selection),
            "hub's store": of_paths(selection, hub.folder / "store"),
        }
        expected = answers_in(of_memory(live, selection))
        assert expected["exact"]
        found = {name: answers_in(summary) for name, summary in sources.items()}
        for name in ("hub", "hub's store"):  # it compares the ranks itself, as their batches come
            found[name]["stragglers told"] = expected["stragglers told"]
        assert_same(found, dict.fromkeys(sources, expected))


def raw_tables(recording, start_ns, end_ns):
    """By rank, from activities, and before estimates are applied."""
    selection = choose(recording, Selection(start=start_ns, end=end_ns))
    losses = recording.losses(selection.periods)
    return {
        recorded.process.rank: accounted(
            *(recorded.process, cut, read_in_order(recording, recorded, cut.period)),
            [loss for owner, loss in losses if owner is recorded],
        ).tables
        for recorded, cut in cuts_of(recording, selection).items()
    }


def times_in(tables):
    wanted = "idle", "split", "no_data", "startup_idle"
    return {
        key: dict(+Counter(own.column()))
        for key, own in tables.items()
        if key[0] in wanted and any(own.column().values())
    }


def test_time_by_cause_adds_up_from_the_parts_to_what_was_said_live(job):
    plan, live, _, edges = job
    parts = [raw_tables(live.memory, *own) for own in itertools.pairwise([0, *edges, 2 * START])]
    for rank in range(plan.ranks):
        digests = (batch.digest for batch in live.batches if batch.process.rank == rank)
        said = merge_tables(digest.tables for digest in digests if digest)
        assert_same(times_in(merge_tables(own[rank] for own in parts)), times_in(said))
        assert any(key[0] == "idle" for key in times_in(said))


def test_digests_agree_with_the_activities_in_totals_and_names(job, tmp_path):
    plan, live, hub, _ = job
    summarised = record(tmp_path, relayed(live.batches, is_summary=True))
    everything = Selection()
    sources = {
        "memory": of_memory(live, everything),
        "store": of_paths(everything, live.folder / "store"),
        "trace files": of_paths(everything, *windows_of(live)),
        "hub": of_memory(hub, everything),
        "hub's store": of_paths(everything, hub.folder / "store"),
        "hub of summaries": of_memory(summarised, everything),
    }
    wanted = EXACT | ({"ops", "cpu_ops", "idle"} if plan.budget_step is None else set())

    def comparable(tables):
        totals = {
            key: sum(own.column().values())
            for key, own in tables.items()
            if key[0] in ("idle", "ops")
        }
        times = {
            key: dict(+Counter(own.column())) for key, own in tables.items() if key[0] in wanted
        }
        return {
            "counts": tables_in(tables, EXACT),
            "times": {key: own for key, own in times.items() if own},
            "totals": totals,
        }

    exact = raw_tables(live.memory, 0, 2 * START)
    expected = {rank: comparable(as_shown(tables)) for rank, tables in exact.items()}
    found = {
        name: {process.rank: comparable(own.tables) for process, own in summary.processes.items()}
        for name, summary in sources.items()
    }
    assert_same(found, dict.fromkeys(sources, expected))
    rest = {
        name: {key: own for key, own in answers_in(summary).items() if key in ("jobs", "dropped")}
        for name, summary in sources.items()
    }
    assert_same(rest, dict.fromkeys(sources, rest["memory"]))
