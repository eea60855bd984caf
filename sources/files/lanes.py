"""The processes, threads and devices that a trace's events are on."""

import re
from typing import Any

from ...stream.model.kinds import Kind
from ...stream.model.redaction import redact
from .values import text, whole

_FIRST_NAMED_ID = 900_000_000
_NAME_CHARS = 4096
_XLA_GPU = re.compile(r"(?:/job:\S*|\S+ )?/device:GPU:([0-9]{1,4})(?![0-9])")


class Lanes:
    def __init__(self) -> None:
        self.pid_names: dict[int, str] = {}
        self.thread_names: dict[tuple[int, int], str] = {}
        self.device_of_pid: dict[int, int] = {}
        self.cpu_pids: dict[int, bool] = {}  # whether it ran ops or CUDA calls
        self.calling_pids: set[int] = set()
        self._named_ids: dict[str, int] = {}

    def name(self, event: dict[str, Any]) -> None:
        """Takes a metadata event."""
        args, (pid, tid) = event.get("args"), self.of(event)
        if isinstance(args, dict) and event.get("name") == "process_name":
            self.pid_names[pid] = redact(text(args.get("name"))[:_NAME_CHARS])
            if found := _XLA_GPU.match(self.pid_names[pid]):
                self.device_of_pid[pid] = int(found[1])
        elif isinstance(args, dict) and event.get("name") == "thread_name":
            self.thread_names[pid, tid] = text(args.get("name")).strip()[:_NAME_CHARS]

    def of(self, event: dict[str, Any]) -> tuple[int, int]:
        pid, tid = event.get("pid"), event.get("tid")
        if type(pid) is int and type(tid) is int and abs(pid) < 1 << 32 and abs(tid) < 1 << 32:
            return pid, tid
        (pid, pid_name), (tid, tid_name) = self._number(pid), self._number(tid)
        if pid_name:
            self.pid_names.setdefault(pid, pid_name)
        if tid_name:
            self.thread_names.setdefault((pid, tid), tid_name)
        return pid, tid

    def _number(self, given: Any) -> tuple[int, str | None]:
        """A pid or tid that every viewer can hold, and the name to show if it had to change."""
        name = text(whole(given) or 0)[:_NAME_CHARS]
        found = re.fullmatch(r"(?:stream )?(-?[0-9]{1,10})", name)
        if found and abs(int(found[1])) < 1 << 32:
            return int(found[1]), None
        return self._named_ids.setdefault(name, _FIRST_NAMED_ID + len(self._named_ids)), name

    def note_cpu(self, pid: int, runs_op: bool, calls_cuda: bool) -> None:
        self.cpu_pids[pid] = self.cpu_pids.get(pid) or runs_op or calls_cuda
        if calls_cuda:
            self.calling_pids.add(pid)

    def xla_kind(self, pid: int, tid: int, name: str) -> Kind:
        """JAX and TensorFlow give no category. A device's other lanes only repeat its streams."""
        is_stream = self.thread_names.get((pid, tid), "").startswith("Stream #")
        if not is_stream or not _XLA_GPU.match(self.pid_names.get(pid, "")):
            return Kind.OTHER
        return {"Memcpy": Kind.GPU_MEMCPY, "Memset": Kind.GPU_MEMSET}.get(name[:6], Kind.KERNEL)

    def device_and_stream(self, pid: int, tid: int, args: dict[str, Any]) -> tuple[int, int]:
        device, stream = whole(args.get("device")), whole(args.get("stream"))
        if type(device) is not int or not 0 <= device < 1 << 15:
            device = self.device_of_pid.get(pid, pid & 0x7FFF if pid >= 0 else 0)
        self.device_of_pid[pid] = device
        # Back from an extra lane, or from a name, to its stream.
        if tid >= _FIRST_NAMED_ID and type(stream) is int and abs(stream) < _FIRST_NAMED_ID:
            tid = stream
        return device, tid
