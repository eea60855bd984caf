"""The files of other profilers, which are told by name and refused."""

_NO_CONVERTER = "which no command converts to a Chrome trace; record the job with `kinestream run`"
_FORMATS = {
    (".xplane.pb",): (
        "an XPlane profile of JAX or TensorFlow; give the .trace.json.gz that JAX writes beside it"
    ),
    (".pftrace", ".perfetto-trace", ".perfetto_trace"): (
        "a Perfetto trace; convert it with `traceconv json FILE trace.json`"
    ),
    (".nsys-rep", ".qdrep", ".qdstrm"): f"an Nsight Systems report, {_NO_CONVERTER}",
    (".ncu-rep",): f"an Nsight Compute report, {_NO_CONVERTER}",
    (".nvvp", ".nvprof"): f"an nvprof profile, {_NO_CONVERTER}",
    (".sqlite", ".rpd"): f"a profiler's SQLite database, {_NO_CONVERTER}",
}


def other_format(name: str) -> str | None:
    """What a file of this name is, and what to do about it."""
    name = name.lower().removesuffix(".gz").removesuffix(".zst")
    return next((f"it is {what}" for ends, what in _FORMATS.items() if name.endswith(ends)), None)
