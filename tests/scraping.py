"""A real Prometheus, with the project's alert rules."""

import json
import shutil
import urllib.parse
import urllib.request

from .support import ROOT, free_port, require


def start_prometheus(start, folder, settings):
    """Returns a function that asks a route of its API."""
    server, port = require(shutil.which("prometheus"), "Prometheus"), free_port()
    (folder / "prometheus.yml").write_text(settings)
    shutil.copy(ROOT / "deploy" / "alerts.yml", folder)
    start(
        *(server, "--config.file=prometheus.yml", "--storage.tsdb.path=data"),
        f"--web.listen-address=127.0.0.1:{port}",
    ).says("ready to receive")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(route, **query):
        url = f"http://127.0.0.1:{port}/api/v1/{route}?{urllib.parse.urlencode(query)}"
        with opener.open(url) as reply:
            return json.load(reply)["data"]

    return ask
