"""A real nats-server on loopback."""

import asyncio

import nats

from .support import free_port


class Broker:
    def __init__(self, start, options):
        self.port = free_port()
        self.url = f"nats://127.0.0.1:{self.port}"
        command = "nats-server", "-a", "127.0.0.1", "-p", self.port, "-js", "-sd", "store"
        self._start = lambda: start(*command, *options)
        self.start()

    def start(self):
        self._server = self._start()
        self._server.says("Server is ready")

    def stop(self):
        self._server.stop()

    def use(self, action):
        """Returns what the async `action` makes of a JetStream context."""

        async def run():
            async with await nats.connect(self.url) as client:
                return await action(client.jetstream())

        return asyncio.run(run())
