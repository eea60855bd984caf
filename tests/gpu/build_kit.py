"""Builds the GPU kit's archive. Usage: PYTHON_VERSION WHEEL FOLDER"""

import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
MOST_BYTES = 60 * 10**6
PLATFORMS = [
    f"{tag}_{platform.machine()}"
    for tag in ("manylinux2014", *(f"manylinux_2_{minor}" for minor in range(5, 29)))
]


def fill(kit, version, wheel):
    wanted = "--only-binary=:all:", "--python-version", version
    wanted += tuple(f"--platform={tag}" for tag in PLATFORMS)
    download = sys.executable, "-m", "pip", "download", "--quiet", "--dest", kit / "wheels"
    subprocess.run([*download, *wanted, wheel, "pip", "pytest", "pytest-timeout"], check=True)
    next(kit.glob("wheels/pyarrow-*")).unlink()  # it alone would take most of the room

    unwanted = shutil.ignore_patterns("__pycache__", "*_kit.py")
    shutil.copytree(HERE, kit / "tests/gpu", ignore=unwanted)
    for name in ("__init__.py", "support.py"):
        shutil.copy(HERE.parent / name, kit / "tests")
    shutil.copy(HERE.parent / "processes.py", kit / "tests/conftest.py")
    shutil.copy(HERE / "run_kit.py", kit / "run.py")
    (kit / "pytest.ini").write_text("[pytest]\nmarkers = gpu\n")


def main(version, wheel, folder):
    archive = Path(folder, f"gpu-kit-py{version}.tar.gz")
    with tempfile.TemporaryDirectory() as kit:
        fill(Path(kit), version, wheel)
        with tarfile.open(archive, "w:gz", compresslevel=1) as packed:
            for path in sorted(Path(kit).iterdir()):
                packed.add(path, f"gpu-kit/{path.name}")
    size = archive.stat().st_size
    print(f"{archive}: {size / 1e6:.1f} MB")
    if size >= MOST_BYTES:
        sys.exit(f"the kit must be under {MOST_BYTES // 10**6} MB")
    print(f"On the GPU's machine: tar xf {archive.name} && python{version} gpu-kit/run.py")


if __name__ == "__main__":
    main(*sys.argv[1:])
