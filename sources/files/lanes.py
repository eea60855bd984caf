"""The processes, threads and devices that a trace's events are on."""

import re
from typing import Any

from ...stream.model.redaction import redact
from .values import text
from .whole_numbers import whole

_FIRST_NAMED_ID = 900_000_000
_NAME_CHARS = 4096
_MOST_CATEGORIES = 4096
XLA_GPU = re.compile(r"(?:/job:\S*|\S+ )?/device:GPU:([0-9]{1,4})(?![0-9])")
ASCEND = "Ascend Hardware"
_NAMED_DEVICE = re.compile(r"(?:GPU|MTIA|NPU|XPU) ?([0-9]{1,4})")


class Lanes:
    def __init__(self) -> None:
        self.pid_names: dict[int, str] = {}
        self.thread_names: dict[tuple[int, int], str] = {}
        self.device_of_pid: dict[int, int] = {}
        self.cpu_pids: dict[int, bool] = {}  # whether it ran ops or CUDA calls
        self.calling_pids: set[int] = set()
        self.working_pids: set[int] = set()  # of the devices that have work
        # Of spans of no known kind, by pid and category: whether any seems to be a device's.
        self.other_categories: dict[tuple[int, str], bool] = {}
        self._named_ids: dict[str, int] = {}
        self._named_devices: dict[int, int] = {}  # by pid

    def name(self, event: dict[str, Any]) -> None:
        """Takes a metadata event."""
        args, (pid, tid) = event.get("args"), self.of(event)
        if isinstance(args, dict) and event.get("name") == "process_name":
            self.pid_names[pid] = redact(text(args.get("name"))[:_NAME_CHARS])
            if found := XLA_GPU.match(self.pid_names[pid]):
                self.device_of_pid[pid] = int(found[1])
        elif isinstance(args, dict) and event.get("name") == "thread_name":
            self.thread_names[pid, tid] = text(args.get("name")).strip()[:_NAME_CHARS]
        if isinstance(args, dict) and event.get("name") in ("process_name", "process_labels"):
            if found := _NAMED_DEVICE.fullmatch(text(args.get("name", args.get("labels")))):
                self._named_devices[pid] = int(found[1])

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

    def note_other(self, pid: int, category: str, seems_on_device: bool) -> None:
        key, known = (pid, category), self.other_categories
        if key in known or len(known) < _MOST_CATEGORIES:
            known[key] = known.get(key) or seems_on_device

    def device_and_stream(self, pid: int, tid: int, args: dict[str, Any]) -> tuple[int, int]:
        device, stream = args.get("device"), args.get("stream")
        if type(device) is not int or not 0 <= device < 1 << 15:
            device = self.device_of_pid.get(pid, self._named_devices.get(pid))
        if device is None:
            # Kineto's pid is the device's number. Ascend's is made up.
            is_made_up = "Task Type" in args or self.pid_names.get(pid) == ASCEND
            device = (len(self.device_of_pid) if is_made_up else max(pid, 0)) & 0x7FFF
        self.device_of_pid[pid] = device
        # Back from an extra lane, or from a name, to its stream.
        if tid >= _FIRST_NAMED_ID and type(stream) is int and abs(stream) < _FIRST_NAMED_ID:
            tid = stream
        return device, tid
