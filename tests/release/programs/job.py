"""A job that annotates itself, and profiles itself unless an agent is there already."""

import kinestream


@kinestream.span("evaluate")
def evaluate():
    kinestream.counter("loss", 0.25)
    kinestream.counter("queue", waiting=3, running=1)


with kinestream.profile(trace_dir="profiled", trace_id="mine", record_shapes=True) as session:
    session.pause()
    session.resume()
    print(session.url is not None, session.trace_id, bool(session.group_trace_id))
    with kinestream.span("load", shard=3, path="a", ratio=0.5, hot=True, dims=[2, 3]):
        kinestream.mark("cache miss", detail=kinestream.RawJson('{"tier": 2}'))
    evaluate()
    kinestream.step()
