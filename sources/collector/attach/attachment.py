"""Loads the collector into a process and its Python children, and takes it out again."""

import contextlib
import json
import os
import socket
import struct
import tempfile
from collections.abc import Callable
from pathlib import Path

import trio

from ....stream.config.ranks import rank_in
from ....stream.model.errors import KinestreamError, describe
from ....stream.runtime.control import Control
from ....stream.runtime.observers import Observers
from ....stream.runtime.pipeline import Sender
from ..injection import collector_path
from ..server import Collectors
from .candidates import Candidate, already_profiled, descendants_of, pythons_under
from .outside import watch_from_outside
from .remote_code import NotLoadedError, Scheduler, check_means, minds_a_missing_script

_SCRIPT = """
import importlib.util, os, sys
try:
    os.unlink({script!a})
    if os.path.exists({lifeline!a}):
        spec = importlib.util.spec_from_file_location("_kinestream_job", {package!a})
        if spec.name not in sys.modules:
            sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[spec.name])
        importlib.import_module(spec.name + ".attached").start({lifeline!a})
except Exception:
    pass
"""
_SCAN_SECONDS = 1.0
_LOADING_SECONDS = 1.0  # after which a process is read from outside, until it has loaded
_DETACH_SECONDS = 3.0
_MOST_PROCESSES = 256


