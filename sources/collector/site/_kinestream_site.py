"""Starts kinestream in a job's Python, and takes this folder off its path.

Python reaches this through our sitecustomize. If the job puts one of its own in front of ours, our
usercustomize is next. A virtual environment skips that, and there torch loads our entry point.
"""

import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _restore_path() -> None:
    """Make sys.path what it would be without us. See `_python_path` in ../injection.py.

    With no PYTHONPATH of the user's, `$PYTHONPATH:/x` has the current folder in it, and
    `${PYTHONPATH:+$PYTHONPATH:}/x` has not. Under us they look alike, so it goes last, where the
    first finds it and it hides nothing from the second.
    """
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    stands_for_empty = len(entries) > 1 and any(
        entry.endswith("/") and os.path.abspath(entry) == _FOLDER for entry in entries
    )
    ours = [at for at, entry in enumerate(sys.path) if os.path.abspath(entry) == _FOLDER]
    for at in reversed(ours):
        del sys.path[at]
    if ours and stands_for_empty:
        try:
            current = os.getcwd()
        except OSError:
            return
        if current not in sys.path:
            sys.path.append(current)


def start(is_starting: bool = False) -> None:
    from importlib.util import module_from_spec, spec_from_file_location

    _restore_path()
    if sys.version_info < (3, 8):  # noqa: UP036
        return
    # By path and under a name of its own: the job's environment need not have kinestream.
    path = os.path.join(os.path.dirname(_FOLDER), "job", "__init__.py")
    spec = spec_from_file_location("_kinestream_job", path)
    if spec and spec.loader and spec.name not in sys.modules:
        job = sys.modules[spec.name] = module_from_spec(spec)
        spec.loader.exec_module(job)
        job.install(is_starting)


def start_in_place_of(name: str) -> None:
    """Start, and then import the module of this name that ours has hidden, if there is one."""
    ours = sys.modules.pop(name)
    try:
        start(is_starting=True)
    finally:
        try:
            __import__(name)
        except ImportError as error:
            if error.name != name:
                raise
        finally:
            sys.modules.setdefault(name, ours)
