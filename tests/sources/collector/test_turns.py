"""A kernel belongs to the span of its own task, generator or request, in whichever thread."""

import re
from collections import Counter

import kinestream
import pytest

from tests.support import JOBS

from .test_marks import python_for

MARKED = "marked", "marked_decorated", "marked_stream", "marked_items"


def owners_of(folder):
    """Each kernel's name, the name of its annotation, and that of the span which it leads to."""
    columns = "category", "name", "id", "annotation", "annotation_id"
    rows = [row for batch in kinestream.read(folder) for row in batch.rows.tuples(*columns)]
    spans = {id: name for category, name, id, *_ in rows if category == "user_annotation"}
    return Counter(
        (name, annotation or "nobody", spans.get(annotation_id, "nobody"))
        for category, name, _, annotation, annotation_id in rows
        if category == "kernel"
    )


@pytest.mark.parametrize("version", ["3.8", "3.11", "3.13"])
def test_each_kernel_has_its_own_span(kinestream, build_standin, report_on, version):
    marks = "--span", ",".join(f"followed:{name}" for name in MARKED)
    command = python_for(version), "-c", "import followed; followed.main()"
    env = {"PYTHONPATH": JOBS, "KINESTREAM_LIBCUPTI": build_standin()}
    job = kinestream("run", *marks, "--stack-hz", 0, "--", *command, **env).succeeds()
    assert not re.search("Warning|Error|was not marked", job.stderr)
    owners = owners_of(job.folder)
    assert owners.total() > 80
    assert not [own for own in owners if not own[0][4:] == own[1] == own[2]]

    spans = {span["name"]: span for span in job.traces().of("user_annotation")}
    assert spans["decorated"]["dur"] > 50_000 < spans["marked_decorated"]["dur"]
    assert 50e6 < spans["queued"]["args"]["Queued ns"] < 1000 * spans["queued"]["dur"]
    assert spans["own queue"]["args"]["Queued ns"] < 1000 * spans["own queue"]["dur"] - 150 * 10**6
    assert spans["stream"]["args"]["Suspended ns"] > 5e6
    assert "Suspended ns" not in spans["one"]["args"]
    if version == "3.11":
        (window,) = job.folder.glob("*Z")
        assert owners_of(window) == owners
        counts = {
            span["name"]: span["count"] for span in report_on(job.folder, "--top", 99)["spans"]
        }
        assert counts["one"] == counts["queued"] == 1
