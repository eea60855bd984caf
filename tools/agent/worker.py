"""The program of a worker. Its input is a socket to its agent, and its arguments are its slots."""

import io
import signal
import socket
import sys

from ...stream.runtime.workers.child import serve
from .memory import keep_freed_memory

if __name__ == "__main__":
    # A scheduler signals all of a job's processes, and the agent needs us while it drains.
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(ending, signal.SIG_IGN)
    keep_freed_memory()
    slots = [io.FileIO(int(descriptor), "r+") for descriptor in sys.argv[1:]]
    serve(socket.socket(fileno=sys.stdin.fileno()), slots)
