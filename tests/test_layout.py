"""The import directions of docs/architecture.md."""

import ast
import importlib.util
import re
import subprocess
import sys
import tomllib
from graphlib import TopologicalSorter

import pytest

from .support import ROOT

ALLOWED = {
    "stream": {"stream"},
    "sources": {"stream", "sources"},
    "sinks": {"stream", "sinks"},
}
STAGES = [
    "columns",
    "model",
    "link",
    "analysis",
    "config",
    "wire",
    "recording",
    "results",
    "runtime",
]
NATIVE = ROOT / "sources/collector/native"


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


def test_each_stage_of_the_stream_imports_only_those_before_it():
    assert {path.parent.name for path in (ROOT / "stream").glob("*/__init__.py")} == set(STAGES)
    assert [path.name for path in (ROOT / "stream").glob("*.py")] == ["__init__.py"]
    for index, stage in enumerate(STAGES):
        for path, name in imports_under(f"stream/{stage}"):
            if name.startswith("kinestream."):
                assert name.split(".")[2] in STAGES[: index + 1], (path, name)


def files_that_match(pattern, paths):
    texts = {path.name: path.read_text() for path in paths}
    assert texts
    return [name for name, text in texts.items() if re.search(pattern, text, re.IGNORECASE)]


def test_columns_knows_nothing_of_profiling():
    paths = [*(ROOT / "stream/columns").glob("*.py"), ROOT / "stream/columns/loops.c"]
    assert not files_that_match(r"gpu|kernel|cupti|activit|launch", paths)


def test_the_collectors_core_knows_neither_cupti_nor_nvtx_and_links_alone(tmp_path):
    assert not files_that_match("cupti|nvtx", NATIVE.glob("core/*"))
    link = ["cc", "-shared", "-fPIC", "-Wl,-z,defs", "-o", tmp_path / "core.so"]
    subprocess.run([*link, *NATIVE.glob("core/*.c"), "-ldl", "-lpthread"], check=True)


def test_the_collectors_parts_do_not_include_each_other_in_a_ring():
    parts = TopologicalSorter()
    for path in NATIVE.rglob("*.[ch]"):
        headers = re.findall(r'#include "(.+)\.h"', path.read_text())
        used = {(path.parent / header).resolve() for header in headers}
        parts.add(path.with_suffix(""), *used - {path.with_suffix("")})
    order = list(parts.static_order())
    assert order.index(NATIVE / "core/queue") < order.index(NATIVE / "start")


def test_the_wheel_lists_every_package_but_the_benchmarks():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {
        ".".join(["kinestream", *path.parent.relative_to(ROOT).parts])
        for top in ("stream", "sources", "sinks", "tools")
        for path in (ROOT / top).rglob("*.py")
    }
    assert found - set(listed) == {"kinestream.tools.bench", "kinestream.tools.bench.alarms"}


def test_code_that_runs_in_a_job_needs_only_the_standard_library():
    for path, name in imports_under("sources/collector/job", "sources/collector/site"):
        is_own = name.startswith("kinestream.sources.collector.job.")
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