class Attachment:
    """A source. `variables` are those that a process with an empty environment would need."""

    def __init__(
        self,
        root: Candidate,
        lifelines: socket.socket,
        variables: dict[str, str],
        collectors: Collectors,
        control: Control,
        observers: Observers,
    ) -> None:
        self._root, self._lifelines, self._variables = root, lifelines, variables
        self._collectors, self._control, self._observers = collectors, control, observers
        self._known: dict[int, Candidate] = {}
        self._answered: set[int] = set()
        self._settled: dict[int, trio.Event] = {}  # each has connected, or has had its time to
        self._scripts: dict[Path, Candidate] = {}
        self._ending, self._scheduler = trio.Event(), Scheduler()

    def detach(self) -> None:
        self._ending.set()

    async def run(self, send: Sender) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._collectors.run, send)
            async with trio.open_nursery() as lifelines:
                lifelines.start_soon(self._accept, lifelines)
                async with trio.open_nursery() as processes:
                    while self._root.is_running and not self._ending.is_set():
                        self._find_new(processes, send)
                        with trio.move_on_after(_SCAN_SECONDS):
                            await self._ending.wait()
                    self.detach()
                lifelines.cancel_scope.cancel()
            self._collectors.finish(_DETACH_SECONDS)
        for script, candidate in self._scripts.items():
            if not (candidate.is_running and minds_a_missing_script(candidate)):
                script.unlink(missing_ok=True)

    def _find_new(self, nursery: trio.Nursery, send: Sender) -> None:
        self._known = {pid: known for pid, known in self._known.items() if known.is_running}
        self._answered &= self._known.keys()
        self._settled = {pid: event for pid, event in self._settled.items() if pid in self._known}
        self._scripts = {path: owner for path, owner in self._scripts.items() if path.exists()}
        found = {self._root.pid: self._root} | pythons_under(self._root.pid)
        parents = descendants_of(self._root.pid)
        for pid, candidate in found.items():
            if pid in self._known:
                continue
            if len(self._known) >= _MOST_PROCESSES:
                self._observers.warn_once(f"only {_MOST_PROCESSES} processes are attached to")
                break
            self._known[pid], parent = candidate, found.get(parents.get(pid, 0))
            is_rank = not parent or rank_in(parent.environment) != rank_in(candidate.environment)
            # A later child of a profiled process has the collector from its start.
            if parent is None or parent.pid not in self._answered:
                self._settled[pid] = trio.Event()
                events = self._settled.get(parents.get(pid, 0)), self._settled[pid]
                nursery.start_soon(self._attach, candidate, is_rank, *events, send)

    async def _attach(
        self,
        candidate: Candidate,
        is_rank: bool,
        turn: trio.Event | None,
        settled: trio.Event,
        send: Sender,
    ) -> None:
        """A parent goes first, since its children are told from ranks as they connect."""
        failures: list[NotLoadedError] = []
        awaited, has_tried = "", trio.Event()

        def is_over() -> bool:
            return self._ending.is_set() or self._collectors.has_peer(candidate.pid)

        def wait_until(condition: str) -> None:
            nonlocal awaited
            awaited = condition
            patience.deadline = min(patience.deadline, trio.current_time() + _LOADING_SECONDS)

        async def load() -> None:
            try:
                await self._load(candidate, wait_until)
                wait_until("its main thread runs Python again")
            except NotLoadedError as error:
                patience.cancel()
                failures.append(error)
                if candidate.is_running and is_rank:
                    text = f"only stacks and NVML are shown, with no ops or GPU work: {error}"
                    self._observers.warn_once(text)
            has_tried.set()

        if turn is not None:
            await turn.wait()
        async with trio.open_nursery() as nursery:
            patience = trio.CancelScope()
            nursery.start_soon(load)
            with patience:
                while not is_over():
                    await trio.sleep(0.02)
            settled.set()
            if is_rank and not is_over() and candidate.is_running:
                if not failures:
                    self._observers.log(
                        f"pid {candidate.pid} has only stacks and NVML until {awaited}; "
                        "`kinestream stacks` shows where it is"
                    )
                shared = self._collectors.devices, self._control, self._observers
                await watch_from_outside(candidate, is_over, *shared, send)
            while not is_over() and candidate.is_running and not has_tried.is_set():
                await trio.sleep(_SCAN_SECONDS / 4)
            nursery.cancel_scope.cancel()  # a gdb that is at work finishes without us

    async def _load(self, candidate: Candidate, wait_until: Callable[[str], None]) -> None:
        check_means(candidate)
        lifeline = Path(self._lifelines.getsockname())
        if not (candidate.sees(collector_path()) and candidate.sees(lifeline)):
            raise NotLoadedError("the job does not see our files; attach from inside its container")
        try:
            self._scripts[script := self._write_script(candidate, lifeline)] = candidate
        except OSError as error:  # as when the process has just ended
            raise NotLoadedError(f"its script cannot be written: {describe(error)}") from None
        is_scheduled = False
        try:
            await self._scheduler.schedule(candidate, script, wait_until)
            is_scheduled = True
        finally:
            if not is_scheduled:
                script.unlink(missing_ok=True)

    def _write_script(self, candidate: Candidate, lifeline: Path) -> Path:
        owner = os.stat(f"/proc/{candidate.pid}").st_uid
        descriptor, name = tempfile.mkstemp(".py", "kinestream-attach-", lifeline.parents[1])
        with os.fdopen(descriptor, "w") as file:
            os.fchown(descriptor, owner, -1)
            package = collector_path().parents[1] / "job" / "__init__.py"
            places = {"script": name, "lifeline": str(lifeline), "package": str(package)}
            file.write(_SCRIPT.format(**places))
        return Path(name)

    async def _accept(self, nursery: trio.Nursery) -> None:
        listener = trio.SocketListener(trio.socket.from_stdlib_socket(self._lifelines.dup()))
        async with listener:
            while True:
                nursery.start_soon(self._hold, await listener.accept())

    async def _hold(self, lifeline: trio.SocketStream) -> None:
        """Closing it tells the process to stop collecting."""
        credentials = lifeline.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        pid, answer = struct.unpack("3i", credentials)[0], b""
        async with lifeline:
            with contextlib.suppress(trio.BrokenResourceError):
                # msgspec would refuse a path that is not UTF-8.
                await lifeline.send_all(json.dumps(self._variables).encode() + b"\n")
                answer = bytes(await lifeline.receive_some())
            if answer == b"profiled\n" and pid == self._root.pid:
                raise KinestreamError(f"cannot attach to pid {pid}: {already_profiled(self._root)}")
            if answer == b"\n":
                self._answered.add(pid)
                self._observers.log(f"attached to pid {pid}")
                with contextlib.suppress(trio.BrokenResourceError):
                    await lifeline.receive_some()
            elif answer:
                reason = answer.decode(errors="replace").strip()
                self._observers.warn_once(f"the collector was not loaded into pid {pid}: {reason}")
