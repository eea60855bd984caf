"""The functions of native/core/turns.c, which follow spans through tasks, generators and threads.

A chain names some open spans, and means nothing to Python. It is None if there are none.
"""

from __future__ import annotations

import ctypes
from typing import Any, Optional

from . import native

Chain = Optional[bytes]


def _function(name: str, result: Any = None) -> Any:
    function = native.library()[name]
    function.restype = result
    return function


enter = _function("ks_enter")
enter_executor = _function("ks_enter_executor")
enter_late = _function("ks_enter_late", ctypes.c_int)
leave = _function("ks_leave", ctypes.c_char_p)
running_spans = _function("ks_running_spans", ctypes.c_char_p)
suspend = _function("ks_suspend", ctypes.c_char_p)
resume = _function("ks_resume")
disown = _function("ks_disown")
OF_THREAD, OF_TASK = 0, 1  # for `running_spans`
