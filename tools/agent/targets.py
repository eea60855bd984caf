"""Tells Prometheus where an agent is, in a file for `file_sd_configs`."""

import contextlib
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote, urlsplit

import msgspec

from ...stream.model.errors import describe
from ...stream.model.text import valid_unicode
from ...stream.runtime.observers import Observers


@contextlib.contextmanager
def listed_in(folder: Path | None, url: str, observers: Observers) -> Iterator[None]:
    if folder is None:
        yield
        return
    address, host = urlsplit(url), socket.gethostname()
    labels = {"host": host, "slurm_job": valid_unicode(os.environ.get("SLURM_JOB_ID", ""))}
    path = folder / f"kinestream-{quote(host, safe='')}-{address.port}.json"
    try:
        # Under another name first, since Prometheus reads a file as soon as it changes.
        draft = path.with_suffix(".part")
        draft.write_bytes(msgspec.json.encode([{"targets": [address.netloc], "labels": labels}]))
        draft.replace(path)
    except OSError as error:
        observers.warn_once(f"Prometheus will not find this agent in {folder}: {describe(error)}")
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            path.unlink()
