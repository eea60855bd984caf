"""All that a new detector takes: a module, and a row of policy. As an observer, it gets loaded."""

from kinestream.stream.analysis.incidents.base import Detector
from kinestream.stream.analysis.incidents.policy import POLICIES, Policy
from kinestream.stream.analysis.incidents.stack_wait import awaiting_line
from kinestream.stream.analysis.tables.sums import gather
from kinestream.stream.model.incident import Incident
from kinestream.stream.model.kinds import Kind


class LongCopyDetector(Detector):
    def check(self, news):
        names = "start_ns", "end_ns", "launch_tid"
        copies = gather(news.parts, frozenset({Kind.GPU_MEMCPY}), *names)
        copies = copies.where(copies["end_ns"] - copies["start_ns"] > 10**9)
        columns = (copies[name].tolist() for name in names)
        for start_ns, end_ns, tid in zip(*columns, strict=True):
            incident = Incident("long_copy", start_ns, end_ns, "a copy dragged on", {"tid": tid})
            yield awaiting_line(incident, tid, self.context.stacks)


POLICIES["long_copy"] = Policy(LongCopyDetector)


def observer(event, session):
    pass
