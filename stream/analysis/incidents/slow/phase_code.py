"""By which code a regular phase is known again, and what it is called."""

from collections import Counter
from collections.abc import Collection, Iterable

from ....columns.memo import Memo
from ....model.frames import Frame, frames_of, line_of, up_to_line

_END = "\0"
_DEEPEST = 3  # calls below the code of ordinary steps, which is enough to pass a shared caller
_DOMINANT, _HEAVY, _SURE_SAMPLES = 0.75, 0.25, 8


def _without_line(frame: Frame) -> str:
    return f"{frame.file} {frame.function}"


def _spellings_of(stack: str) -> list[tuple[str, ...]]:
    """Of each call. Whether it keeps its number in another stack depends on what it calls there."""
    return [*((frame.text, _without_line(frame)) for frame in frames_of(stack)), (_END,)]


def _code_of(stack: str) -> str:
    """Only the user's line keeps its number, since a library can reach one phase from several."""
    line = line_of(stack)
    calls = (frame.text if frame == line else _without_line(frame) for frame in frames_of(stack))
    return "".join(f"{call}\n" for call in (*calls, _END))


code_of = Memo(_code_of, limit=1 << 11)


def keys_of(
    stacks: Counter[str], time_ns: float, sample_ns: int, ordinary: Collection[str]
) -> tuple[str, ...]:
    """The beginnings of `code_of` that hold most of this time, as deep as the samples can tell."""
    sure_ns = max(_HEAVY * time_ns, _SURE_SAMPLES * sample_ns)
    keys: list[str] = []
    codes = [(code_of[stack], ns) for stack, ns in stacks.items()]
    branches = [("", 0, codes, [_spellings_of(stack) for stack in ordinary])]
    while branches:
        caller, depth, codes, usual = branches.pop()
        times = Counter[str]()
        for code, ns in codes:
            times[code[: code.index("\n", len(caller)) + 1]] += ns
        # A step with a phase in it also does what every step does.
        usual_under = {
            call: [calls[1:] for calls in usual if call[len(caller) : -1] in calls[0]]
            for call in times
        }
        own = {call: ns for call, ns in times.items() if not usual_under[call]}
        times = Counter(own) if 2 * sum(own.values()) > time_ns else times
        least_ns = min(sure_ns, _DOMINANT * min(times.total(), time_ns))
        heavy = [call for call, ns in times.items() if ns >= least_ns]
        if 3 * sum(times[call] for call in heavy) < 2 * min(times.total(), time_ns):
            keys += times
            continue
        for call in heavy:
            own_depth = depth + (bool(ordinary) and call in own)
            if call.endswith(f"{_END}\n") or own_depth == _DEEPEST:
                keys.append(call)
            else:
                under = [(code, ns) for code, ns in codes if code.startswith(call)]
                branches.append((call, own_depth, under, usual_under[call]))
    return tuple(keys)


def name_of(stacks: Counter[str], ordinary: Collection[str]) -> str:
    """The outermost function that only the phase runs, the user's own if there is one."""
    ((stack, _),) = stacks.most_common(1)
    usual = _functions_in(ordinary)
    frames = frames_of(stack) if usual else []
    own = [frame for frame in frames if frame.file and frame._replace(line=0) not in usual]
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
    """Whether most of this time is in functions, or on one line, that ordinary stacks lack."""
    usual, usual_lines = _functions_in(ordinary), set(map(line_of, ordinary))
    apart_ns, by_line = 0, Counter[Frame]()
    for stack, time_ns in stacks.items():
        apart_ns += time_ns * (not _functions_in([up_to_line(stack)]) <= usual)
        by_line[line_of(stack)] += time_ns * (line_of(stack) not in usual_lines)
    return bool(usual) and 2 * max(apart_ns, *by_line.values()) > stacks.total()


def differ(first: Counter[str], second: Counter[str], ordinary: Collection[str]) -> bool:
    """Whether they share little of the code that ordinary steps do not run.

    A caller that they share, as one that logs, evaluates and saves, is too little.
    """
    usual = _functions_in(ordinary) | set(map(line_of, ordinary))
    own = [
        (_functions_in(stacks) | set(map(line_of, stacks))) - usual for stacks in (first, second)
    ]
    return all(own) and len(own[0] & own[1]) <= (min(map(len, own)) > 2)


def _functions_in(stacks: Iterable[str]) -> set[Frame]:
    return {frame._replace(line=0) for stack in stacks for frame in frames_of(stack)}
