import os
import re
import shutil
import sys
import textwrap

import pytest
from hypothesis import HealthCheck, settings

from . import standin
from .brokers import Broker
from .in_process import cli, report_on  # noqa: F401
from .processes import kinestream, start  # noqa: F401
from .support import JOBS, require

pytest.register_assert_rewrite("tests.planted_causes")

# The browser itself logs each try of the page to find the next run.
AGENT_IS_GONE = "net::ERR_CONNECTION_(REFUSED|RESET)"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "fuzz", settings.get_profile("seeded"), derandomize=False, max_examples=2000, deadline=5000
)
settings.load_profile("seeded")


def pytest_configure(config):
    # Linux shares the CPU equally among sessions. Without one for each worker, a test that starts
    # ten processes starves its neighbour, whose job then really is slow.
    if hasattr(config, "workerinput"):
        os.setsid()


@pytest.fixture
def run(kinestream, tmp_path):  # noqa: F811
    """Profile a Python script, given as text."""

    def run(script, *options, python=sys.executable, **env):
        (tmp_path / "job.py").write_text(textwrap.dedent(script))
        return kinestream("run", *options, "--", python, "job.py", **{"PYTHONPATH": JOBS} | env)

    return run


@pytest.fixture
def build_standin():
    def build(release=standin.NEWEST, flags=()):
        require(list(standin.NVIDIA.glob(f"{release}.*")), "NVIDIA's headers; run `make test`")
        return standin.build_standin(release, flags)

    return build


@pytest.fixture
def simulate(run, build_standin):
    """Profile a script that has the simulated GPU as `sim`, already initialised."""

    def simulate(script, *options, release=standin.NEWEST, init=True, **env):
        prelude = "import sim\n" + "sim.init()\n" * init
        script = prelude + textwrap.dedent(script) + "\nsim.wait()\n"
        return run(script, *options, KINESTREAM_LIBCUPTI=build_standin(release), **env)

    return simulate


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "cuda_build" in item.fixturenames:
            item.add_marker("cuda")


@pytest.fixture(scope="session")
def cuda_build():
    """The programs of PyTorch's CUDA build, and what an agent needs to see their simulated GPU."""
    require((standin.CUDA_BUILD / "installed").exists(), "the CUDA build; run `make test-cuda`")
    return standin.build_cuda()


@pytest.fixture
def on_cuda(run, cuda_build):
    """Profile a script on the CUDA build. It can import `sim`."""

    def on_cuda(script, *options, **env):
        env = {"LD_LIBRARY_PATH": cuda_build.driver} | env
        return run(script, *options, python=cuda_build.python, **env)

    return on_cuda


@pytest.fixture
def page():
    """A tab of a real Chromium. The test fails if its console shows an error."""
    from playwright.sync_api import sync_playwright

    chromium = require(shutil.which("chromium") or shutil.which("google-chrome"), "Chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        tab, errors = browser.new_page(viewport={"width": 1400, "height": 800}), []
        tab.on("pageerror", lambda error: errors.append(str(error)))
        tab.on("console", lambda message: message.type == "error" and errors.append(message.text))
        tab.expected_errors = [AGENT_IS_GONE]
        yield tab
        seen = [one for one in errors if not re.search("|".join(tab.expected_errors), one)]
        browser.close()
    assert not seen


@pytest.fixture
def hta(monkeypatch):
    monkeypatch.setenv("HTA_DISABLE_NS_ROUNDING", "1")
    from hta.trace_analysis import TraceAnalysis

    return lambda folder: TraceAnalysis(trace_dir=str(folder), include_last_profiler_step=True)


@pytest.fixture
def with_driver(build_standin, tmp_path_factory):
    library = build_standin()
    folder = standin.build_driver(tmp_path_factory.mktemp("driver"), library)
    return {"LD_LIBRARY_PATH": folder, "KINESTREAM_LIBCUPTI": library}


@pytest.fixture
def broker(start):  # noqa: F811
    """Starts a real nats-server with JetStream."""
    require(shutil.which("nats-server"), "nats-server")
    return lambda *options: Broker(start, options)
