"""Two ranks that train, with no annotations: evaluation, checkpoints, epochs, logging and noise."""

from kinestream.stream.model.kinds import Kind

from .player import MS, SECOND, START_NS, Day, Fault, Rank, Score, stack

_LOOP = "train.py:90:<module>", "train.py:80:main"
_CALL = "torch/nn/module.py:1700:Module._call_impl"
_LAYERS = [(_CALL, f"model.py:{line}:Block.forward", _CALL) for line in (21, 22, 25, 27, 31)]
_LOADER = "torch/data/loader.py:700:Iter.__next__", "queue/queue.py:180:Queue.get"
_FORWARD = [stack(*_LOOP, "train.py:41:train", *layer) for layer in _LAYERS]
_DATA = stack(*_LOOP, "train.py:40:train", *_LOADER)
_BACKWARD = stack(*_LOOP, "train.py:42:train", "torch/autograd.py:395:backward")
_UPDATE = stack(*_LOOP, "train.py:43:train", "torch/optim/adam.py:220:Adam.step")
_LOG = stack(*_LOOP, "train.py:45:train", "train.py:12:log")
_EVALUATE = [stack(*_LOOP, "train.py:47:train", "train.py:22:score", *layer) for layer in _LAYERS]
_SAVE = [
    stack(*_LOOP, "train.py:49:train", f"train.py:{line}:persist", "torch/io.py:900:write")
    for line in (31, 32)
]
_STALLS = [
    stack(*_LOOP, "train.py:45:train", f"hooks.py:{10 * at}:{function}")
    for at, function in enumerate(("upload", "poll_config", "lock", "resolve"), 1)
]
_STEP_FAULTS = "data", "host", "network", "gpu"
_KINDS = (*_STEP_FAULTS * 2, "slow checkpoint", "slow evaluation", "hang", "slowdown")
_LOADING = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"


