"""`kinestream.profile()`: an agent started from inside a script or a notebook."""

import atexit
import contextlib
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from ...sources.collector import job
from ...sources.collector.injection import job_variables, without_injection
from ...sources.collector.job.spans import connect
from ...stream.config.options import resolve_keywords
from ...stream.config.settings import ONE_BLAS_THREAD
from ...stream.config.trace_ids import TraceIds
from ...stream.model.errors import KinestreamError
from ...stream.runtime.observers import say
from ..agent.endpoints import PrivateSockets, announcement, prepare, url_of, with_usable_folders
from ..agent.frozen import has_exited
from .agent_process import POLL_SECONDS, TOO_LATE, Drain

if TYPE_CHECKING:
    from ..report.python_api import Report

_BOOT = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); from {0} import main; main()"
)


class Profile(TraceIds):
    """Profile this process, and those that it starts, until the block ends or `stop` is called.

    Takes the options of `kinestream run` as keywords, such as `trace_dir="traces"`. Under
    `kinestream run`, or inside another profile, it leaves the work to that agent.
    """

    def __init__(self, **options: Any) -> None:
        self._config = resolve_keywords(options)
        super().__init__(self._config.trace_id, self._config.group_trace_id)
        self.url: str | None = None
        self._stack = contextlib.ExitStack()
        self._pid, self._has_started = os.getpid(), False

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self._has_failed = isinstance(error, Exception)
        self.stop()

    def start(self) -> Self:
        if os.environ.get("KINESTREAM_AGENT_SOCKET"):
            say("this process is profiled already, so profile() starts no agent")
            return self
        self._has_failed, self._pid = False, os.getpid()
        self._config, self._has_started = with_usable_folders(self._config), True
        self._folder = self._config.trace_dir.absolute()
        with contextlib.ExitStack() as stack:
            sockets = stack.enter_context(contextlib.closing(PrivateSockets()))
            with prepare(self._config) as port:
                agent = self._start_agent(port, sockets)
                stack.callback(self._stop_agent, agent, sockets.progress_marker)
                self.url = url_of(port)
                say(announcement(port, self._config))
            stack.callback(connect)
            stack.callback(_restore, self._inject(sockets.collectors.getsockname()))
            stack.callback(_stop_collecting)
            job.install()
            connect()
            atexit.register(self.stop)
            self._stack = stack.pop_all()
        return self

    def stop(self) -> None:
        """Wait until every file is finished."""
        if self._pid == os.getpid():  # a forked worker inherits the block, but not the agent
            atexit.unregister(self.stop)
            self._stack.close()
            self.url = None

    def report(self, *, top: int = 10, **selection: Any) -> "Report":
        """As `kinestream.report`, for this profile. While it runs, the last 5 s are missing."""
        from ..report.python_api import report

        if self._config.no_trace or not self._has_started:
            raise KinestreamError("this profile has written no files to report on")
        return report(self._folder, top=top, **{"run": self.trace_id} | selection)

    def pause(self) -> None:
        self._command(type="pause")

    def resume(self) -> None:
        self._command(type="resume")

    def _set(self, name: str, value: str) -> None:
        super()._set(name, value)
        self._command(type="set_ids", **{name: value})

    def _command(self, **fields: object) -> None:
        if self.url:
            from ..client.remote import command

            with command(self.url, self._config.token, **fields):
                pass

    def _start_agent(self, port: Any, sockets: PrivateSockets) -> subprocess.Popen[bytes]:
        agent = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOT.format("kinestream.tools.agent.job_agent")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=without_injection(os.environ) | ONE_BLAS_THREAD,
            pass_fds=[port.fileno(), *sockets.descriptors],
            start_new_session=True,
        )
        assert agent.stdin and agent.stdout
        orders = self._config, port.fileno(), sockets.descriptors, self.ids(), os.getpid()
        agent.stdin.write(pickle.dumps(sys.path) + pickle.dumps(orders))
        agent.stdin.flush()
        with agent.stdout:
            if (answer := agent.stdout.readline().decode(errors="replace").strip()) != "ready":
                agent.stdin.close()
                agent.wait()
                raise KinestreamError(answer or "the agent did not start")
        return agent

    def _stop_agent(self, agent: subprocess.Popen[bytes], progress_marker: Path) -> None:
        assert agent.stdin
        with contextlib.suppress(OSError), agent.stdin:
            agent.stdin.write(b"%d 0" % self._has_failed)
        agent.send_signal(signal.SIGCONT)
        drain = Drain(progress_marker, self._config.linger)
        try:
            while not (_has_ended(agent, POLL_SECONDS) or has_exited(agent.pid)):
                if drain.is_overdue():
                    say(TOO_LATE)
                    agent.kill()
                    break
            _has_ended(agent, 1)  # which reaps it, unless it is stuck
        except KeyboardInterrupt:
            agent.terminate()
            raise

    def _inject(self, socket_path: str) -> dict[str, str | None]:
        variables = job_variables(os.environ, socket_path, self._config.first_mask, say)
        variables |= self._config.for_the_job(self.url)
        before = {name: os.environ.get(name) for name in variables}
        os.environ.update(variables)
        return before


def _has_ended(process: subprocess.Popen[bytes], patience_s: float) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(patience_s)
    return process.returncode is not None


def _restore(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _stop_collecting() -> None:
    # As torch.profiler does, so that the block's last kernels are in it.
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        with contextlib.suppress(RuntimeError):
            torch.cuda.synchronize()
    if collector := job.collector():
        collector.ks_stop()
