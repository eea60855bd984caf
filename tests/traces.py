"""Small trace files in Kineto's form. Times are in microseconds."""

import itertools
import json

import msgspec
from kinestream.stream.config.selection import Selection
from kinestream.stream.config.settings import Config
from kinestream.tools.inputs import study
from kinestream.tools.report.comparison import diff_of


class Trace:
    def __init__(self, pid=100):
        self.events, self._pid, self._ids = [], pid, itertools.count(1)

    def add(self, category, name, start, duration, pid=None, tid=1, **args):
        place = {"ph": "X", "cat": category, "pid": self._pid if pid is None else pid, "tid": tid}
        self.events.append(place | {"name": name, "ts": start, "dur": duration, "args": args})
        return self

    def launch(self, op, kernel, start, duration, stream=7, op_args=None, queued=0, **args):
        """The op ends just before its kernel starts, or `queued` earlier."""
        number = next(self._ids)
        ids = {"External id": number, "correlation": 10**6 + number}
        self.add("cpu_op", op, start - queued - 10, 8, **{"External id": number}, **op_args or {})
        self.add("cuda_runtime", "cudaLaunchKernel", start - queued - 8, 4, **ids)
        args |= {"device": 0, "stream": stream}
        return self.add("kernel", kernel, start, duration, 0, stream, **ids, **args)

    def write(self, path, **header):
        path.write_text(json.dumps(header | {"traceEvents": self.events}, ensure_ascii=False))
        return path


def diff(before, after, fail_over=5, top=10):
    sides = (study(Config(), [path], Selection(), by_step=True) for path in (before, after))
    return msgspec.to_builtins(diff_of(*sides, fail_over, top))
