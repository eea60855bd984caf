"""Profiles a running process for as long as `kinestream attach` keeps a connection open."""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import importlib
import json
import os
import signal
import socket
import sys
import threading  # noqa: F401 - it takes the thread that first imports it for the main one

from . import collector, install

_SET_THREAD_NAME = 15  # of prctl
_SHARED_WITH_TOOLS = ("CUDA_INJECTION64_PATH", "NVTX_INJECTION64_PATH")


def start(lifeline: str) -> None:
    """Returns at once. The rest happens on a thread that `threading` does not know."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        _thread.start_new_thread(_stay, (lifeline,))
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _stay(lifeline: str) -> None:
    """It is sent a line of variables, and answers with a line that is empty if all is well."""
    with contextlib.suppress(Exception), socket.socket(socket.AF_UNIX) as connection:
        ctypes.CDLL(None).prctl(_SET_THREAD_NAME, b"kinestream")  # see fork_warning.py
        connection.settimeout(None)
        connection.connect(lifeline)
        with connection.makefile("rb") as lines:
            variables = json.loads(lines.readline())
        agent = os.environ.get("KINESTREAM_AGENT_SOCKET")
        # A child that began during an earlier `attach` still has its variables.
        if agent and (os.path.exists(agent) or "KINESTREAM_ATTACHED" not in os.environ):
            is_ours = agent == variables["KINESTREAM_AGENT_SOCKET"]  # it is a child of the job
            if is_ours:
                collector()
            connection.sendall(b"\n" if is_ours else b"profiled\n")
            return
        changes = _set(variables)
        try:
            connection.sendall(_collect().encode(errors="replace") + b"\n")
            connection.recv(1)
        finally:
            _stop(changes)


def _set(variables: dict[str, str]) -> dict[str, tuple[str | None, str]]:
    """For the collector, and for the children to come. Returns each one's old and new value."""
    variables = {
        name: value
        for name, value in variables.items()
        if not (name in _SHARED_WITH_TOOLS and os.environ.get(name))
    }
    if own := os.environ.get("PYTHONPATH"):
        variables["PYTHONPATH"] = variables["PYTHONPATH"].rstrip("/") + os.pathsep + own
    changes = {name: (os.environ.get(name), value) for name, value in variables.items()}
    os.environ.update(variables)
    return changes


def _collect() -> str:
    try:
        ctypes.CDLL(os.environ["KINESTREAM_COLLECTOR"])
        collector()
        for name in {"torch", "torch._dynamo", "jax", "tensorflow"} & sys.modules.keys():
            importlib.import_module(name)  # which waits for an import that is under way
        install()
        _reconnect_spans()
    except Exception as error:
        return " ".join(f"{type(error).__name__}: {error}".split())
    return ""


def _stop(changes: dict[str, tuple[str | None, str]]) -> None:
    try:
        if library := collector():
            library.ks_stop()
    finally:
        for name, (old, new) in changes.items():
            if os.environ.get(name) != new:
                continue  # the job has set it since
            if old is None:
                del os.environ[name]
            else:
                os.environ[name] = old
        _reconnect_spans()


def _reconnect_spans() -> None:
    """The job's own copy of kinestream, if it has one, and ours."""
    for package in ("kinestream.sources.collector.job", __package__):
        if spans := sys.modules.get(f"{package}.spans"):
            spans.connect()
