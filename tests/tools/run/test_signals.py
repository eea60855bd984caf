"""Every signal reaches the job, and `run` stops and goes on with it."""

import os
import signal

from kinestream.sources.collector.procfs import stat_fields

from tests.support import eventually

SENT = [signal.SIGPWR, signal.SIGRTMIN + 3, signal.SIGWINCH, signal.SIGVTALRM, signal.SIGPIPE]


def is_stopped(pid):
    return stat_fields(pid)[0] == b"T"


def test_unusual_signals_are_passed_on_once_and_a_stop_stops_both(run):
    script = f"""
        import os, signal
        awaited = {{*{list(map(int, SENT))}, signal.SIGUSR1}}
        signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
        print(os.getpid(), flush=True)
        while (number := signal.sigwait(awaited)) != signal.SIGUSR1:
            print(int(number), flush=True)
    """
    job = run(script, "--no-trace")
    job_pid, run_pid = int(job.line()), job.process.pid
    for send in (os.kill, os.killpg):
        for number in SENT:
            send(run_pid, number)
            assert int(job.line()) == number
        send(run_pid, signal.SIGTSTP)
        eventually(lambda: is_stopped(job_pid) and is_stopped(run_pid))
        send(run_pid, signal.SIGCONT)
        eventually(lambda: not is_stopped(job_pid) and not is_stopped(run_pid))
    os.kill(run_pid, signal.SIGUSR1)
    assert job.succeeds().stdout == ""


def test_run_does_not_stop_if_the_job_handles_the_request(run):
    script = """
        import signal
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTSTP})
        print(flush=True)
        signal.sigwait({signal.SIGTSTP})
        raise SystemExit(4)
    """
    job = run(script, "--no-trace")
    job.line()
    job.process.send_signal(signal.SIGTSTP)
    assert job.finish().status == 4
