"""Marks functions of the script itself, which is run and never imported.

It traces the script's top level until each has been defined, and no further.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType, FrameType, ModuleType
    from typing import Any, Callable

    from .targets import Target


def _names_of(script: dict[str, Any]) -> set[str]:
    stem = os.path.splitext(os.path.basename(script.get("__file__") or ""))[0]
    return {"__main__", getattr(script.get("__spec__"), "name", stem)}


def _last_definition(code: CodeType, name: str) -> int:
    """The offset of the last instruction that binds this name, or -1."""
    import dis

    stores = (one for one in dis.get_instructions(code) if one.opname.startswith("STORE_"))
    return max((one.offset for one in stores if one.argval == name), default=-1)


class ScriptWatch:
    def __init__(self, targets: list[Target], mark: Callable[[ModuleType, Target], None]) -> None:
        self._targets, self._mark = targets, mark
        self._due: dict[Target, int] = {}
        # A child of multiprocessing runs the script under another name, after a line of its own.
        is_child = "--multiprocessing-fork" in getattr(sys, "argv", ())
        self._name = "__mp_main__" if is_child else "__main__"
        if sys.gettrace() is None:  # or it is a debugger's
            sys.settrace(self._on_call)

    def _on_call(self, frame: FrameType, _event: str, _argument: object) -> Any:
        code = frame.f_code
        if code.co_name == "_bootstrap" and self._name != "__main__":
            sys.settrace(None)
        if code.co_name != "<module>" or frame.f_globals.get("__name__") != self._name or self._due:
            return None
        names = _names_of(frame.f_globals)
        self._due = {
            one: _last_definition(code, one.path.partition(".")[0])
            for one in self._targets
            if one.module in names
        }
        return self._on_line(frame, "line", None)

    def _on_line(self, frame: FrameType, event: str, _argument: object) -> Any:
        for target, offset in list(self._due.items()):
            is_bound = target.path.partition(".")[0] in frame.f_globals
            if is_bound or frame.f_lasti > offset or offset < 0 or event == "return":
                del self._due[target]
                self._mark(sys.modules[self._name], target)
        if self._due:
            return self._on_line
        if sys.gettrace() == self._on_call:
            sys.settrace(None)
        frame.f_trace = None
        return None
