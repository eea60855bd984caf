"""A job finds its imports, its folder and its warnings as they would be without us."""

import json
import os
import sys

import pytest

from tests.support import KINESTREAM, newest_python, require

USES = """
    show='import json, sys; print(json.dumps(sys.path))'
    "$0" -c "$show"
    PYTHONPATH=$PYTHONPATH:/opt/x "$0" -c "$show"
    PYTHONPATH=/opt/x:$PYTHONPATH "$0" -c "$show"
    PYTHONPATH=/opt/x:.:$PYTHONPATH:/opt/y "$0" -c "$show"
    PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}/opt/x "$0" -c "$show"
    PYTHONPATH=/opt/x${PYTHONPATH:+:$PYTHONPATH} "$0" -c "$show"
"""


@pytest.mark.parametrize("setting", [["PYTHONPATH=:"], ["PYTHONPATH=/a"], ["PYTHONPATH=/a:"]])
def test_import_path_is_unchanged_however_a_script_adds_to_it(start, setting):
    job, run = ["sh", "-c", USES, sys.executable], [KINESTREAM, "run", "--no-trace", "--"]
    alone, profiled, twice = (start("env", *setting, *run * times, *job) for times in range(3))
    assert alone.succeeds().stdout == profiled.succeeds().stdout == twice.succeeds().stdout


@pytest.mark.parametrize("setting", [["-u", "PYTHONPATH"], ["PYTHONPATH="]])
def test_a_current_folder_that_may_not_be_meant_goes_last(start, tmp_path, setting):
    job, run = ["sh", "-c", USES, sys.executable], [KINESTREAM, "run", "--no-trace", "--"]
    commands = [start("env", *setting, *run * times, *job) for times in range(3)]
    alone, profiled, twice = (
        [*map(json.loads, command.succeeds().stdout.splitlines())] for command in commands
    )
    folder = str(tmp_path)
    expected = [[*(entry for entry in path if entry != folder), folder] for path in alone]
    expected[0], expected[3] = alone[0], alone[3]  # one adds nothing, and one names the folder
    assert profiled == twice == expected


def test_a_module_in_the_current_folder_hides_none_of_pythons(start, tmp_path):
    (tmp_path / "json.py").write_text("raise SystemExit('the wrong json')")
    (tmp_path / "mine.py").touch()
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/job.py").write_text("import json, sys; __import__(sys.argv[1])")
    script = """
        PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}/x "$0" bin/job.py os &&
        PYTHONPATH=/x${PYTHONPATH:+:$PYTHONPATH} "$0" bin/job.py os &&
        PYTHONPATH=$PYTHONPATH:/x "$0" bin/job.py mine
    """
    job = "sh", "-c", script, sys.executable
    start("env", "-u", "PYTHONPATH", KINESTREAM, "run", "--no-trace", "--", *job).succeeds()


@pytest.fixture
def behind_its_own_sitecustomize(start, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "sitecustomize.py").write_text("MINE = 'ran'")
    shell = "sh", "-c", 'PYTHONPATH=mine:$PYTHONPATH exec "$@"', "-"
    return lambda *job: start(KINESTREAM, "run", "--", *shell, *job, PYTHONPATH="")


def test_job_with_its_own_sitecustomize_first_has_ops(behind_its_own_sitecustomize):
    script = "import sitecustomize, torch; print(sitecustomize.MINE); torch.ones(1)"
    job = behind_its_own_sitecustomize(sys.executable, "-c", script).succeeds()
    assert job.stdout == "ran\n" and "aten::ones" in job.traces().names("cpu_op")


def test_outside_a_virtual_environment_it_is_hooked_from_the_start(behind_its_own_sitecustomize):
    script = "import sys; print('_kinestream_job' in sys.modules, sys.path[-1])"
    job = behind_its_own_sitecustomize(os.path.realpath(sys.executable), "-c", script).succeeds()
    assert job.stdout == f"True {job.folder.parent}\n"
    assert "Put your folders after it" in job.stderr


def test_unwritable_current_folder_costs_only_the_files(start):
    script = "import kinestream; kinestream.mark('x'); print('ran')"
    job = start("env", "-C", "/proc", KINESTREAM, "run", "--", sys.executable, "-c", script)
    assert job.succeeds().stdout == "ran\n" and "1 instant" in job.stderr
    assert "going on without trace files" in job.stderr
    named = "--trace-dir", "kinestream-traces"
    refused = start("env", "-C", "/proc", KINESTREAM, "run", *named, "--", "echo").finish()
    assert (refused.status, refused.stdout) == (1, "")


def test_fork_warns_of_the_jobs_own_threads_and_not_of_ours(simulate):
    script = """
        import os, threading
        def fork(name):
            print(name, file=__import__("sys").stderr, flush=True)
            os.waitpid(os.fork() or os._exit(0), 0)
        __import__("_kinestream_job").collector()
        fork("alone")
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        fork("with a thread")
    """
    python = require(newest_python(), "Python 3.12 or later")
    said = simulate(script, "--no-trace", python=python, init=False).succeeds().stderr
    assert said.count("is multi-threaded") == 1
    assert said.index("with a thread") < said.index("is multi-threaded")


def test_collector_that_does_not_load_says_so_in_one_write(run):
    """Ranks share one stderr, and torchrun makes it unbuffered, so pieces of lines would mix."""
    script = """
        import os, socket, subprocess, sys
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)  # a message for each write
        rank = sys.executable, "-u", "-c", "import kinestream; kinestream.mark('m')"
        env = os.environ | {"KINESTREAM_COLLECTOR": "/no/collector.so"}
        subprocess.run(rank, stderr=theirs, env=env, check=True)
        sys.stdout.buffer.write(ours.recv(1000))
    """
    said = run(script, "--no-trace").succeeds().stdout
    assert said.startswith("kinestream: this process is not profiled: /no/collector.so")
    assert said.endswith("\n")
