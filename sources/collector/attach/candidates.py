"""What /proc says of a process that may be attached to."""

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from ....stream.model.errors import KinestreamError
from ..injection import collector_path
from ..procfs import stat_fields

RIGHTS_FIX = (
    "run this as root, give the container the SYS_PTRACE capability, or as the job's user set "
    "kernel.yama.ptrace_scope to 0"
)
_PYTHON = re.compile(r"/(?:lib)?python3\.([0-9]+)[a-z]*(?:\.so[.0-9]*)?(?: \(deleted\))?$", re.M)
_OLDEST_MINOR = 8
_FORKED_WITHOUT_EXEC = 0x40  # among the kernel's flags of a process


@dataclass(frozen=True)
class Candidate:
    pid: int
    started: bytes  # since pids are used again
    minor: int  # of its Python; 0 if it is none
    environment: dict[str, str]

    @staticmethod
    def of(pid: int) -> "Candidate":
        """Raises OSError."""
        folder = Path(f"/proc/{pid}")
        (folder / "mem").open("rb").close()  # which takes the right to ptrace
        found = _PYTHON.search((folder / "maps").read_text(errors="replace"))
        pairs = os.fsdecode((folder / "environ").read_bytes()).split("\0")
        environment = dict(pair.partition("=")[::2] for pair in pairs)
        started = b"".join(stat_fields(pid)[19:20])
        return Candidate(pid, started, int(found[1]) if found else 0, environment)

    @property
    def is_running(self) -> bool:
        fields = stat_fields(self.pid)
        return fields[19:20] == [self.started] and fields[0] != b"Z"

    @property
    def still_runs_python(self) -> bool:
        with contextlib.suppress(OSError):
            return self.is_running and Candidate.of(self.pid).minor == self.minor
        return False

    @property
    def forked_from(self) -> int:
        """Its parent, or 0 if it has run a program of its own since."""
        fields = stat_fields(self.pid)
        return int(fields[1]) if fields and int(fields[6]) & _FORKED_WITHOUT_EXEC else 0

    @property
    def agent_socket(self) -> str:
        """Of the agent that it was started under."""
        return self.environment.get("KINESTREAM_AGENT_SOCKET", "")

    def sees(self, path: Path) -> bool:
        """In another mount namespace, it may not."""
        with contextlib.suppress(OSError):
            return os.path.samefile(path, f"/proc/{self.pid}/root{path}")
        return False


def descendants_of(pid: int) -> dict[int, int]:
    """Each with its parent, parents first."""
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        if fields := stat_fields(int(name)):
            children.setdefault(int(fields[1]), []).append(int(name))
    found, parents = dict[int, int](), [pid]
    for parent in parents:
        own = [child for child in children.get(parent, ()) if child != os.getpid()]
        found |= dict.fromkeys(own, parent)
        parents += own
    return found


def pythons_under(pid: int) -> dict[int, Candidate]:
    found = {}
    for child in descendants_of(pid):
        with contextlib.suppress(OSError):
            if (candidate := Candidate.of(child)).minor >= _OLDEST_MINOR:
                found[child] = candidate
    return found


def checked(pid: int) -> Candidate:
    """Raises KinestreamError, with the fix."""

    def refusal(reason: str) -> KinestreamError:
        return KinestreamError(f"cannot attach to pid {pid}: {reason}")

    collector_path()
    try:
        candidate = Candidate.of(pid)
    except (FileNotFoundError, ProcessLookupError):
        fix = "`pgrep -af python` lists the likely ones"
        raise refusal(f"there is no such process; {fix}") from None
    except PermissionError:
        raise refusal(f"reading it is denied; {RIGHTS_FIX}") from None
    if not candidate.minor:
        children = ", ".join(map(str, [*pythons_under(pid)][:8]))
        fix = f"give one of its Python children: {children}" if children else ""
        raise refusal(f"it is not Python; {fix or 'start it with `kinestream run` instead'}")
    if candidate.minor < _OLDEST_MINOR:
        raise refusal(f"it is Python 3.{candidate.minor}; use 3.{_OLDEST_MINOR} or later")
    # A child that began during an earlier `attach` still has its variables.
    if candidate.agent_socket and "KINESTREAM_ATTACHED" not in candidate.environment:
        raise refusal(already_profiled(candidate))
    return candidate


def already_profiled(candidate: Candidate) -> str:
    url = candidate.environment.get("KINESTREAM_URL", "")
    return f"it is profiled already; ask its agent, as with `{f'kinestream top {url}'.strip()}`"
