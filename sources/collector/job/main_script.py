"""Marks functions of the script itself, which is run and never imported.

It watches the script's top level until each has been defined, and no further.
"""

from __future__ import annotations

import sys

from .targets import names_of_script

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType, FrameType, ModuleType
    from typing import Any, Callable

    from .targets import Target

# A child of multiprocessing runs the script under the second name, after a line of its own.
_SCRIPTS = ("__main__", "__mp_main__")
_WORKER = "multiprocessing.process"
_LAUNCHERS = {f"multiprocessing.{name}" for name in ("spawn", "forkserver", "resource_tracker")}


class _Bindings:
    """Where some code binds a name. An offset is -1 if it never does."""

    def __init__(self, code: CodeType, name: str) -> None:
        import dis

        self.name, self.first_line = name, 0
        self.last_defined = self.last_assigned = -1  # by a `def` or `class`, and by anything
        lines, line, is_defining = dict(dis.findlinestarts(code)), 0, False
        for instruction in dis.get_instructions(code):
            line = lines.get(instruction.offset) or line
            if getattr(instruction.argval, "co_name", None) == name:
                is_defining = True
            elif instruction.opname.startswith("STORE_") and instruction.argval == name:
                self.first_line = min(self.first_line or line, line)
                self.last_assigned = instruction.offset
                if is_defining:
                    self.last_defined, is_defining = instruction.offset, False


class ScriptWatch:
    def __init__(self, targets: list[Target], mark: Callable[[ModuleType, Target], None]) -> None:
        self._targets, self._mark = targets, mark
        self._due: dict[Target, _Bindings] = {}
        # The script's. Held any longer, its globals would be cleared before its objects are freed.
        self._frame: Any = None
        self._module: Any = None
        self._first_line = 0  # that binds a name which is due
        if sys.gettrace() is None:  # or it is a debugger's
            sys.settrace(self._trace)

    def _trace(self, frame: FrameType, event: str, _argument: object) -> Any:
        code, name = frame.f_code, frame.f_globals.get("__name__")
        if frame is self._frame:
            self._mark_defined(has_ended=event == "return")
            self._trace_or_stop()
        elif self._frame:
            return None
        elif name == _WORKER and code.co_name == "_bootstrap":
            self._stop_tracing()
        elif name in _SCRIPTS and code.co_name == "<module>":
            is_launcher = code.co_filename == "<string>" and _LAUNCHERS & set(code.co_names)
            if is_launcher:
                self._filter_events()
            else:
                self._begin(frame)
        elif code.co_name == "_run_module_as_main":  # which first imports the script's package
            self._filter_events()
        return self._trace if frame is self._frame and sys.gettrace() == self._trace else None

    def _begin(self, frame: FrameType) -> None:
        code, names = frame.f_code, names_of_script(frame.f_globals)
        self._frame, self._module = frame, sys.modules[frame.f_globals["__name__"]]
        self._due = {
            target: _Bindings(code, target.path.partition(".")[0])
            for target in self._targets
            if target.module in names
        }
        self._mark_defined()
        if self._due and sys.version_info >= (3, 12):
            from . import monitoring

            if monitoring.watch_lines(code, self._on_line, lambda: self._on_line(None)):
                return self._stop_tracing()
        return self._trace_or_stop()

    def _on_line(self, line: int | None) -> bool:
        """`line` is None at the end."""
        if not self._due or (line is not None and line < self._first_line):
            return False
        self._mark_defined(has_ended=line is None)
        if not self._due:
            from . import monitoring

            monitoring.forget(self._frame.f_code)
            self._frame = self._module = None
        return True

    def _mark_defined(self, has_ended: bool = False) -> None:
        for target, bindings in list(self._due.items()):
            is_bound = bindings.name in self._frame.f_globals
            last = bindings.last_defined if is_bound else bindings.last_assigned
            if is_last := self._frame.f_lasti > last or last < 0 or has_ended:
                del self._due[target]
            if is_last or is_bound:
                self._mark(self._module, target)
        self._first_line = min((bindings.first_line for bindings in self._due.values()), default=0)

    def _trace_or_stop(self) -> None:
        if self._due:
            self._filter_events()
        else:
            self._stop_tracing()
            self._frame.f_trace = self._frame = self._module = None

    def _stop_tracing(self) -> None:
        if sys.gettrace() == self._trace:
            sys.settrace(None)

    def _filter_events(self) -> None:
        """A tracer in Python would run at each call that the job makes."""
        import contextlib

        if sys.gettrace() == self._trace:
            with contextlib.suppress(ImportError, AttributeError, KeyError, OSError):
                from .native import set_tracer

                set_tracer(self._trace, (*_SCRIPTS, _WORKER), self._frame, self._first_line)
