"""An observer that makes each stage of its agent raise on an activity that bears its name."""

from kinestream.sinks.chrome.document import Document
from kinestream.sinks.chrome.rolling import RollingFiles
from kinestream.sinks.prometheus.sink import Metrics
from kinestream.sinks.websocket.view_route import ViewRoute
from kinestream.sources.collector.decoder import Decoder
from kinestream.stream.analysis.analyser import Analyser
from kinestream.stream.analysis.incidents.tracker import IncidentTracker
from kinestream.stream.link.linker import Linker

# Each stage's method, and how to get the names from that method's first argument.
STAGES = {
    "decode": (Decoder, "decode", lambda raw: [text.decode("latin1") for *_, text in raw.texts]),
    "link": (Linker, "feed", lambda shipment: shipment.rows["name"]),
    "analyse": (Analyser, "feed", lambda batch: batch["name"]),
    "answers": (IncidentTracker, "add", lambda batch: batch["name"]),
    "websocket": (ViewRoute, "add", lambda batch: batch["name"]),
    "prometheus": (Metrics, "add", lambda batch: batch["name"]),
    "trace": (RollingFiles, "write", lambda batches: [n for one in batches for n in one["name"]]),
    "file": (Document, "event_texts", lambda rows: rows["name"]),
}


def _break(stage, owner, method, names_in):
    original = getattr(owner, method)

    def raising(self, first, *rest):
        if stage in list(names_in(first)):
            raise RuntimeError(f"in {stage}")
        return original(self, first, *rest)

    setattr(owner, method, raising)


for _stage, _place in STAGES.items():
    _break(_stage, *_place)


def observer(event, session):
    pass
