"""The command line, on a disk that never answers Arrow on any thread but the main one."""

import atexit
import io
import sys
import threading
import time
import types

from kinestream.sources.store.store import Store
from kinestream.stream.wire.store import parquet
from kinestream.tools.cli import main


def stall():
    if threading.current_thread() is not threading.main_thread():
        atexit.register(print, "a plug-in's last words")
        print("the disk is slow", file=sys.stderr, flush=True)
        while True:
            time.sleep(0.001)  # so that it wants the GIL back while Python ends


class SlowFile(io.BytesIO):
    def read(self, *size):
        stall()
        return super().read(*size)

    def write(self, data):
        stall()
        return super().write(data)


parquet.io = types.SimpleNamespace(BytesIO=SlowFile)
Store._decoder = lambda _, file, table: parquet.Decoder(
    file, table, SlowFile(file.path.read_bytes())
)
main()
