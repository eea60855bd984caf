"""`make fuzz`: every parser's property tests, with random examples, under caps on memory and time.

Usage: python -m tests.fuzz [MINUTES]. Add each find to its test as an `@example`.
"""

import resource
import subprocess
import sys
import time

MEMORY_BYTES = 2 << 30
TESTS = (
    "tests/test_wire.py::test_damaged_frame_is_refused_or_gives_sound_activities",
    "tests/test_timeline.py::test_a_request_is_read_or_refused_with_a_reason",
    "tests/test_config.py::test_any_file_is_read_or_refused_by_line",
    "tests/test_config.py::test_any_command_is_typed_or_refused",
    "tests/test_reader.py::test_any_events_give_a_valid_trace_or_a_refusal",
    "tests/test_reader.py::test_scanner_agrees_with_json_whatever_the_chunk_size",
    "tests/test_parcels.py::test_a_damaged_message_is_counted_or_harms_no_sink",
    "tests/test_parcels.py::test_a_brokers_url_is_read_or_refused_and_never_prints_its_secret",
    "tests/test_parsers.py",
)

resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
deadline = time.monotonic() + 60 * float(sys.argv[1] if sys.argv[1:] else 5)
command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--hypothesis-profile=fuzz", *TESTS]
while not (status := subprocess.run(command).returncode) and time.monotonic() < deadline:
    pass
sys.exit(status)
