"""Makes the same calls with and without one of our annotations, and prints the true slowdown."""

import sys
import time

import kinestream


def plain():
    return sum(range(100))


def marked():
    return sum(range(100))


def marked_generator():
    yield sum(range(100))


def generator():
    yield sum(range(100))


def in_span(**metadata):
    with kinestream.span("request", **metadata):
        plain()


class Idle:
    """Costs about what a span does outside a profiled run."""

    def __init__(self, name, /, **metadata):
        self.name, self.metadata, self.key, self.waiting, self.others = name, metadata, b"", 0, 0

    def __enter__(self):
        pass

    def __exit__(self, *error):
        pass


def in_idle_span(**metadata):
    with Idle("request", **metadata):
        plain()


ROUTES = {
    "mark": (marked, plain),
    "generator": (lambda: [*marked_generator()], lambda: [*generator()]),
    "span": (in_span, in_idle_span),
    "metadata": (lambda: in_span(ids=[*range(50)]), lambda: in_idle_span(ids=[*range(50)])),
    "counter": (lambda: kinestream.counter("loss", plain()), lambda: plain()),
}
spent_ns = [0, 0]
while sum(spent_ns) < 1.5e9:
    for side, call in enumerate(ROUTES[sys.argv[1]]):
        began_ns = time.thread_time_ns()
        for _ in range(200):
            call()
        spent_ns[side] += time.thread_time_ns() - began_ns
    began_ns = time.thread_time_ns()
    sum(range(100_000))  # so that the agent keeps up
    rest_ns = time.thread_time_ns() - began_ns
    spent_ns = [side_ns + rest_ns // 2 for side_ns in spent_ns]
print((spent_ns[0] - spent_ns[1]) / (2 * spent_ns[1]))
