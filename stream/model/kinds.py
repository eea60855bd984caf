"""The kinds of activity."""

from enum import IntEnum


class Kind(IntEnum):
    """What an activity is. The numbers are those of the collector's protocol.

    Compare a column with a kind's `value`. With the member itself, NumPy is nine times slower.
    """

    OTHER = 0
    CPU_OP = 1
    USER_ANNOTATION = 2
    GPU_USER_ANNOTATION = 3
    KERNEL = 4
    GPU_MEMCPY = 5
    GPU_MEMSET = 6
    CUDA_RUNTIME = 7
    CUDA_DRIVER = 8
    CUDA_SYNC = 9
    OVERHEAD = 10
    INSTANT = 11
    COUNTER = 12
    PYTHON_GC = 13

    @property
    def label(self) -> str:
        """Kineto's name for the category."""
        return self.name.lower()


ALL_KINDS = frozenset(Kind)
KIND_BY_LABEL = {kind.label: kind for kind in Kind}

GPU_WORK = frozenset({Kind.KERNEL, Kind.GPU_MEMCPY, Kind.GPU_MEMSET})
CALLS = frozenset({Kind.CUDA_RUNTIME, Kind.CUDA_DRIVER})
SPANS = frozenset({Kind.CPU_OP, Kind.USER_ANNOTATION})  # what a launch can be linked to
POINTS = frozenset({Kind.INSTANT, Kind.COUNTER})
# A deny-list: these carry their op's id as `External id`, and any other kind carries its own.
LINKED = GPU_WORK | CALLS | {Kind.CUDA_SYNC}
NOTE_CATEGORY = "kinestream"  # of the instants in a trace file that tell of drops and warnings
