"""A threaded or an asyncio server, with one slow request and one that is stuck."""

import asyncio
import json
import queue
import sys
import threading
import time

import kinestream

REQUESTS, SLOW, STUCK = 60, 30, 45
took_ns = []


def query_database():
    time.sleep(1.5)  # query_database


def await_reply():
    sys.stdin.readline()  # await_reply


def handle(number):
    began_ns = time.time_ns()
    with kinestream.span("request", number=number):
        {SLOW: query_database, STUCK: await_reply}.get(number, lambda: time.sleep(0.05))()
    took_ns.append(time.time_ns() - began_ns)
    kinestream.counter("served", len(took_ns))


def threaded():
    def work():
        while True:
            with kinestream.span("inbox"):
                number = inbox.get()
            if number is None:
                return
            handle(number)

    inbox = queue.Queue()
    workers = [threading.Thread(target=work) for _ in range(4)]
    for worker in workers:
        worker.start()
    for number in range(REQUESTS):
        time.sleep(0.03)
        inbox.put(number)
    for _ in workers:
        inbox.put(None)
    for worker in workers:
        worker.join()


async def query_later():
    await asyncio.sleep(1.5)  # query_later


async def await_later():
    await asyncio.to_thread(sys.stdin.readline)  # await_later


async def respond(number):
    began_ns = time.time_ns()
    with kinestream.span("request", number=number):
        await {SLOW: query_later, STUCK: await_later}.get(number, lambda: asyncio.sleep(0.05))()
    took_ns.append(time.time_ns() - began_ns)
    kinestream.counter("served", len(took_ns))


async def on_a_loop():
    tasks = []
    for number in range(REQUESTS):
        with kinestream.span("accept"):
            await asyncio.sleep(0.03)
        tasks.append(asyncio.create_task(respond(number)))
    await asyncio.gather(*tasks)


with kinestream.span("serve"):
    threaded() if sys.argv[1] == "threads" else asyncio.run(on_a_loop())
print(json.dumps(took_ns))
