"""The environment that makes a job load the collector. Light to import."""

import glob
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from ...stream.model.errors import KinestreamError

_HERE = Path(__file__).parent
_INJECTION_VARIABLES = ("CUDA_INJECTION64_PATH", "NVTX_INJECTION64_PATH")


def collector_path() -> Path:
    path = _HERE / "native" / "libcollector.abi3.so"
    if not path.exists():
        raise KinestreamError(f"{path} is missing; reinstall kinestream with a C compiler present")
    return path


def _python_path(value: str) -> str:
    """Our folder, then the user's. With a slash after it, ours stands for an empty value.

    In `$PYTHONPATH:/x` that value is the current folder: see site/_kinestream_site.py.
    """
    site = str(_HERE / "site")
    given = value.split(os.pathsep) if value else [f"{site}/"]
    ours = f"{site}/" if f"{site}/" in given else site
    return os.pathsep.join([ours, *(entry for entry in given if entry not in (site, ours))])


def job_variables(
    environment: Mapping[str, str],
    socket_path: str,
    mask: int,
    warn: Callable[[str], None],
) -> dict[str, str]:
    """The variables to add to `environment`."""
    collector = str(collector_path())
    variables = {
        "KINESTREAM_COLLECTOR": collector,
        "KINESTREAM_AGENT_SOCKET": socket_path,
        "KINESTREAM_COLLECT": str(mask),
        "PYTHONPATH": _python_path(environment.get("PYTHONPATH", "")),
    }
    wheels = (
        os.path.join(glob.escape(entry), "nvidia/*/lib/libcupti.so.*")
        for entry in sys.path
        if entry
    )
    if found := [path for pattern in wheels for path in sorted(glob.glob(pattern))]:
        variables["KINESTREAM_LIBCUPTI_CANDIDATES"] = os.pathsep.join(found)  # if the job has none
    for name in _INJECTION_VARIABLES:
        if environment.get(name) in (None, "", collector, environment.get("KINESTREAM_COLLECTOR")):
            variables[name] = collector
        else:
            warn(f"{name} already names another tool ({environment[name]}), which keeps it")
    return variables


def without_injection(environment: Mapping[str, str]) -> dict[str, str]:
    """For our own helper processes, which should not be profiled."""
    ours = ("KINESTREAM_COLLECTOR", "KINESTREAM_AGENT_SOCKET", *_INJECTION_VARIABLES)
    return {name: value for name, value in environment.items() if name not in ours}
