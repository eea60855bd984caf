"""Runs every check that needs a GPU, with no network, and packs the results into one archive.

Run it with the Python that has a CUDA build of PyTorch and pyarrow. It changes nothing there.
"""

import argparse
import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

KIT = Path(__file__).absolute().parent
ENVIRONMENT, RESULTS = KIT / "environment", KIT / "results"
PYTHON = ENVIRONMENT / "bin/python"
# By when each stage must be over, in seconds from the start. What hangs costs only its own stage.
DOCTOR_S, CHECKS_S, LAG_S, SLOWDOWN_S = 75, 245, 280, 460
GRACE_S = 5  # for a test that has timed out to end its processes
DESCRIBE = (
    "import platform, torch; print(platform.platform(), 'Python', platform.python_version()); "
    "print('PyTorch', torch.__version__, 'on', torch.cuda.get_device_name())"
)
BEGAN_S = time.monotonic()


def install():
    """An environment with the kit's wheels, and behind them the packages of this Python."""
    subprocess.run(
        [sys.executable, "-m", "venv", "--clear", "--without-pip", ENVIRONMENT], check=True
    )
    wheels = sorted(KIT.glob("wheels/*.whl"))
    pip = next(KIT.glob("wheels/pip-*.whl")) / "pip"
    options = "--isolated", "install", "--quiet", "--no-index", "--no-deps", "--no-compile"
    if subprocess.run([PYTHON, pip, *options, *wheels]).returncode:
        sys.exit(
            "the kit's wheels do not fit this Python; build it with `make gpu-kit KIT_PYTHON=`"
        )
    (packages,) = ENVIRONMENT.glob("lib/*/site-packages")
    own = [folder for folder in sys.path if folder and Path(folder) != KIT]
    (packages / "machine.pth").write_text("\n".join(own))


def run(name, command, seconds):
    """Returns its status, or None if it was stopped. Its output goes to the results."""
    variables = {
        "GPU_PYTHON": sys.executable,
        "GPU_RESULTS": str(RESULTS),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # the machine may have any
    }
    with open(RESULTS / f"{name}.log", "w") as log:
        process = subprocess.Popen(
            command,
            cwd=KIT,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        # A job that hung would share the GPU with the measurements that follow.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def list_checks():
    run("list", [PYTHON, "-m", "pytest", "--collect-only", "-q", "tests/gpu"], DOCTOR_S)
    listed = (RESULTS / "list.log").read_text()
    checks = [line for line in listed.splitlines() if "::" in line]
    return checks or sys.exit(f"the checks cannot be loaded:\n{listed}")


def run_check(check, deadline_s):
    name, began_s = check.partition("::test_")[2], time.monotonic()
    left_s = BEGAN_S + deadline_s - began_s
    verdict = "NOT RUN"
    if left_s > GRACE_S:
        options = (
            "-s",
            "-ra",
            "--tb=short",
            "-p",
            "pytest_timeout",
            f"--timeout={left_s - GRACE_S:.1f}",
        )
        options += "-p", "no:cacheprovider", f"--basetemp={ENVIRONMENT / name}"
        status = run(name, [PYTHON, "-m", "pytest", *options, check], left_s)
        is_skipped = "1 skipped" in (RESULTS / f"{name}.log").read_text(errors="replace")
        verdict = "FAILED" if status != 0 else "skipped" if is_skipped else "passed"
    line = f"{verdict:<8} {time.monotonic() - began_s:4.0f} s  {name}"
    print(line, flush=True)
    with open(RESULTS / "summary.txt", "a") as summary:
        print(line, file=summary)
    return verdict in ("passed", "skipped")


def run_checks(checks):
    def take(word):
        return checks.pop(next(at for at, check in enumerate(checks) if word in check))

    doctor, lag, slowdown = take("doctor"), take("lag_is_measured"), take("slowdown_is_measured")
    checks.insert(0, take("millions"))  # the longest
    results = [run_check(doctor, DOCTOR_S)]  # first, since it compiles the observer
    with ThreadPoolExecutor(max(len(os.sched_getaffinity(0)), 2)) as pool:
        results += pool.map(lambda check: run_check(check, CHECKS_S), checks)
    return all([*results, run_check(lag, LAG_S), run_check(slowdown, SLOWDOWN_S)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", nargs="?", default="gpu-results.tar.gz", type=Path)
    archive = parser.parse_args().archive
    if missing := [name for name in ("torch", "pyarrow") if not importlib.util.find_spec(name)]:
        parser.error(f"{sys.executable} has no {' and no '.join(missing)}")
    with tarfile.open(archive, "w:gz") as packed:
        shutil.rmtree(RESULTS, ignore_errors=True)
        RESULTS.mkdir()
        try:
            install()
            run("machine", [sys.executable, "-c", DESCRIBE], 20)
            if shutil.which("nvidia-smi"):
                run("nvidia-smi", ["nvidia-smi"], 10)
            print((RESULTS / "machine.log").read_text(), end="", flush=True)
            has_passed = run_checks(list_checks())
        finally:
            packed.add(RESULTS, "gpu-results")
    print(f"The results are in {archive}, after {time.monotonic() - BEGAN_S:.0f} s.")
    return not has_passed


if __name__ == "__main__":
    sys.exit(main())
