"""Lists the names that users' programs depend on, one to a line, as this build has them."""

import inspect
import json
import re
import subprocess
import urllib.error

import kinestream
import pyarrow.parquet
from prometheus_client.parser import text_string_to_metric_families
from websockets.sync.client import connect

from tests.support import KINESTREAM, eventually

ROUTES = ("", "metrics", "healthz", "trace", "ws", "view", "control")
# Maps whose keys are data and not part of a format.
_OPEN_MAPS = ("metadata", "idle_ns", "header", "values", "tables.metadata[]")


def key_paths(value, path):
    """Such as `report.processes[].pid`, for every key at any depth."""
    if isinstance(value, dict) and not path.endswith(_OPEN_MAPS):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from key_paths(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from key_paths(item, f"{path}[]")


def _help(*command):
    return subprocess.check_output([KINESTREAM, *command, "--help"], text=True)


def commands():
    for command in re.findall(r"^  (\w+)  ", _help().partition("Commands:")[2], re.MULTILINE):
        yield f"command {command}"
        for flags in re.findall(r"^  (-[\w-]+(?:, -[\w-]+)*)", _help(command), re.MULTILINE):
            yield from (f"command {command} {flag}" for flag in flags.split(", "))


def python_api():
    for name in kinestream.__all__:
        yield f"python {name}"
        value = getattr(kinestream, name)
        if name in ("Kind", "FieldType"):
            yield from (f"python {name}.{member.name}" for member in value)
        elif name == "CATALOG":
            yield from (f"python CATALOG[{key}]" for key in value)
            yield from (f"python CATALOG[{key}] = {sort.name}" for key, sort in value.items())
        elif not name.endswith("Error") and name != "Session":
            for at, one in enumerate(inspect.signature(value).parameters.values()):
                is_named = one.kind in (one.KEYWORD_ONLY, one.VAR_KEYWORD)
                yield f"python {name}({'*' if is_named else at}: {one.name})"


def routes(agent):
    for route in ROUTES:
        try:
            agent.get(route)
        except urllib.error.HTTPError as error:
            with error:
                if error.code == 404:
                    continue
        yield f"route /{route}"


def metrics(agent):
    """Of `two_ranks.py`, once it has run."""
    eventually(lambda: agent.metric("step_duration_seconds_count") >= 30)  # with or without step 0
    for name in ("straggler_wait_ratio", "gpu_power_watts", "line_gpu_idle_seconds_total"):
        eventually(lambda name=name: agent.samples(name), name)
    for family in text_string_to_metric_families(agent.get("metrics").decode()):
        for one in family.samples:
            yield f"metric {one.name} {family.type} {{{','.join(sorted(one.labels))}}}"


def view_messages(agent):
    stretch = {"span_ns": 60 * 10**9}
    requests = [stretch | {"type": "summary"}, stretch | {"type": "view", "pixels": 100}]
    requests += [{"type": "search", "text": "gemm"}, {"type": "nonsense"}]
    awaited = {"summary", "frame", "selection", "refused", "steps", "incidents"}
    with connect(f"ws{agent.url[4:]}view", proxy=None, max_size=None) as socket:
        for request in requests:
            socket.send(json.dumps(request))
        while awaited:
            message = json.loads(socket.recv(60))
            awaited.discard(message["type"])
            if message["type"] == "found":
                socket.send(json.dumps(message["place"] | {"type": "select"}))
            yield from key_paths(message, f"/view {message['type']}")


def stream_messages(messages):
    for message in messages:
        yield from key_paths(message, f"/ws {message['type']}")


def documents(window, store):
    """`window` holds the files of `two_ranks.py`."""
    ranks = sorted(window.rglob("*-rank?-*"))
    for command in (("report", window), ("diff", *ranks), ("report", store)):
        printed = subprocess.check_output([KINESTREAM, *command, "--json"])
        yield from key_paths(json.loads(printed), f"json {command[0]}")


def store_columns(store):
    """What users' SQL can name."""
    for path in store.glob("*/*.parquet"):
        for column in pyarrow.parquet.read_schema(path):
            yield f"store {path.parent.name}.{column.name} {column.type}"
