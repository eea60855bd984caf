"""Every example in the README and the manual is run, against a real job."""

import gzip
import json
import os
import re
import sys
from pathlib import Path

import pytest

from .support import JOBS, ROOT

_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = {
    path.name: _BLOCK.findall(path.read_text())
    for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
}
# With a step of its own, since torch's optimizers take seconds to import.
TRAIN = """
import torch

model = torch.nn.Linear(16, 4)

def train_step():
    model(torch.randn(8, 16)).square().mean().backward()
    with torch.profiler.record_function("Optimizer.step#SGD.step"), torch.no_grad():
        model.weight -= 0.01 * model.weight.grad

for _ in range(6):
    train_step()
"""
NEEDS_AN_AGENT = re.compile(
    r"kinestream (tail|top|stacks|capture|pause)|subscribe\(|KINESTREAM_URL"
)
ENDLESS = """
    import select, sys, train
    train.train_step()
    print("ready", flush=True)
    while not select.select([sys.stdin], [], [], 0.05)[0]:
        train.train_step()
"""


@pytest.mark.parametrize(
    "page", [name for name, blocks in PAGES.items() if any(kind != "text" for kind, _ in blocks)]
)
def test_examples_run(run, start, tmp_path, page):
    (tmp_path / "train.py").write_text(TRAIN)
    op = {"ph": "X", "cat": "cpu_op", "name": "op", "pid": 1, "tid": 1, "ts": 1, "dur": 1}
    (tmp_path / "trace.json.gz").write_bytes(gzip.compress(json.dumps([op]).encode()))
    job, url = None, ""
    if any(NEEDS_AN_AGENT.search(text) for _, text in PAGES[page]):
        job = run(ENDLESS, "--no-trace")
        assert job.line() == "ready"
        url = job.url
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    runners = {"sh": ("bash", "-eo", "pipefail", "-c"), "python": (sys.executable, "-c")}
    runners["sql"] = (
        sys.executable,
        "-c",
        "import duckdb, sys; assert duckdb.sql(sys.argv[1]).fetchall()",
    )
    for language, text in PAGES[page]:
        if named := re.match(r"# ([\w-]+\.\w+)\n", text):
            (tmp_path / named[1]).write_text(text)  # for a later example to use
        elif language != "text":
            example = start(
                *runners[language], text, PATH=path, KINESTREAM_URL=url, PYTHONPATH=JOBS
            ).succeeds()
            # The demo has a straggler, and says so.
            assert not re.search("error:|warning:(?! the others wait)", example.stderr), (
                example.stderr
            )
    assert job is None or job.succeeds()


def test_links_between_pages_lead_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for target, _, anchor in (
            link.partition("#") for link in re.findall(r"\]\(([^)]+)\)", page.read_text())
        ):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page.name} links to {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
                assert anchor in [
                    re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings
                ]
