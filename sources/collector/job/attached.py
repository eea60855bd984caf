"""Profiles a running process for as long as `kinestream attach` keeps a connection open."""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import os
import signal
import socket
import sys

from . import collector, install

_SET_THREAD_NAME = 15  # of prctl


def start(lifeline: str, variables: dict[str, str]) -> None:
    """Returns at once. The rest happens on a thread that `threading` does not know."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        _thread.start_new_thread(_stay, (lifeline, variables))
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _stay(lifeline: str, variables: dict[str, str]) -> None:
    """It answers with a line, which is empty if all is well."""
    with contextlib.suppress(Exception), socket.socket(socket.AF_UNIX) as connection:
        ctypes.CDLL(None).prctl(_SET_THREAD_NAME, b"kinestream")  # see fork_warning.py
        connection.settimeout(None)
        connection.connect(lifeline)
        agent = os.environ.get("KINESTREAM_AGENT_SOCKET")
        # A child that began during an earlier `attach` still has its variables.
        if agent and (os.path.exists(agent) or "KINESTREAM_ATTACHED" not in os.environ):
            is_ours = agent == variables["KINESTREAM_AGENT_SOCKET"]  # it is a child of the job
            if is_ours:
                collector()
            connection.sendall(b"\n" if is_ours else b"profiled\n")
            return
        before = {name: os.environ.get(name) for name in variables}
        os.environ.update(variables)
        try:
            connection.sendall(_collect().encode(errors="replace") + b"\n")
            connection.recv(1)
        finally:
            _stop(before)


def _collect() -> str:
    try:
        ctypes.CDLL(os.environ["KINESTREAM_COLLECTOR"])
        collector()
        install()
        _reconnect_spans()
    except Exception as error:
        return " ".join(f"{type(error).__name__}: {error}".split())
    return ""


def _stop(before: dict[str, str | None]) -> None:
    try:
        if library := collector():
            library.ks_stop()
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value
        _reconnect_spans()


def _reconnect_spans() -> None:
    """The job's own copy of kinestream, if it has one, and ours."""
    for package in ("kinestream.sources.collector.job", __package__):
        if spans := sys.modules.get(f"{package}.spans"):
            spans.connect()
