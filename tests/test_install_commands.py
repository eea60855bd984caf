"""The name kinestream is not ours on PyPI, so nothing may tell a user to install it by that."""

import re
import sys
import tomllib

import pytest
from kinestream.stream.config.options import resolve_keywords
from kinestream.stream.model.errors import KinestreamError
from kinestream.tools.agent.endpoints import prepare

from .support import ROOT

_NAME = r"kinestream(?![\w/.-]|(?:\[[\w,]+\])?\s*@ *(?:git\+|file:))"
BY_NAME = re.compile(
    rf"(?:\b(?:pip[x3]?|uv|poetry|pdm|conda)\b.{{0,12}}\b(?:install|add|run|download)|\buvx)"
    rf"(?: +(?!--)[^\s`#;&|]+| +--\S+)*? +[\"']?{_NAME}"
    r"|(?<![\w/.-])kinestream\[[\w,]+\](?!\s*@)"
    rf"|dependencies *= *\[[^\]]*[\"']{_NAME}"
)
SHIPPED = "docs", "deploy", "examples", "api", "sinks", "sources", "stream", "tools", ".github"


@pytest.mark.parametrize(
    ("text", "is_by_name"),
    [
        ("pip install 'kinestream[nats]'", True),
        ("Install it as `kinestream[s3]`", True),
        ("python -m pip install -U torch kinestream==1.0", True),
        ("uv tool install kinestream", True),
        ("uvx kinestream demo", True),
        ('dependencies = ["numpy", "kinestream>=1"]', True),
        ("pipx install '.[nats]' && kinestream demo", False),
        ("pip install 'kinestream[nats] @ git+https://example.org/kinestream'", False),
        ("pipx inject kinestream nats-py", False),
    ],
)
def test_the_guard_tells_them_apart(text, is_by_name):
    assert bool(BY_NAME.search(text)) == is_by_name


def test_nothing_that_users_read_installs_kinestream_by_name():
    paths = [*ROOT.glob("*.md"), *(path for top in SHIPPED for path in (ROOT / top).rglob("*"))]
    texts = {
        path: path.read_text(errors="replace")
        for path in paths
        if path.is_file() and path.suffix not in (".pyc", ".so", ".png")
    }
    assert ROOT / "deploy/Dockerfile" in texts
    assert not {path: found[0] for path, text in texts.items() if (found := BY_NAME.search(text))}


def test_the_missing_nats_client_is_named_as_the_extra_has_it(monkeypatch):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    monkeypatch.setitem(sys.modules, "nats", None)
    with pytest.raises(KinestreamError) as refusal:
        prepare(resolve_keywords({"publish": "nats://127.0.0.1:1"}))
    assert f"{sys.executable} -m pip install '{extras['nats'][0]}'" in str(refusal.value)
