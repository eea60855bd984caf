import json

import pytest

from tests.browsing import Tab


@pytest.fixture
def replayed(kinestream, tmp_path, page):
    def replayed(events, *options):
        (tmp_path / "t.json").write_text(json.dumps(events))
        usual = "--speed", "max", "--linger", 150
        agent = replayed.agent = kinestream("replay", "t.json", *usual, *options or ["--no-trace"])
        agent.says("serving for")
        tab = Tab(page, agent.url)
        tab.until("model.scenes.size")
        tab.settle()
        return tab

    return replayed
