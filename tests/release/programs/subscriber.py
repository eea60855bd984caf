"""Prints every activity of an agent. Usage: URL"""

import json
import sys

import kinestream

FIELDS = (
    *("category", "name", "start_ns", "end_ns", "duration_ns", "pid", "tid", "device", "metadata"),
    *("external_id", "correlation", "op", "annotation", "launch_ns", "launch_delay_ns"),
)
PROCESS = "pid", "host", "name", "rank", "world_size", "helper", "simulated", "gpu_status"

with kinestream.subscribe(sys.argv[1], kinds=[], pids=[], history=True, token=None) as stream:
    print(stream.greeting["trace_id"], flush=True)
    for batch in stream:
        assert not batch.losses and batch.clock_ns and len(batch.open_spans["name"]) < 9
        process = {name: getattr(batch.process, name) for name in PROCESS}
        for activity in batch:
            fields = {name: getattr(activity, name) for name in FIELDS}
            print(json.dumps(fields | {"kind": activity.kind.label, "process": process}))
