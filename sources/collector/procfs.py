"""What /proc says of another process."""

import contextlib
import itertools
import re
from pathlib import Path


def stat_fields(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat from the state on, or none if the process is gone."""
    try:
        # The name before them may hold spaces and brackets.
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return []


def task_folder(pid: int, tid: int) -> Path:
    """Of a thread, by the id that it has in its own pid namespace. Raises OSError."""
    tasks = Path(f"/proc/{pid}/task")
    for task in itertools.chain([tasks / str(tid)], tasks.iterdir()):
        with contextlib.suppress(FileNotFoundError):
            ids = re.search(rb"^NSpid:(.*)", (task / "status").read_bytes(), re.MULTILINE)
            if (int(ids[1].split()[-1]) if ids else int(task.name)) == tid:
                return task
    raise FileNotFoundError(tasks / str(tid))