class Training:
    def __init__(self, day: Day) -> None:
        self._day, between = day, day.between
        self._step_ns = between(250 * MS, 800 * MS)
        self._spread = day.draw.uniform(0.02, 0.08)
        self._evaluation = round(between(500, 3000), -2), between(15 * SECOND, 90 * SECOND)
        self._epoch = round(between(2000, 9000)), between(3 * SECOND, 10 * SECOND)
        self._save = between(900, 3600) * SECOND, between(8 * SECOND, 40 * SECOND)
        self._saved_ns = START_NS
        self._pending: list[str] = []  # faults that wait for their phase
        self._slow_until_ns, self._slowness = 0, 1.0

    def run(self) -> Score:
        day, now_ns, number = self._day, START_NS + 20 * SECOND, 0
        while now_ns < day.end_ns:
            if day.is_fault_due(now_ns):
                self._pending.append(day.draw.choice(_KINDS))
            now_ns, number = self._step(now_ns, number), number + 1
            day.play_until(now_ns)
        return day.score(now_ns)

    def _takes(self, kind: str) -> bool:
        is_pending = kind in self._pending
        if is_pending:
            self._pending.remove(kind)
        return is_pending

    def _plant(self, kind: str, start_ns: int, time_ns: float) -> int:
        self._day.faults.append(Fault(kind, start_ns, start_ns + round(time_ns)))
        return round(time_ns)

    def _stall_ns(self, kind: str, start_ns: int) -> int:
        """From three to sixty steps long, if one of this kind is due."""
        if not self._takes(kind):
            return 0
        return self._plant(kind, start_ns, self._day.between(3, 60) * self._step_ns)

    def _phase_ns(self, kind: str, start_ns: int, usual_ns: float, spread: float) -> int:
        if self._takes(kind):
            return self._plant(kind, start_ns, usual_ns * self._day.between(2.5, 6))
        return self._day.noisy(usual_ns, spread)

    def _step(self, now_ns: int, number: int) -> int:
        day = self._day
        if self._takes("slowdown"):
            lasting_ns = self._plant("slowdown", now_ns, day.between(120, 600) * SECOND)
            self._slow_until_ns, self._slowness = now_ns + lasting_ns, day.between(1.4, 2.2)
        if number and number % self._evaluation[0] == 0:
            time_ns = self._phase_ns("slow evaluation", now_ns, self._evaluation[1], 0.05)
            now_ns = self._evaluate(now_ns, now_ns + time_ns)
        ready = [now_ns for _ in day.ranks]
        if now_ns - self._saved_ns > self._save[0]:
            time_ns = self._phase_ns("slow checkpoint", now_ns, self._save[1], 0.15)
            ready[0] = self._saved_ns = self._persist(day.ranks[0], now_ns, now_ns + time_ns)
        unlucky = day.draw.randrange(len(ready))
        ready = [
            self._compute(rank, at_ns, number, rank.process.rank == unlucky)
            for rank, at_ns in zip(day.ranks, ready, strict=True)
        ]
        reduced_ns = max(ready) + round(self._step_ns / 20) + self._stall_ns("network", max(ready))
        end_ns = reduced_ns + round(self._step_ns / 20)
        for rank, at_ns in zip(day.ranks, ready, strict=True):
            rank.kernel("ncclDevKernel_AllReduce_Sum_f32_RING_LL", at_ns, reduced_ns)
            rank.kernel("multi_tensor_apply_kernel", reduced_ns, end_ns)
            rank.add(Kind.USER_ANNOTATION, "Optimizer.step#Adam.step", at_ns, end_ns)
            rank.runs(_UPDATE, at_ns, end_ns)
        return end_ns

    def _evaluate(self, start_ns: int, end_ns: int) -> int:
        for at_ns in range(start_ns, end_ns, 100 * MS):
            for rank in self._day.ranks:
                rank.kernel("gemm", at_ns + MS, min(at_ns + 100 * MS, end_ns + MS))
                rank.runs(self._day.draw.choice(_EVALUATE), at_ns, min(at_ns + 100 * MS, end_ns))
        return end_ns + MS

    def _persist(self, rank: Rank, start_ns: int, end_ns: int) -> int:
        middle_ns = start_ns + (end_ns - start_ns) // 3
        rank.runs(_SAVE[0], start_ns, middle_ns)
        rank.runs(_SAVE[1], middle_ns, end_ns)
        rank.writes.append((start_ns, end_ns))
        return end_ns

    def _compute(self, rank: Rank, now_ns: int, number: int, is_unlucky: bool) -> int:
        """Up to the all-reduce. Faults strike the unlucky rank."""
        day = self._day

        def spend(code: str, time_ns: int) -> None:
            nonlocal now_ns
            rank.runs(code, now_ns, now_ns + time_ns)
            now_ns += time_ns

        spend(_LOG, day.hiccup_ns(30 * MS) + day.noisy(40 * MS, 0.3) * (number % 50 == 0))
        if is_unlucky:
            spend(day.draw.choice(_STALLS), self._stall_ns("host", now_ns))
            if self._takes("hang"):
                hung_ns = self._plant("hang", now_ns, day.between(90, 400) * SECOND)
                spend(day.draw.choice(_STALLS), hung_ns)
        if day.draw.random() < 1 / 3000:
            collected_ns = now_ns + day.noisy(200 * MS, 0.2)
            rank.add(Kind.PYTHON_GC, "Python GC", now_ns, collected_ns)
            spend(day.draw.choice(_FORWARD), collected_ns - now_ns)
        loading_ns = day.noisy(MS, 0.5) + (self._stall_ns("data", now_ns) if is_unlucky else 0)
        if number % self._epoch[0] == 0:
            loading_ns += day.noisy(self._epoch[1], 0.15)
        rank.add(Kind.USER_ANNOTATION, _LOADING, now_ns, now_ns + loading_ns)
        spend(_DATA, loading_ns)
        slowness = self._slowness if now_ns < self._slow_until_ns else 1
        for code, share in ((day.draw.choice(_FORWARD), 0.3), (_BACKWARD, 0.6)):
            time_ns = day.noisy(share * self._step_ns * slowness, self._spread)
            time_ns += self._stall_ns("gpu", now_ns) if is_unlucky else 0
            rank.kernel("gemm", now_ns + 10_000, now_ns + time_ns)
            if code is _BACKWARD:
                rank.add(Kind.OTHER, "kinestream.backward", now_ns, now_ns + time_ns)
            spend(code, time_ns)
        return now_ns
