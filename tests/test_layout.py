"""The import directions of docs/architecture.md."""

import ast
import importlib.util
import subprocess
import sys

import pytest

from .support import ROOT

ALLOWED = {
    "stream": {"stream"},
    "sources": {"stream", "sources"},
    "sinks": {"stream", "sinks"},
}


def imports_of(path):
    package = ".".join(["kinestream", *path.relative_to(ROOT).parts[:-1]])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def imports_under(*folders):
    found = [
        (path, name)
        for one in folders
        for path in (ROOT / one).rglob("*.py")
        for name in imports_of(path)
    ]
    assert found
    return found


@pytest.mark.parametrize("folder", ALLOWED)
def test_only_tools_joins_sources_to_sinks(folder):
    for path, name in imports_under(folder):
        top, _, rest = name.partition(".")
        assert top != "kinestream" or rest.partition(".")[0] in ALLOWED[folder], (path, name)
        assert top not in ("torch", "tests"), (path, name)


def test_code_that_runs_in_a_job_needs_only_the_standard_library():
    for path, name in imports_under("sources/collector/job", "sources/collector/site"):
        is_own = name.startswith("kinestream.sources.collector.job.") or name == "sitecustomize"
        assert is_own or name.partition(".")[0] in sys.stdlib_module_names, (path, name)


def test_the_analysis_does_no_io_and_reads_no_clock():
    for path, name in imports_under("stream/analysis"):
        assert name.partition(".")[0] not in ("trio", "os", "socket", "time", "pathlib"), (
            path,
            name,
        )


def test_run_starts_its_job_before_any_heavy_import():
    script = "import sys, kinestream.tools.cli, kinestream.tools.commands.run; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numpy", "trio", "websockets", "nats", "rich"} & set(loaded)
