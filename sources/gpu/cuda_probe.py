"""Asks the CUDA driver about its devices, and prints the answer as JSON.

It runs as a process of its own, so that the agent never loads the driver. It makes no context.
"""

import subprocess
import sys
from collections.abc import Mapping
from typing import Any

import msgspec

from ...stream.model.errors import KinestreamError, describe

PROBE_SECONDS = 60
# Kineto's name for each property
_ATTRIBUTES = {
    "computeMajor": "COMPUTE_CAPABILITY_MAJOR",
    "computeMinor": "COMPUTE_CAPABILITY_MINOR",
    "maxThreadsPerBlock": "MAX_THREADS_PER_BLOCK",
    "maxThreadsPerMultiprocessor": "MAX_THREADS_PER_MULTIPROCESSOR",
    "regsPerBlock": "MAX_REGISTERS_PER_BLOCK",
    "regsPerMultiprocessor": "MAX_REGISTERS_PER_MULTIPROCESSOR",
    "warpSize": "WARP_SIZE",
    "sharedMemPerBlock": "MAX_SHARED_MEMORY_PER_BLOCK",
    "sharedMemPerBlockOptin": "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
    "sharedMemPerMultiprocessor": "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR",
    "numSms": "MULTIPROCESSOR_COUNT",
}


class Driver(msgspec.Struct):
    version: int = 0
    devices: dict[str, dict[str, int | str]] = {}  # the properties of each, by UUID
    error: str = ""  # why it could not be asked


def probe(environment: Mapping[str, str]) -> Driver:
    command = [sys.executable, "-P", "-m", __name__]
    try:
        done = subprocess.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=PROBE_SECONDS,
            check=True,
        )
        return msgspec.json.decode(done.stdout, type=Driver)
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        return Driver(error=describe(error))


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a cuda-python driver call, which returns its status first."""
    if result[0]:
        raise KinestreamError(f"the CUDA driver answered {result[0].name}")
    return result[1] if len(result) > 1 else None


def _ask_driver() -> Driver:
    from cuda.bindings import driver

    checked(driver.cuInit(0))
    devices = {}
    for ordinal in range(checked(driver.cuDeviceGetCount())):
        device = checked(driver.cuDeviceGet(ordinal))
        name = checked(driver.cuDeviceGetName(256, device)).partition(b"\0")[0]
        properties = {
            "name": name.decode(errors="replace"),
            "totalGlobalMem": checked(driver.cuDeviceTotalMem(device)),
        }
        for key, attribute in _ATTRIBUTES.items():
            number = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{attribute}")
            properties[key] = checked(driver.cuDeviceGetAttribute(number, device))
        devices[checked(driver.cuDeviceGetUuid(device)).bytes.hex()] = properties
    return Driver(checked(driver.cuDriverGetVersion()), devices)


if __name__ == "__main__":
    try:
        answer = _ask_driver()
    except Exception as failure:
        is_absent = "NotFound" in type(failure).__name__
        reason = "libcuda.so.1 was not found" if is_absent else describe(failure).splitlines()[0]
        answer = Driver(error=reason)
    sys.stdout.buffer.write(msgspec.json.encode(answer))
