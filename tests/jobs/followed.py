"""Requests that pause, or go to other threads. A kernel is named for the span that must own it."""

import asyncio
import contextlib
import functools
import importlib.util
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import kinestream
import sim

SEES_YIELDS = sys.version_info >= (3, 12)
pool = ThreadPoolExecutor(1)


def launch(owner):
    sim.launch(f"for {owner}")


def passing(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)

    return wrapper


def passing_unnamed(function):
    return lambda *args: function(*args)


async def by_turns(owner):
    for _ in range(3):
        launch(owner)
        await asyncio.sleep(0.001)


async def afterwards():
    await asyncio.sleep(0)
    launch("loop")


async def request(name):
    with kinestream.span(name):
        await by_turns(name)
        with kinestream.span(f"inner {name}"):
            await by_turns(f"inner {name}")
        await asyncio.gather(by_turns(name), by_turns(name))
        await asyncio.get_running_loop().run_in_executor(None, launch, name)
        late = asyncio.ensure_future(afterwards())
    await late


async def in_range(name, seconds):
    """Tasks pop their ranges in another order than they pushed them."""
    nvtx = importlib.import_module("nvtx")
    nvtx.push_range(name)
    await asyncio.sleep(seconds)
    await asyncio.ensure_future(by_turns(name))
    nvtx.pop_range()
    await by_turns("nobody")


async def marked():
    await by_turns("marked")


@kinestream.span("decorated")
@passing
async def decorated():
    await asyncio.sleep(0.05)
    launch("decorated")


@passing_unnamed
async def marked_decorated():
    await asyncio.sleep(0.05)
    launch("marked_decorated")


@kinestream.span("stream")
async def stream():
    for _ in range(2):
        await by_turns("stream")
        yield


async def marked_stream():
    yield
    for _ in range(2):
        await by_turns("marked_stream")
        yield


async def consume(items):
    with kinestream.span("consumer"):
        await by_turns("consumer")
        async for _ in items:
            await by_turns("consumer")


async def serve():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        asyncio.ensure_future(decorated()).cancel()
        await asyncio.gather(
            *(request("one"), request("two"), marked(), by_turns("loop")),
            *(decorated(), marked_decorated(), consume(stream()), consume(marked_stream())),
        )


@kinestream.span("items")
@passing
def items():
    with kinestream.span("inner items"):
        for _ in range(2):
            launch("inner items")
            yield
    launch("items")


def marked_items():
    for _ in range(2):
        launch("marked_items")
        yield


def plain_items():
    with kinestream.span("before yield"):
        launch("before yield")
    with kinestream.span("around yield"):
        for _ in range(2):
            launch("around yield" if SEES_YIELDS else "reader")
            yield


@contextlib.contextmanager
def managed():
    with kinestream.span("managed"):
        yield


def in_threads():
    blocker = pool.submit((released := threading.Event()).wait)
    with kinestream.span("queued"):
        queued = pool.map(launch, ["queued"] * 3)
        time.sleep(0.1)
        released.set()
        list(queued)
    with kinestream.span("own queue"):
        list(pool.map(time.sleep, [0.05] * 3))
    pool.submit(launch, "nobody").result()
    blocker.result()
    with kinestream.span("moving"):
        moving = marked_items()
        for _ in range(3):
            pool.submit(next, moving, None).result()
            pool.submit(launch, "moving").result()


def in_libraries():
    import anyio

    async def handle(name):
        with kinestream.span(name):
            for _ in range(2):
                await anyio.to_thread.run_sync(launch, name)
                launch(name)
        await anyio.to_thread.run_sync(launch, "nobody")

    async def main(backend):
        async with anyio.create_task_group() as group:
            group.start_soon(handle, f"first {backend}")
            group.start_soon(handle, f"second {backend}")

    async def in_ranges():
        await asyncio.gather(in_range("short range", 0), in_range("long range", 0.02))

    asyncio.run(in_ranges())
    for backend in ("asyncio", "trio"):
        anyio.run(main, backend, backend=backend)


def main():
    sim.init()
    with kinestream.span("loop"):
        asyncio.run(serve())
        if sys.version_info >= (3, 12):
            with asyncio.Runner() as runner:
                runner.get_loop().set_task_factory(asyncio.eager_task_factory)
                runner.run(serve())
        if importlib.util.find_spec("uvloop"):
            importlib.import_module("uvloop").run(serve())
    with kinestream.span("reader"):
        for _ in zip(items(), marked_items(), plain_items()):  # noqa: B905
            launch("reader")
        list(items())
    with managed():
        launch("managed")
    in_threads()
    if importlib.util.find_spec("anyio"):
        in_libraries()
    sim.wait()
