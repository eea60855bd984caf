"""Workers of multiprocessing: their marks, and what is left of their spans when they are ended."""

import pytest

from .test_marks import python_for

WORK = """
    import multiprocessing, os, signal, sys, time
    from concurrent.futures import ProcessPoolExecutor
    def work(number):
        assert not sys.gettrace()
        return number
    def serve(pipe, then):
        for number in range(10):
            work(number)
        then(pipe)
    def rest(pipe):
        pipe.send(signal.getsignal(signal.SIGTERM))
        time.sleep(100)
    def start(then, method="fork"):
        ours, theirs = multiprocessing.Pipe()
        worker = multiprocessing.get_context(method).Process(target=serve, args=(theirs, then))
        worker.start()
        return worker, ours
"""


def is_whole(job, spans):
    assert job.succeeds().traces().names("user_annotation").count("work") == spans
    return "dropped: nothing" in job.stderr and "warning" not in job.stderr.lower()


def is_declared(job):
    return "a process was killed" in job.succeeds().stderr and "cut_off" in job.traces().dropped()


@pytest.mark.parametrize("version", ["3.8", "3.11", "3.14"])
def test_workers_of_every_start_method_are_marked_and_lose_nothing_when_ended(run, version):
    script = """
    if __name__ == "__main__":
        for method in ("fork", "spawn", "forkserver", None):
            with multiprocessing.get_context(method).Pool(2) as pool:
                pool.map(work, range(10))
        for method, end, number in (("spawn", "terminate", 15), ("forkserver", "kill", 9)):
            worker, pipe = start(rest, method)
            assert pipe.recv() == signal.SIG_DFL
            getattr(worker, end)()
            worker.join()
            assert worker.exitcode == -number
        with ProcessPoolExecutor(2) as pool:
            list(pool.map(work, range(10)))
    """
    job = run(WORK + script, "--span", "__main__:work", python=python_for(version))
    assert is_whole(job, 70), job.stderr


def test_the_persistent_workers_of_a_data_loader_lose_nothing_at_exit(run):
    script = """
    import torch
    loader = torch.utils.data.DataLoader(
        range(10), num_workers=2, persistent_workers=True, collate_fn=lambda batch: work(batch)
    )
    list(loader)
    """
    job = run(WORK + script, "--span", "__main__:work")
    assert is_whole(job, 10), job.stderr


def test_a_busy_worker_has_a_span_for_each_call_that_it_finished(run):
    script = """
    calls = multiprocessing.RawValue("q", 10)
    def toil(pipe):
        pipe.send(None)
        while True:
            work(sum(range(3000)))
            calls.value += 1
    worker, pipe = start(toil)
    pipe.recv(), worker.terminate(), worker.join()
    print(calls.value)
    """
    job = run(WORK + script, "--span", "__main__:work").succeeds()
    assert is_whole(job, pytest.approx(int(job.stdout) + 0.5, abs=0.5)), job.stderr


def test_a_worker_that_outlives_sigterm_is_still_recorded(run):
    script = """
    def linger(pipe):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        pipe.send(None)
        signal.sigwait([signal.SIGTERM])
        work(10)
    worker, pipe = start(linger)
    pipe.recv(), worker.terminate(), worker.join()
    """
    job = run(WORK + script, "--span", "__main__:work")
    assert is_whole(job, 11), job.stderr


@pytest.mark.parametrize(
    "ending",
    [
        "pipe.send(None), signal.sigwait([signal.SIGTERM]), work(10)",
        "pass",
        "fail_to_exec()",
    ],
    ids=["after its last word", "at once", "after an exec has failed"],
)
def test_a_worker_that_dies_with_a_span_has_its_loss_declared(run, ending):
    script = f"""
    def fail_to_exec():
        try:
            os.execv("none", ["none"])
        except OSError:
            work(10)
    def die(pipe):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        {ending}
        os.kill(os.getpid(), signal.SIGKILL)
    worker, pipe = start(die)
    if {"sigwait" in ending}:
        pipe.recv(), worker.terminate()
    worker.join()
    """
    assert is_declared(run(WORK + script, "--span", "__main__:work"))


def test_a_stopped_worker_does_not_keep_its_parent_from_killing_it(run):
    script = """
    worker, pipe = start(rest)
    pipe.recv()
    os.kill(worker.pid, signal.SIGSTOP)
    os.waitid(os.P_PID, worker.pid, os.WSTOPPED)
    worker.kill(), worker.join()
    """
    assert is_declared(run(WORK + script, "--span", "__main__:work"))


def test_worker_is_terminated_in_a_job_that_forbids_sockets(run):
    job = run("""
        import multiprocessing, socket, time
        socket.socket = None
        worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(100,))
        worker.start(), worker.terminate(), worker.join()
        print(worker.exitcode)
    """)
    assert job.succeeds().stdout == "-15\n"
