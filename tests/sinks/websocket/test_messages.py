"""What /view really sends is what the page's generated types say, as TypeScript judges it."""

import json
import subprocess

from tests.page_types import declarations
from tests.support import PATIENCE_S, ROOT, require

from .test_view_route import open_view

TSC = ROOT / ".venv/page/node_modules/.bin/tsc"


def messages_of(connection):
    """Asks as the page does, until it has one of each type."""
    found = {}

    def ask(sort, *awaited, **fields):
        connection.send(json.dumps({"type": sort, **fields}))
        while not all(name in found for name in awaited):
            message = json.loads(connection.recv(PATIENCE_S))
            found[message.pop("type")] = message

    ask("history", "history", "processes")
    start_ns, end_ns = (int(found["history"][key]) for key in ("from_ns", "to_ns"))
    stretch = {"start_ns": start_ns, "span_ns": end_ns - start_ns}
    while not found["processes"]["processes"]:
        del found["processes"]
        ask("view", "processes", pixels=50, **stretch)
    stretch["processes"] = [found["processes"]["processes"][0]["key"]]
    ask("view", "frame", pixels=50, **stretch)
    ask("summary", "summary", "steps", flame="wall", **stretch)
    ask("search", "found", text=found["summary"]["kernels"][0]["label"], table="kernels")
    ask("select", "selection", **found["found"]["place"])
    ask("nonsense", "refused")
    return found


def test_every_message_has_its_generated_type_and_a_time_is_no_number(kinestream, tmp_path):
    require(TSC.exists(), "TypeScript; run `make lint`")
    agent = kinestream("view", ROOT / "tests/release/files/store")
    with open_view(agent) as connection:
        found = messages_of(connection)
    assert isinstance(found["selection"]["activity"]["start_ns"], str)
    (tmp_path / "check.ts").write_text(
        f"{declarations()}\nconst sent: Messages = {json.dumps(found, indent=1)};\n"
        "// @ts-expect-error\nsent.summary.end_ns - 1;\n"
    )
    command = [TSC, "--strict", "--noEmit", "--lib", "es5", "check.ts"]
    checked = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (checked.stdout, checked.returncode) == ("", 0)
