"""What an agent needs from the machine, claimed before anything starts so that it fails early."""

import contextlib
import errno
import importlib.util
import os
import shlex
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ...stream.config.ranks import rank_in
from ...stream.config.settings import DEFAULT_PORT, Config, url_file_of
from ...stream.config.values import Address
from ...stream.model.errors import KinestreamError, describe
from .frozen import is_frozen

_BACKLOG = 1 << 16  # or net.core.somaxconn. Short processes wait there until the agent is up
_NATS_PACKAGE = "nats-py[nkeys]>=2.17"  # as in pyproject.toml
_LONGEST_SOCKET_FOLDER = 60  # a Unix socket's whole path must fit in 107 bytes


def check_trace_dir(folder: Path, what: str = "traces") -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder):
            pass
    except OSError as error:
        reason = "it is not a folder" if isinstance(error, FileExistsError) else describe(error)
        raise KinestreamError(f"cannot write {what} in {folder}: {reason}") from None


def _listen(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    with contextlib.ExitStack() as on_failure:
        listener = on_failure.enter_context(socket.socket(family))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen(_BACKLOG)
        on_failure.pop_all()
    return listener


def open_port(address: Address | None) -> socket.socket:
    wanted = address or Address("127.0.0.1", DEFAULT_PORT)
    try:
        return _listen(wanted)
    except (OSError, TypeError) as error:  # TypeError is for a name that cannot be encoded
        # Ranks that are started one by one share their options, and only one can have the port.
        is_one_of_many = (found := rank_in(os.environ)) and (found[2] or 0) > 1
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            if address is None or is_one_of_many:
                return _listen(Address(wanted.host, 0))
        raise KinestreamError(
            f"cannot listen on {wanted.host}:{wanted.port}: {describe(error)}"
        ) from None


def with_usable_folders(config: Config) -> Config:
    """Refuses a folder that the user has named and we cannot write. Goes on without the default."""
    if not config.no_trace and is_frozen(config.trace_dir):
        warning = f"{config.trace_dir} does not answer; files are written once it does"
        return replace(config, warnings=(*config.warnings, warning))
    if config.request.has_window and (config.request.log_file or config.is_trace_dir_named):
        check_trace_dir(config.capture_dir)
    try:
        if not config.no_trace:
            check_trace_dir(config.trace_dir)
    except KinestreamError as error:
        if config.is_trace_dir_named:
            raise
        warning = f"{error}; going on without trace files. Name another folder with --trace-dir"
        return replace(config, no_trace=True, warnings=(*config.warnings, warning))
    return config


def prepare(config: Config) -> socket.socket:
    """Check the options that depend on the machine, and return the listening port."""
    if config.request.has_window:
        config.request.lateness_s(time.time_ns())
    if config.targets_dir:
        check_trace_dir(config.targets_dir, "Prometheus's targets")
    if config.publish or config.subscribe:
        _check_nats(config)
    return open_port(config.listen)


def _check_nats(config: Config) -> None:
    if not importlib.util.find_spec("nats"):
        # Never by our own name, which on PyPI is not ours.
        raise KinestreamError(
            f"NATS needs one more package: {shlex.quote(sys.executable)} -m pip install "
            f"'{_NATS_PACKAGE}', or with pipx: pipx inject kinestream '{_NATS_PACKAGE}'"
        )
    files = config.nats_creds, config.nats_ca, config.nats_cert, config.nats_key
    for path in filter(None, files):
        try:
            path.open("rb").close()
        except OSError as error:
            raise KinestreamError(f"cannot read {path}: {describe(error)}") from None


def default_socket() -> Path:
    if folder := os.environ.get("XDG_RUNTIME_DIR"):
        return Path(folder, "kinestream.sock")
    return Path.home() / ".kinestream.sock"


@contextlib.contextmanager
def open_job_socket(path: Path, mode: int = 0o777) -> Iterator[socket.socket]:
    """Who may join is up to the umask and the folder, as for any file."""
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            os.fchmod(listener.fileno(), mode)  # which the file has from its first moment
            if path.is_socket():
                with socket.socket(socket.AF_UNIX) as probe:
                    probe.settimeout(1)
                    if probe.connect_ex(str(path)) != errno.ECONNREFUSED:
                        raise KinestreamError(f"cannot serve {path}: another agent does")
                path.unlink()  # a killed agent has left it
            elif os.path.lexists(path):
                raise KinestreamError(f"cannot serve {path}: it exists, and is not a socket")
            path.parent.mkdir(parents=True, exist_ok=True)
            listener.bind(str(path.absolute()))
            listener.listen(_BACKLOG)
        except OSError as error:
            raise KinestreamError(f"cannot serve {path}: {describe(error)}") from None
        ours = path.stat()
        try:
            yield listener
        finally:
            with contextlib.suppress(OSError):
                if os.path.samestat(path.stat(), ours):  # the next agent may have started already
                    path.unlink()


@contextlib.contextmanager
def control_beside(path: Path, url: str) -> Iterator[socket.socket | None]:
    """The owner's socket and the URL, beside the jobs' socket. Our /tmp may be hidden from them."""
    with contextlib.ExitStack() as stack:
        control = None
        with contextlib.suppress(KinestreamError):  # as when the longer name is too long
            control = stack.enter_context(open_job_socket(Path(f"{path}.control"), 0o600))
        with contextlib.suppress(OSError):
            (file := url_file_of(path)).unlink(missing_ok=True)
            with file.open("x") as opened:
                opened.write(url)
            stack.callback(file.unlink, missing_ok=True)
        yield control


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if host in ("0.0.0.0", "::"):
        host = socket.gethostname()
    return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"


def announcement(listener: socket.socket, config: Config) -> str:
    # Never the token itself: a job's stderr often ends up in a shared log.
    return f"live timeline at {url_of(listener)}" + " (it asks for the token)" * bool(config.token)


class PrivateSockets:
    """Unix sockets in a folder that only this user can enter."""

    def __init__(self, descriptors: Sequence[int] = ()) -> None:
        """Make new ones, or take over the `descriptors` of another process's."""
        if descriptors:
            self.collectors, self.control = (socket.socket(fileno=fd) for fd in descriptors)
            self._folder = Path(self.control.getsockname()).parent
        else:
            parent = tempfile.gettempdir()
            short = parent if len(os.fsencode(parent)) <= _LONGEST_SOCKET_FOLDER else "/tmp"
            self._folder = Path(tempfile.mkdtemp(prefix="kinestream-", dir=short))
            self.collectors, self.control = self.listen("collectors"), self.listen("control")
        self.pause_marker = self._folder / "paused"  # for an agent that replaces a dead one
        self.checkpoint = self._folder / "checkpoint"  # likewise
        self.progress_marker = self._folder / "progress"  # touched while activities come
        self.descriptors = self.collectors.fileno(), self.control.fileno()

    def listen(self, name: str) -> socket.socket:
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(self._folder / name))
        listener.listen(_BACKLOG)
        return listener

    def share_with(self, uid: int, *listeners: socket.socket) -> None:
        """Let a job of another user connect to these, when we are root."""
        if uid != os.geteuid():
            for listener in (self.control, *listeners):
                os.chmod(listener.getsockname(), 0o600)
            for listener in listeners:
                os.chown(listener.getsockname(), uid, -1)
            self._folder.chmod(0o711)

    def close(self) -> None:
        self.collectors.close()
        self.control.close()
        shutil.rmtree(self._folder, ignore_errors=True)
