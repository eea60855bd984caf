"""Drives the real command, and reads what it writes as any consumer would."""

import atexit
import contextlib
import gzip
import importlib.util
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from decimal import Decimal
from pathlib import Path

import msgpack
import pytest
from kinestream.stream.wire.websocket import unpack_batch
from prometheus_client.parser import text_string_to_metric_families
from websockets.sync.client import connect

ROOT = Path(__file__).parents[1]
JOBS = ROOT / "tests" / "jobs"
SHARED = ROOT.parent / "shared"
KINESTREAM = str(Path(sys.executable).with_name("kinestream"))
PATIENCE_S = 60
GPU_WORK = ("kernel", "gpu_memcpy", "gpu_memset")


def require(found, what):
    """Skip where an outside program is absent, except in CI, which must install it."""
    if not found:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")
    return found


def shared(relative):
    if not (SHARED / relative).exists():
        pytest.skip(f"needs ../shared/{relative}")
    return SHARED / relative


def shared_tool(name):
    spec = importlib.util.spec_from_file_location(name, shared(f"tools/{name}.py"))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    exec(compile(Path(spec.origin).read_text(), spec.origin, "exec"), vars(module))
    return module


def eventually(check, what="the awaited state"):
    """Poll for a state of another process that has no event to wait on."""
    began = time.monotonic()
    while not (result := check()):
        waited_s = time.monotonic() - began
        assert waited_s < PATIENCE_S, f"{what} never came"
        time.sleep(min(0.02 + waited_s / 20, 0.2))  # each check takes CPU from that process
    return result


def free_port():
    """It stays bound, so the kernel gives it to nobody else, but a server that asks can have it."""
    holder = socket.socket()
    atexit.register(holder.close)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


def find_python(version):
    """On the PATH, from pyenv, or where .ci/run installs it."""
    folders = [
        *os.get_exec_path(),
        *Path.home().glob(".pyenv/versions/*/bin"),
        ROOT / f"build/python{version}/bin",
    ]
    for path in (Path(folder, f"python{version}") for folder in folders):
        if path.exists() and not subprocess.run([path, "-V"], capture_output=True).returncode:
            return path
    return None


def python_of(version):
    return require(find_python(version), f"Python {version}")


def newest_python():
    """From 3.12 on."""
    return next(filter(None, (find_python(f"3.{minor}") for minor in range(20, 11, -1))), None)


