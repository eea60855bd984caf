"""The GPU kit runs here on the simulated GPU, so that it works when a physical one is at hand."""

import shutil
import tarfile

import pytest

from tests import standin
from tests.support import ROOT, require


@pytest.mark.timeout(500)
def test_the_kit_runs_every_check_with_no_network_and_packs_its_results(
    start, cuda_build, tmp_path
):
    version = standin.cuda_packages().parent.name.removeprefix("python")
    archive = ROOT / f"dist/gpu-kit-py{version}.tar.gz"
    require(archive.exists(), "the GPU kit; run `make test-cuda`")
    start("tar", "xf", archive).succeeds()
    # A check that cannot pass must hide no other.
    with open(tmp_path / "gpu-kit/tests/gpu/test_gpu.py", "a") as checks:
        checks.write("\n\ndef test_planted_crash():\n    os.abort()\n")
    kit = start(cuda_build.python, "gpu-kit/run.py", CI="", PIP_NO_INDEX=1).finish()

    with tarfile.open(tmp_path / "gpu-results.tar.gz") as packed:
        files = {
            one.name.partition("/")[2]: packed.extractfile(one).read()
            for one in packed
            if one.isfile()
        }
    lines = map(str.split, files["summary.txt"].decode().splitlines())
    verdicts = {words[-1]: words[0] for words in lines}
    assert kit.status == 1 and verdicts.pop("planted_crash") == "FAILED", kit.stderr
    if not shutil.which("nvcc"):
        assert verdicts.pop("plain_cuda_c_program") == "skipped"
    failed = [name for name, verdict in verdicts.items() if verdict != "passed"]
    assert not failed, b"".join(files.get(f"{name}.log", b"") for name in failed).decode()
    assert len(verdicts) + 1 + (not shutil.which("nvcc")) == files["list.log"].count(b"::") > 12
    assert (
        b"Simulated GPU" in files["machine.log"]
        and b"--budget 1" in files["slowdown_is_measured.log"]
    )
    assert b"(simulated)" in files["test_raw_buffers_are_recorded/version.txt"]
    assert files["test_raw_buffers_are_recorded/000.bin"]
    assert (tmp_path / "gpu-results.tar.gz").stat().st_size < 10**6
