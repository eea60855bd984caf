"""A sink, a source and an observer. Each prints what it was given."""

import json

import kinestream


def show(**values):
    print(json.dumps(values) + "\n", end="", flush=True)  # one write: each has a thread of its own


async def sink(batches, session):
    assert isinstance(session, kinestream.Session)
    names, total_ns, ended = set(), 0, set()
    async for batch in batches:
        assert isinstance(batch, kinestream.Batch) and not batch.losses
        assert isinstance(batch.process, kinestream.Process)
        if batch.process.name == "deployer":
            names |= {(one.name, one.op, one.metadata.get("build")) for one in batch}
            total_ns += int((batch["end_ns"] - batch["start_ns"]).sum())
            if batch.final:
                ended.add(batch.process.pid)
    show(names=sorted(names), total_ns=total_ns, ended=sorted(ended))
    session.observers.log(f"rolled at {session.config.roll_mb:g} MB", level="warning")


async def source(send, session):
    session.group_trace_id = "our group"
    kind, at = kinestream.Kind, 10**18
    process = kinestream.Process(pid=7, name="deployer", helper=True)
    activities = [
        kinestream.Activity(kind.INSTANT, "deploy", at, at, metadata={"build": 7}),
        kinestream.Activity(kind.CPU_OP, "op", at, at + 50, tid=1, external_id=1),
        kinestream.Activity(kind.KERNEL, "work", at + 9, at + 39, device=0, external_id=1),
    ]
    await send.send(kinestream.Shipment.of(process, activities))
    await send.send(kinestream.Shipment.of(process, [], final=True))
    session.observers.log("the source has sent all")


def observer(event, session):
    assert isinstance(event, kinestream.Event) and event.time_ns > 0
    show(type=event.type, data=dict(event.data), trace_id=session.trace_id)
