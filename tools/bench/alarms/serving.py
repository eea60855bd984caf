"""Servers with prompts of 10 to 10,000 tokens, bursts and lulls: by request, and by engine step."""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass

from kinestream.stream.model.kinds import Kind

from .player import HOUR, MAIN, MS, SECOND, START_NS, Day, Fault, Score, stack

_HANDLER = "http/server.py:400:Handler.handle", "app.py:30:respond"
_QUEUED = stack(*_HANDLER, "futures/base.py:450:Future.result")
_GENERATE = stack(*_HANDLER, "app.py:20:infer", "transformers/generation.py:2500:generate")
_FUNCTIONS = "look_up", "tokenize", "audit", "moderate", "fetch", "authorize"
_STALLS = [stack(*_HANDLER, f"app.py:{50 + at}:{name}") for at, name in enumerate(_FUNCTIONS)]
_ENGINE = "vllm/core.py:900:run_busy_loop"
_AWAITS = stack(_ENGINE, "queue/queue.py:171:Queue.get")
_EXECUTE = stack(_ENGINE, "vllm/worker.py:500:Worker.execute_model")
_ENGINE_STALLS = [f"{_EXECUTE}\n{stack(f'vllm/hooks.py:9:{name}')}" for name in _FUNCTIONS]
_SLOTS, _THREADS, _MOST_BATCHED = 4, 60, 64


def _arrivals(day: Day, per_second: float) -> Iterator[int]:
    """A daily wave, with a burst or a lull every few minutes."""
    now_ns = START_NS + 5 * SECOND
    while now_ns < day.end_ns:
        wave = 1 + 0.6 * math.sin(2 * math.pi * (now_ns - START_NS) / (24 * HOUR))
        usual, burst = (wave, day.between(120, 900)), (day.between(4, 10), day.between(5, 30))
        rate, seconds = day.draw.choice([usual, usual, burst, (0, day.between(30, 900))])
        until_ns = min(now_ns + round(seconds * SECOND), day.end_ns)
        while rate and now_ns < until_ns:
            yield now_ns
            now_ns += 1 + round(day.draw.expovariate(rate * per_second) * SECOND)
        now_ns = until_ns


def _prefill_ns(tokens: int) -> float:
    return 40_000 * tokens + 3 * tokens**2


def _stall_ns(day: Day, healthy_ns: int) -> int:
    """From 150 ms, and from three times what it would have taken."""
    return round(max(150 * MS, 3 * healthy_ns) * day.between(1, 20))


def requests(day: Day) -> Score:
    """A thread for each request, which waits for one of a few slots on the GPU."""
    (rank,), slots, threads = day.ranks, [0] * _SLOTS, [(0, 100 + at) for at in range(_THREADS)]
    for number, start_ns in enumerate(_arrivals(day, day.between(1, 3))):
        day.play_until(start_ns)
        if threads[0][0] > start_ns:  # refused
            continue
        tid = heapq.heappop(threads)[1]
        prompt, new = round(day.between(10, 10_000)), round(day.between(2, 100))
        work_ns = day.noisy(8 * MS + _prefill_ns(prompt) + 2 * MS * new, 0.1)
        ready_ns = start_ns + 200_000 + day.hiccup_ns(8 * MS)
        if day.is_fault_due(start_ns):
            is_stuck = day.draw.random() < 0.1
            stall_ns = round(day.between(90, 400) * SECOND) if is_stuck else _stall_ns(day, work_ns)
            day.faults.append(
                Fault("stuck" if is_stuck else "stall", start_ns, ready_ns + stall_ns)
            )
            rank.runs(day.draw.choice(_STALLS), ready_ns, ready_ns + stall_ns, tid)
            began_ns = ready_ns = ready_ns + stall_ns
        else:
            began_ns = max(ready_ns, slots[0])
            heapq.heapreplace(slots, began_ns + work_ns)
        end_ns = began_ns + work_ns
        heapq.heappush(threads, (end_ns + MS, tid))
        rank.runs(_QUEUED, ready_ns, began_ns, tid)
        rank.runs(_GENERATE, began_ns, end_ns, tid)
        rank.kernel("gemm", began_ns + MS, end_ns - MS, tid)
        sizes = {"prompt_tokens": prompt, "new_tokens": new, "batch_size": 1}
        rank.add(Kind.USER_ANNOTATION, "generate", began_ns, end_ns, tid, **sizes)
        said = {"id": number, "Queued ns": began_ns - ready_ns}
        rank.add(Kind.USER_ANNOTATION, "request", start_ns, end_ns + 100_000, tid, **said)
    return day.score(max(threads)[0])


@dataclass
class _Sequence:
    prompt: int  # tokens that have yet to be read
    new: int


def engine(day: Day) -> Score:
    """Continuous batching. A step with no prompt in it runs as a graph."""
    (rank,), now_ns, number = day.ranks, START_NS, 0
    running: list[_Sequence] = []
    for arrival_ns in [*_arrivals(day, day.between(0.2, 0.4)), day.end_ns]:
        while running and now_ns < arrival_ns:
            now_ns = _engine_step(day, running[:_MOST_BATCHED], now_ns, number)
            running, number = [own for own in running if own.new], number + 1
            day.play_until(now_ns)
        rank.runs(_AWAITS, now_ns, arrival_ns)
        now_ns = max(now_ns, arrival_ns)
        running.append(_Sequence(round(day.between(10, 10_000)), round(day.between(5, 80))))
    return day.score(now_ns)


def _engine_step(day: Day, batch: list[_Sequence], start_ns: int, number: int) -> int:
    (rank,), prompts = day.ranks, sum(own.prompt for own in batch)
    work_ns = sum(_prefill_ns(own.prompt) for own in batch) + 300_000 * len(batch)
    work_ns = day.noisy(work_ns + (25 if prompts else 12) * MS, 0.08)
    began_ns = start_ns + 100_000 + day.hiccup_ns(8 * MS)
    if day.is_fault_due(start_ns):
        stall_ns = _stall_ns(day, work_ns)
        day.faults.append(Fault("stall", start_ns, began_ns + stall_ns))
        rank.runs(day.draw.choice(_ENGINE_STALLS), began_ns, began_ns := began_ns + stall_ns)
    end_ns = began_ns + work_ns
    rank.runs(_EXECUTE, began_ns, end_ns)
    rank.kernel("gemm", began_ns + 10_000, end_ns - 10_000)
    tokens = prompts + sum(not own.prompt for own in batch)
    sizes = {"tokens": tokens, "batch_size": len(batch), "graph": not prompts}
    rank.add(Kind.USER_ANNOTATION, "execute_model", start_ns, end_ns, MAIN, **sizes)
    mark = {"step": number, "call_ns": end_ns - start_ns} | sizes
    rank.add(Kind.INSTANT, "kinestream.model_step", end_ns, end_ns, MAIN, **mark)
    for own in batch:
        own.prompt, own.new = 0, own.new - 1
    return end_ns + 500_000
