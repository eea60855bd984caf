"""Python imports this at start-up, because `kinestream run` puts its folder on PYTHONPATH."""

import os
import sys


def _install(folder: str) -> None:
    from importlib.util import module_from_spec, spec_from_file_location

    # By path and under a name of its own: the job's environment need not have kinestream.
    path = os.path.join(os.path.dirname(folder), "job", "__init__.py")
    spec = spec_from_file_location("_kinestream_job", path)
    if spec and spec.loader:
        job = sys.modules[spec.name] = module_from_spec(spec)
        spec.loader.exec_module(job)
        job.install()


def _hand_over(folder: str) -> None:
    """Step out of the way, and run the sitecustomize that this one hides, if there is one."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    this = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # type: ignore[import-not-found,unused-ignore]  # noqa: F401
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


if __name__ == "sitecustomize":
    _folder = os.path.dirname(os.path.abspath(__file__))
    try:
        if sys.version_info >= (3, 8):  # noqa: UP036
            _install(_folder)
    finally:
        _hand_over(_folder)
