"""For `kinestream doctor`: reports, from the job's own Python, on torch and its observer."""

from __future__ import annotations

import ctypes
import importlib
import json

from .build import build_observer, cached_observer


def report(build: bool) -> None:
    found: dict[str, str | None] = {}
    try:
        torch = importlib.import_module("torch")
        found.update(version=str(torch.__version__), cuda=torch.version.cuda)
        found["observer"] = (
            build_observer(torch, retry_seconds=0) if build else cached_observer(torch)
        )
        if found["observer"]:
            ctypes.CDLL(found["observer"])
    except Exception as error:
        found["error"] = str(error)
    print(json.dumps(found))
