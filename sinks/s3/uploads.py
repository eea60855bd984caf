"""Copies a trace folder's store and captures to a bucket. Files wait on the disk, in its quota."""

import contextlib
import re
import shutil
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import trio

from ...stream.model.errors import describe
from ...stream.runtime.arrow_threads import on_arrow_thread
from ...stream.runtime.observers import Observers
from ...stream.runtime.status import UploadCounts
from ...stream.wire.store.bucket import open_s3, s3_reason
from ...stream.wire.store.names import STORE_FOLDER, files_in

ROUND_SECONDS = 5.0
# A file that is still growing is copied this often, which is the most that a lost node takes.
GROWING_SECONDS = 60.0
LAST_SECONDS = 20.0  # for which an agent that ends goes on trying
_RETRY_SECONDS = 1.0
_REFUSED_SECONDS = 60.0  # until a file that was refused is offered again
# Errors that the next file would meet too, and that may pass.
_OUTAGE = re.compile(
    "network connection|timeout|slow down|throttling|unavailable|internal failure|no such bucket"
    "|http status (5|429)"
)


class _File(NamedTuple):
    key: str  # its path in the folder, and under the prefix
    size: int
    changed_ns: int
    is_kept: bool = False  # it has been cut down to its kept stretches
    is_ours: bool = True  # and not another agent's


class _Failure(NamedTuple):
    at: float = 0.0
    is_refusal: bool = False


class Uploads:
    def __init__(
        self, folder: Path, place: str, agent: str, counts: UploadCounts, observers: Observers
    ) -> None:
        self._folder, self._place, self._agent = folder, place, agent
        self._counts, self._observers = counts, observers
        self._s3: Any = None
        # By a name that stays when a file is renamed.
        self._sent: dict[str, tuple[_File, float]] = {}
        self._waiting: dict[str, _File] = {}
        self._failed: dict[str, _Failure] = {}  # of those that wait
        self._thread = trio.CapacityLimiter(1)

    async def run(self) -> None:
        while True:
            await self._round(is_last=False)
            await trio.sleep(ROUND_SECONDS)

    async def finish(self) -> None:
        """Call once the files are closed."""
        with trio.move_on_after(LAST_SECONDS):
            while not await self._round(is_last=True):
                await trio.sleep(_RETRY_SECONDS)
        if waiting := len(self._waiting):
            text = (
                f"{waiting:,} files were not uploaded; the next agent in {self._folder} sends them"
            )
            self._observers.log(text, "warning")

    async def _round(self, is_last: bool) -> bool:
        """Returns False in an outage."""
        try:
            await on_arrow_thread(self._send_all, is_last, limiter=self._thread)
        except (OSError, ValueError) as error:
            self._counts.failures += 1
            self._s3 = None  # the look-up of its region may have failed too
            text = f"uploads to s3://{self._place} are delayed: {s3_reason(error)}"
            self._observers.warn_once(text)
            return False
        return True

    def _send_all(self, is_last: bool) -> None:
        files, now = dict(self._scan()), time.monotonic()
        for name, file in self._waiting.items():
            if name not in files or (files[name].is_kept and not file.is_kept):
                self._counts.lost_files += 1
                self._observers.warn_once("the quota has taken a file before it was uploaded")
        self._sent = {name: sent for name, sent in self._sent.items() if name in files}
        self._waiting = {name: file for name, file in files.items() if self._is_new(name, file)}
        self._counts.waiting_files = len(self._waiting)
        self._failed = {name: why for name, why in self._failed.items() if name in self._waiting}
        self._s3 = self._s3 or open_s3(self._place)
        for name in sorted(self._waiting, key=self._turn):
            if self._is_due(name, self._waiting[name], now, is_last):
                self._try(name, self._waiting[name])

    def _turn(self, name: str) -> tuple[float, bool]:
        """What has failed goes last, or a file that always times out would hold up the rest.

        Of the others, the small tables go first, which hold the answers.
        """
        return self._failed.get(name, _Failure()).at, "activities" in name

    def _try(self, name: str, file: _File) -> None:
        """Raises only in an outage."""
        try:
            self._send(name, file)
        except (OSError, ValueError) as error:
            self._failed[name] = _Failure(time.monotonic(), is_refusal=not _is_outage(error))
            if _is_outage(error):
                raise
            self._report(file.key, error)

    def _report(self, key: str, error: Exception) -> None:
        self._counts.failures += 1
        is_local = isinstance(error, OSError) and error.filename
        reason = describe(error) if is_local else s3_reason(error)
        text = f"cannot upload {key} to s3://{self._place}: {reason}; the other files go on"
        self._observers.log_once(text, "warning", key=("upload", reason))

    @contextlib.contextmanager
    def _scanning(self, path: Path) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            pass
        except OSError as error:
            self._report(path.relative_to(self._folder).as_posix(), error)

    def _scan(self) -> Iterator[tuple[str, _File]]:
        def described(path: Path, **more: bool) -> _File:
            status, key = path.stat(), path.relative_to(self._folder).as_posix()
            return _File(key, status.st_size, status.st_mtime_ns, **more)

        for table in sorted((self._folder / STORE_FOLDER).glob("[!.]*")):
            files = []
            with self._scanning(table):
                files = files_in(table)
            for file in files:
                with self._scanning(file.path):
                    flags = {"is_kept": file.is_kept, "is_ours": file.id.startswith(self._agent)}
                    yield f"{table.name}/{file.id}", described(file.path, **flags)
        for path in (self._folder / "captures").rglob("*.pt.trace.json.gz"):
            with self._scanning(path):
                # A pipe would never end, and a link could lead to any of the agent's files.
                if stat.S_ISREG(path.lstat().st_mode):
                    yield str(path), described(path)

    def _is_new(self, name: str, file: _File) -> bool:
        """What the bucket has whole is not replaced by less."""
        return name not in self._sent or (self._sent[name][0] != file and not file.is_kept)

    def _is_due(self, name: str, file: _File, now: float, is_last: bool) -> bool:
        failure = self._failed.get(name, _Failure())
        if failure.is_refusal and not is_last and now < failure.at + _REFUSED_SECONDS:
            return False
        if not file.is_ours:  # its agent may be alive, and upload it
            return is_last or time.time_ns() - file.changed_ns > 2e9 * GROWING_SECONDS
        return is_last or name not in self._sent or now > self._sent[name][1] + GROWING_SECONDS

    def _send(self, name: str, file: _File) -> None:
        target, earlier = f"{self._place}/{file.key}", self._sent.get(name)
        if earlier or not self._has_whole(target, file):
            try:
                source = (self._folder / file.key).open("rb")
            except FileNotFoundError:
                return  # it has been renamed or deleted since the scan
            with source, self._s3.open_output_stream(target, compression=None) as copy:
                shutil.copyfileobj(source, copy)
            self._counts.sent_bytes += file.size
        self._sent[name] = file, time.monotonic()
        del self._waiting[name]
        self._counts.waiting_files = len(self._waiting)
        if earlier and earlier[0].key != file.key:
            with contextlib.suppress(OSError):  # a reader takes the later of the two
                self._s3.delete_file(f"{self._place}/{earlier[0].key}")

    def _has_whole(self, target: str, file: _File) -> bool:
        try:
            return bool(self._s3.get_file_info(target).size == file.size)
        except OSError as error:
            if _is_outage(error):
                raise
            return False  # a role may be allowed to write, and not to look


def _is_outage(error: Exception) -> bool:
    return bool(_OUTAGE.search(s3_reason(error)))
