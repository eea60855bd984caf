"""Every released name is still there. Adding one is free."""

import sys
from pathlib import Path

import pytest
from kinestream.stream.config.options import resolve

from tests.support import JOBS, eventually

from . import surface

FILES = Path(__file__).with_name("files")
RELEASED = (FILES / "surface.txt").read_text().splitlines()
# A value for each option, which is also an attribute of a plug-in's `session.config`.
OPTIONS = {
    **dict.fromkeys(("roll_seconds", "roll_mb", "keep_mb", "history_mb", "linger"), "7"),
    **dict.fromkeys(("hang_seconds", "slow_step_factor", "publish_buffer_mb"), "7"),
    **dict.fromkeys(("no_trace", "no_external_correlation", "record_shapes"), "true"),
    **dict.fromkeys(("token", "trace_id", "group_trace_id", "job", "allow_host"), "a"),
    **dict.fromkeys(("trace_dir", "nats_creds", "nats_ca", "nats_cert", "nats_key"), "a"),
    **dict.fromkeys(("sink", "source", "observer"), "a:b"),
    "listen": "127.0.0.1:7",
    "allow_origin": "https://a",
    "activities": "kernel",
    "max_series": "7000",
    **dict.fromkeys(("store_mb", "reserve_mb", "budget", "stack_hz"), "7"),
    **dict.fromkeys(("span", "step"), "a:b"),
    "paused": "true",
    "targets_dir": "a",
    "files": "store",
}
HOST = {"publish": "nats://a", "publish_summaries": "true"}
HUB = {"subscribe": "nats://a", "subject": "kinestream.a.*"}
UPLOAD = {"upload": "s3://bucket/a"}
KINETO_KEYS = """
    ACTIVITIES_DURATION_SECS=1 ACTIVITIES_DURATION_MSECS=1 ACTIVITIES_ITERATIONS=1
    ACTIVITIES_WARMUP_PERIOD_SECS=1 PROFILE_START_TIME=2000000000000 PROFILE_START_ITERATION=1
    ACTIVITIES_LOG_FILE=a.json REQUEST_TRACE_ID=a REQUEST_GROUP_TRACE_ID=a ACTIVITY_TYPES=kernel
    PROFILE_REPORT_INPUT_SHAPES=true ACTIVITIES_DISABLE_EXTERNAL_CORRELATION=true
    ACTIVITIES_MAX_GPU_BUFFER_SIZE_MB=1
"""


def assert_kept(names, *sorts):
    released = {line for line in RELEASED if line.split()[0] in sorts}
    assert released and released - set(names) == set()


def test_commands_and_flags():
    assert_kept(surface.commands(), "command")


def test_python_names_and_the_order_of_their_arguments():
    assert_kept(surface.python_api(), "python")


def test_keys_of_report_and_diff():
    assert_kept(surface.documents(FILES / "window", FILES / "store"), "json")


def test_routes_messages_store_columns_and_metrics_with_their_labels(kinestream, with_driver):
    ranks = sys.executable, JOBS / "two_ranks.py"
    job = kinestream("run", "--", *ranks, PYTHONPATH=JOBS, CUDA_VISIBLE_DEVICES=1, **with_driver)
    viewer = job.viewer()
    job.tell()
    names = [*surface.metrics(job), *surface.routes(job), *surface.view_messages(job)]
    job.succeeds()
    names += surface.stream_messages(viewer.until_end().messages)
    names += surface.store_columns(job.folder / "store")
    assert_kept(names, "metric", "route", "/view", "/ws", "store")


@pytest.mark.parametrize("values", [OPTIONS | HOST, HUB, UPLOAD])
def test_options_are_read_from_the_environment_and_from_a_file(monkeypatch, tmp_path, values):
    default = resolve({})
    (tmp_path / "a.conf").write_text("".join(f"{key}={text}\n" for key, text in values.items()))
    monkeypatch.setenv("KINESTREAM_CONFIG", str(tmp_path / "a.conf"))
    from_file = resolve({})
    monkeypatch.delenv("KINESTREAM_CONFIG")
    for name, text in values.items():
        monkeypatch.setenv(f"KINESTREAM_{name.upper()}", text)
    assert resolve({}) == from_file
    assert [name for name in values if getattr(from_file, name) == getattr(default, name)] == []


@pytest.mark.parametrize("line", KINETO_KEYS.split())
def test_kinetos_keys(tmp_path, line):
    (tmp_path / "a.conf").write_text(line)
    config = resolve({"config": str(tmp_path / "a.conf")})
    assert not config.warnings and config.request != resolve({}).request


def test_variables_that_name_a_socket_an_agent_a_library_or_the_cache(kinestream, tmp_path):
    agent = kinestream("serve", "--no-trace", KINESTREAM_SOCKET="socket", KINESTREAM_TOKEN="t")
    eventually((tmp_path / "socket").exists)
    job = kinestream("run", "--", "true", KINESTREAM_ATTACH="socket").succeeds()
    assert "http://" not in job.stderr
    kinestream("pause", KINESTREAM_URL=agent.url, KINESTREAM_TOKEN="t").succeeds()
    doctor = kinestream(
        *("doctor", "--python", "true"),
        KINESTREAM_LIBCUPTI=tmp_path / "socket",
        KINESTREAM_CACHE_DIR=tmp_path / "cache",
    ).finish()
    assert all(str(tmp_path / name) in doctor.stdout for name in ("socket", "cache"))
