"""What a name says about a kernel or a span."""

import re
from enum import IntEnum

from ...columns.memo import Memo

COMMUNICATION = "communication"
GLOO_WAIT = "gloo:wait"  # our own span, around the wait for a send or a receive
_WORD = r"(?:(?<![a-z])|(?-i:(?=[A-Z][a-z])))"  # where one begins, also in CamelCase
# The first that matches wins: attention and convolution kernels often have "gemm" in their names.
_CLASSES = {
    COMMUNICATION: r"[nr]ccl|nvshmem|deep_ep|reduce_?scatter|cross_device_reduce|dpsk::ep::"
    rf"|({_WORD}all_|(?<!sm)(?<!rec)(?<!over)all)(reduce|gather|to_?all)|{_WORD}(one|two)_?shot_"
    r"|(multi|symm_?)mem(?!cpy|set)|symmetric_?memory",
    "elementwise": r"elementwise_kernel|multi_tensor_apply",
    "attention": r"attention|attn|fmha|flash_?(fwd|bwd)|flash::|sdpa"
    r"|flashinfer::\w*(decode|prefill)",
    "convolution": rf"conv(?!er|ex|ey|eni|enti)|{_WORD}((?-i:[WwDd]grad|[WD]GRAD)|fprop)|scudnn"
    r"|winograd|implicit_?gemm|\bigemm_|fft2d_|im2col|col2im",
    "matmul": r"gemm|gemv|matmul|nvjet|cijk_|(?<![a-z])(add|b)?mm(?![a-z])|splitkreduce|marlin",
}
CLASSES = (*_CLASSES, "other")
_PATTERNS = [(name, re.compile(pattern, re.IGNORECASE)) for name, pattern in _CLASSES.items()]
_PATTERNS.append(("elementwise", re.compile("elementwise|pointwise", re.IGNORECASE)))
# Inductor names a kernel after the ops that it came from, also those that it only prepares for.
_INDUCTOR = re.compile(r"triton_([a-z]{3})_(?:fused|\d)")
_INDUCTOR_CLASSES = {"poi": "elementwise", "for": "elementwise"}

# Longer names first, since "reduce" is also in "allreduce".
_COLLECTIVES = (
    *("allreduce", "allgather", "reducescatter", "alltoall", "sendrecv", "broadcast", "barrier"),
    *("reduce", "gather", "scatter", "send", "recv"),
)
POINT_TO_POINT = frozenset({"send", "recv"})
# In the others a rank can finish before another has begun, so their durations show no waiting.
SYNCHRONISING = frozenset(_COLLECTIVES[:5]) | {"barrier"}


class Role(IntEnum):
    PLAIN = 0
    LOADING = 1
    SYNC = 2
    GLOO = 3  # a collective that runs on a CPU thread
    ISSUE = 4  # the op that asks for a collective
    RECORD = 5  # the op that holds a collective's metadata
    STEP = 6
    COMPILING = 7
    SEND = 8  # on gloo. Its range lasts until it is awaited, which can be long after it was done
    WAIT = 9  # for a functional collective, inside the op that first needs its result


_ROLES = {
    Role.STEP: r"ProfilerStep#[0-9]{1,18}\Z",
    Role.COMPILING: r"torch\.compile\Z|.{0,200} \(dynamo_timed\)\Z",
    Role.SEND: r"gloo:send\Z",
    Role.GLOO: r"gloo:",
    Role.WAIT: r"_?c10d_functional::wait_tensor\Z",
    Role.ISSUE: r"c10d::",
    Role.RECORD: r"record_param_comms\Z",
    Role.SYNC: r"(cuda|cu|hip|musa|ze)(?=[A-Z])\w*Synchronize|ur(EventWait|QueueFinish)\Z"
    r"|(cuda|hip|musa)Memcpy(WithStream)?\Z|aten::(item|_local_scalar_dense)\Z",
    Role.LOADING: rf"(?i:.{{0,40}}{_WORD}(?<!meta)(?<!meta[ _-])"
    r"(data[ _-]?load(er|ing|(?![ _-]?[a-z]))|(pre)?(load|next|get|fetch)[ _-]?(batch|data)\b))",
}
_ROLE = re.compile("|".join(f"(?P<{role.name}>{pattern})" for role, pattern in _ROLES.items()))


def _class_of(name: str) -> str:
    name = name[:1024]
    matches = (found for found, pattern in _PATTERNS if pattern.search(name))
    if not (generated := _INDUCTOR.match(name.lower())):
        return next(matches, "other")
    if generated[1] == "tem":  # a template, for a product, a convolution or attention
        return next((found for found in matches if found != COMMUNICATION), "other")
    return _INDUCTOR_CLASSES.get(generated[1], "other")


def role_of(name: str) -> int:
    found = _ROLE.match(name)
    return Role[found.lastgroup or "PLAIN"].value if found else 0


def _collective_of(name: str) -> str:
    bare = name[:256].replace("(anonymous namespace)::", "")
    letters = re.split("[(<]", bare)[0].replace("_", "").lower()
    letters = re.sub("(deepep|dpsk::ep)::.*(dispatch|combine).*", "alltoall", letters)
    letters = letters.replace("crossdevicereduce", "allreduce")
    return next((one for one in _COLLECTIVES if one in letters), "other")


def _direction_of(name: str) -> str:
    found = re.search(r"\b[HDAP]to[HDAP]\b", name)
    if spelled := re.search(r"(Host|Device)To(Host|Device)", name):  # as on AMD
        return f"{spelled[1][0]}to{spelled[2][0]}"
    return found[0] if found else "other"


kernel_class = Memo(_class_of, limit=1 << 14)
span_role = Memo(role_of, limit=1 << 14)
collective_name = Memo(_collective_of, limit=1024)
copy_direction = Memo(_direction_of, limit=256)
