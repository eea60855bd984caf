"""Marks functions of the script itself, which is run and never imported.

It traces the script's top level until each has been defined, and no further.
"""

from __future__ import annotations

import sys

from .targets import names_of_script

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType, FrameType, ModuleType
    from typing import Any, Callable

    from .targets import Target


def _last_bindings(code: CodeType, name: str) -> tuple[int, int]:
    """The last offsets at which a `def` or `class` binds this name, and anything does; or -1."""
    import dis

    defined, assigned, is_defining = -1, -1, False
    for one in dis.get_instructions(code):
        if getattr(one.argval, "co_name", None) == name:
            is_defining = True
        elif one.opname.startswith("STORE_") and one.argval == name:
            defined, assigned = one.offset if is_defining else defined, one.offset
            is_defining = False
    return defined, assigned


class ScriptWatch:
    def __init__(self, targets: list[Target], mark: Callable[[ModuleType, Target], None]) -> None:
        self._targets, self._mark = targets, mark
        self._due: dict[Target, tuple[int, int]] = {}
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
        names = names_of_script(frame.f_globals)
        self._due = {
            one: _last_bindings(code, one.path.partition(".")[0])
            for one in self._targets
            if one.module in names
        }
        return self._on_line(frame, "line", None)

    def _on_line(self, frame: FrameType, event: str, _argument: object) -> Any:
        for target, (defined, assigned) in list(self._due.items()):
            is_bound = target.path.partition(".")[0] in frame.f_globals
            last = defined if is_bound else assigned
            if is_last := frame.f_lasti > last or last < 0 or event == "return":
                del self._due[target]
            if is_last or is_bound:
                self._mark(sys.modules[self._name], target)
        if self._due:
            return self._on_line
        if sys.gettrace() == self._on_call:
            sys.settrace(None)
        frame.f_trace = None
        return None
