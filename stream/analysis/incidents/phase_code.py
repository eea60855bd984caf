"""By which code a regular phase is known again, and what it is called."""

from collections import Counter
from collections.abc import Collection

from ...columns.memo import Memo
from ...model.frames import frames_of, line_of, up_to_line

_END = "\0"
_DOMINANT, _HEAVY, _SURE_SAMPLES = 0.75, 0.25, 8


def _code_of(stack: str) -> str:
    """Only the user's line keeps its number, since a library can reach one phase from several."""
    line = line_of(stack)
    calls = (
        frame.text if frame == line else f"{frame.file} {frame.function}"
        for frame in frames_of(stack)
    )
    return "".join(f"{call}\n" for call in (*calls, _END))


code_of = Memo(_code_of, limit=1 << 11)


def keys_of(
    stacks: Counter[str], time_ns: float, sample_ns: int, ordinary: Collection[str]
) -> tuple[str, ...]:
    """The beginnings of `code_of` that hold most of this time, as deep as the samples can tell."""
    sure_ns = max(_HEAVY * time_ns, _SURE_SAMPLES * sample_ns)
    keys: list[str] = []
    usual = [code_of[stack] for stack in ordinary]
    branches = [("", [(code_of[stack], ns) for stack, ns in stacks.items()])]
    while branches:
        caller, codes = branches.pop()
        times = Counter[str]()
        for code, ns in codes:
            times[code[: code.index("\n", len(caller)) + 1]] += ns
        # A step with a phase in it also does what every step does.
        own = {call: ns for call, ns in times.items() if not any(c.startswith(call) for c in usual)}
        times = Counter(own) if 2 * sum(own.values()) > time_ns else times
        least_ns = min(sure_ns, _DOMINANT * min(times.total(), time_ns))
        heavy = [call for call, ns in times.items() if ns >= least_ns]
        if 3 * sum(times[call] for call in heavy) < 2 * min(times.total(), time_ns):
            keys += times
            continue
        for call in heavy:
            if call.endswith(f"{_END}\n"):
                keys.append(call)
            else:
                branches.append((call, [under for under in codes if under[0].startswith(call)]))
    return tuple(keys)


def name_of(stacks: Counter[str], ordinary: Collection[str]) -> str:
    """The outermost function that only the phase runs, the user's own if there is one."""
    ((stack, _),) = stacks.most_common(1)
    usual = {frame[:2] for own in ordinary for frame in frames_of(own)}
    frames = frames_of(stack) if usual else []
    own = [frame for frame in frames if frame.file and frame[:2] not in usual]
    public = [
        frame
        for frame in own
        if "<" not in frame.function and not frame.function.rpartition(".")[2].startswith("_")
    ]
    named = [frame for frame in public if frame.is_users]
    if not named and line_of(stack) not in own:
        named = public
    return named[0].function if named else line_of(stack).label


def is_apart(stacks: Counter[str], ordinary: Collection[str]) -> bool:
    """Whether most of this time is in functions that the ordinary stacks do not have."""
    usual = {frame[:2] for own in ordinary for frame in frames_of(own)}
    apart_ns = sum(
        time_ns
        for stack, time_ns in stacks.items()
        if any(frame[:2] not in usual for frame in frames_of(up_to_line(stack)))
    )
    return bool(usual) and 2 * apart_ns > stacks.total()
