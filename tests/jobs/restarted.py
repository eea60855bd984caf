"""Crashes once and resumes, and writes down by its own clock what it spends on each part."""

import time

LAUNCHED_NS = time.time_ns()

import contextlib  # noqa: E402
import os  # noqa: E402

import torch  # noqa: E402

STEPS, SAVED_AT, CRASH_AT = 40, 16, 26


def note(part, start_ns):
    with open("clock.txt", "a") as clock:
        print(part, start_ns, time.time_ns(), file=clock)


@contextlib.contextmanager
def timed(part):
    start_ns = time.time_ns()
    yield
    note(part, start_ns)


def score(model):
    with torch.no_grad():
        for _ in range(20):
            model(torch.randn(4, 8))
            time.sleep(0.05)


def main():
    model, is_resumed = torch.nn.Linear(8, 8), os.path.exists("state.pt")
    first = torch.load("state.pt")["step"] if is_resumed else 0
    model(torch.randn(4, 8)).sum()
    note("startup", LAUNCHED_NS)
    for step in range(first + 1, STEPS + 1):
        with timed("productive" if is_resumed or step <= SAVED_AT else "repeated_steps"):
            time.sleep(0.08)
            model(torch.randn(4, 8)).sum().backward()
            # With a step of its own, since torch's optimizers take seconds to import.
            with torch.profiler.record_function("Optimizer.step#SGD.step"), torch.no_grad():
                model.weight -= 0.01 * model.weight.grad
        if step == CRASH_AT and not is_resumed:
            raise RuntimeError("planted")
        if step in (10, 30):
            with timed("evaluation"):
                score(model)
        if step == SAVED_AT:
            with timed("checkpoints"):
                torch.save({"model": model.state_dict(), "step": step}, "state.pt")
                time.sleep(1)  # as if it were copied to a bucket


main()