def children_of(pid):
    return [int(one) for one in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def workers_of(agent_pid):
    found = []
    for children in Path(f"/proc/{agent_pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):  # a thread or a child has just ended
            for pid in children.read_text().split():
                if b"agent.worker" in Path(f"/proc/{pid}/cmdline").read_bytes():
                    found.append(int(pid))
    return found


def trace_paths(folder):
    paths = Path(folder).rglob("*.json.gz")
    return sorted(path for path in paths if path.relative_to(folder).parts[0] != "captures")


def read_trace(path):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    text = gzip.decompress(Path(path).read_bytes()).decode()
    trace = json.loads(text, parse_float=Decimal, parse_constant=refuse)
    for event in trace["traceEvents"]:
        event["start_ns"] = trace["baseTimeNanoseconds"] + int(event["ts"] * 1000)
        event["end_ns"] = event["start_ns"] + int(event.get("dur", 0) * 1000)
    return trace


class Traces:
    def __init__(self, folder):
        self.paths = trace_paths(folder)
        self.files = [read_trace(path) for path in self.paths]
        self.events = [event for trace in self.files for event in trace["traceEvents"]]

    def of(self, *categories, name=None):
        found = [e for e in self.events if e.get("cat") in categories and name in (None, e["name"])]
        return sorted(found, key=lambda event: event["start_ns"])

    def names(self, *categories):
        return [event["name"] for event in self.of(*categories)]

    def links(self):
        """Each piece of GPU work, with the op that its External id leads to."""
        ops = {op["args"]["External id"]: op["name"] for op in self.of("cpu_op")} | {None: None}
        return [(work["name"], ops[work["args"].get("External id")]) for work in self.of(*GPU_WORK)]

    def dropped(self):
        counts = {}
        for trace in self.files:
            for loss in trace["kinestream_counts"]["dropped"]:
                counts[loss["reason"]] = counts.get(loss["reason"], 0) + loss["count"]
        return counts


class Viewer:
    """A WebSocket client that reads on a thread of its own."""

    def __init__(self, url):
        self.messages, self.batches = [], []
        self._changed = threading.Condition()
        self._stack = contextlib.ExitStack()
        self._connection = self._stack.enter_context(connect(url, proxy=None))
        self._thread = threading.Thread(target=self._read, daemon=True)
        self._thread.start()
        self.wait_for(lambda: self.messages)

    def _read(self):
        processes = {}
        with contextlib.suppress(Exception), self._stack:
            for data in self._connection:
                message = msgpack.unpackb(data)
                with self._changed:
                    self.messages.append(message)
                    if message["type"] == "activities":
                        self.batches.append(unpack_batch(message, processes))
                    self._changed.notify_all()

    def wait_for(self, check):
        with self._changed:
            result = self._changed.wait_for(check, PATIENCE_S)
        assert result, "the awaited message never came"
        return result

    def until_end(self):
        self.wait_for(lambda: self.messages[-1]["type"] == "end")
        return self

    def activities(self, *categories):
        found = (activity for batch in self.batches for activity in batch)
        return [one for one in found if not categories or one.category in categories]

    def of_type(self, message_type):
        return [message for message in self.messages if message["type"] == message_type]


class Outcome:
    """What a command has printed and written."""

    def __init__(self, cwd, status, stdout, stderr):
        self.folder = Path(cwd) / "kinestream-traces"
        self.status, self.stdout, self.stderr = status, stdout, stderr

    def finish(self):
        return self

    def succeeds(self):
        assert self.finish().status == 0, self.stderr
        assert "Traceback" not in self.stderr and "internal error" not in self.stderr, self.stderr
        return self

    def traces(self):
        return Traces(self.folder)

    def events(self):
        """What `--observer jsonl` has written so far."""
        path = self.folder / "events.jsonl"
        return [*map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else [])]

    def counts(self):
        """The activities by kind, and what was dropped, as the observers were last told."""
        return [event["data"] for event in self.events() if event["type"] == "event_counts"][-1]

    def incidents(self, incident_type=None, **details):
        told = (event["data"] for event in self.events() if event["type"] == "incident")
        return [
            incident
            for incident in told
            if incident_type in (None, incident["type"])
            and details.items() <= incident["details"].items()
        ]


class Command(Outcome):
    """A running `kinestream` command, in a process group of its own."""

    def __init__(self, arguments, cwd, env):
        super().__init__(cwd, status=None, stdout=None, stderr="")
        self.process = subprocess.Popen(
            list(map(str, arguments)),
            cwd=cwd,
            env=os.environ | {name: str(value) for name, value in env.items()},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            process_group=0,
        )
        self._changed = threading.Condition()
        self._reader = threading.Thread(target=self._read_stderr, daemon=True)
        self._reader.start()

    def _read_stderr(self):
        with self.process.stderr:
            for line in self.process.stderr:
                with self._changed:
                    self.stderr += line
                    self._changed.notify_all()

    def says(self, pattern):
        with self._changed:
            found = self._changed.wait_for(lambda: re.search(pattern, self.stderr), PATIENCE_S)
        assert found, f"{pattern!r} is not in:\n{self.stderr}"
        return found

    @property
    def url(self):
        return self.says(r"http://\S+")[0]

    @property
    def port(self):
        return int(self.url.rpartition(":")[2].strip("/"))

    @property
    def agent_pid(self):
        """Of `run`: its only child with a session of its own."""

        def find():
            with contextlib.suppress(OSError):
                return next(
                    (pid for pid in children_of(self.process.pid) if os.getsid(pid) == pid), None
                )

        return eventually(find)

    def get(self, path, **headers):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(
            urllib.request.Request(self.url + path, headers=headers), timeout=PATIENCE_S
        ) as reply:
            return reply.read()

    def is_ready(self):
        """False while a hub catches up, and answers 503."""
        with contextlib.suppress(urllib.error.HTTPError):
            return bool(self.get("metrics"))
        return False

    def samples(self, name):
        families = text_string_to_metric_families(self.get("metrics").decode())
        return [
            one for family in families for one in family.samples if one.name == f"kinestream_{name}"
        ]

    def metric(self, name, **labels):
        return sum(one.value for one in self.samples(name) if labels.items() <= one.labels.items())

    def viewer(self, query="history=1"):
        return Viewer(f"ws{self.url[4:]}ws?{query}")

    def line(self):
        line = self.process.stdout.readline()
        assert line, f"the job ended early:\n{self.finish().stderr}"
        return line.strip()

    def tell(self, text=""):
        self.process.stdin.write(text + "\n")
        self.process.stdin.flush()

    def finish(self):
        if self.status is None:
            with contextlib.suppress(BrokenPipeError):
                self.process.stdin.close()
            with self.process.stdout:
                self.stdout = self.process.stdout.read()
            self.status = self.process.wait(PATIENCE_S)
            self._reader.join(PATIENCE_S)
        return self

    def stop(self):
        self.process.terminate()
        return self.finish()

    def kill(self):
        if self.process.poll() is None:
            for pid in children_of(self.process.pid):
                with contextlib.suppress(ProcessLookupError):  # it has just ended
                    os.kill(pid, signal.SIGKILL)
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
