"""Plays a Kineto trace through the stand-in: its ops as ops, and its calls as raw CUPTI records.

Only the nesting on each thread is taken from the file. Its External ids are never used to link.
"""

import gzip
import json
import threading
from collections import defaultdict
from decimal import Decimal

import sim


def play(path):
    with gzip.open(path) as file:
        events = json.load(file, parse_float=Decimal)["traceEvents"]
    threads, work = defaultdict(list), {}
    for event in events:
        if event.get("cat") in ("cpu_op", "user_annotation", "cuda_runtime"):
            threads[event["tid"]].append(event)
        elif event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset"):
            work[event["args"]["correlation"]] = event
    sim.set_knobs(hold=1, shuffle=7, buffer_records=50)
    one_call = threading.Lock()
    players = [
        threading.Thread(target=_play_thread, args=(own, work, one_call))
        for own in threads.values()
    ]
    for player in players:
        player.start()
    for player in players:
        player.join()
    sim.wait()
    sim.set_knobs(hold=0)
    sim.flush()


def _play_thread(events, work, one_call):
    open_spans = []
    for event in sorted(events, key=lambda event: (event["ts"], -event["dur"])):
        while open_spans and open_spans[-1][0] <= event["ts"]:
            sim.end(open_spans.pop()[1])
        if event["cat"] == "cuda_runtime":
            with one_call:
                _call(event["args"], work.get(event["args"]["correlation"]))
        else:
            label = b'{"was":%d}' % event["args"]["External id"]
            key = sim.begin(event["name"], 1 if event["cat"] == "cpu_op" else 2, label)
            open_spans.append((event["ts"] + event["dur"], key))
    for _, key in reversed(open_spans):
        sim.end(key)


def _call(args, work):
    sim.set_knobs(correlation=args["correlation"] - 1)
    if work is None:
        sim.gpu.standin_call(1, args["cbid"])
    elif work["cat"] == "kernel":
        sim.launch(work["name"], work["tid"], int(work["dur"] * 1000))
    else:
        transfer = sim.memcpy if work["cat"] == "gpu_memcpy" else sim.memset
        transfer(work["args"]["bytes"], work["tid"], int(work["dur"] * 1000))
