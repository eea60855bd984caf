"""Asks the CUDA driver about its devices, and prints the answer as JSON.

It runs as a process of its own, so that the agent never loads the driver. It makes no context.
"""

import json
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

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


def probe(environment: Mapping[str, str]) -> dict[str, Any]:
    """Returns "driver_version" and "devices" by UUID, or else "error"."""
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
        answer: dict[str, Any] = json.loads(done.stdout)
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        return {"error": describe(error)}
    return answer


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a cuda-python driver call, which returns its status first."""
    if result[0]:
        raise KinestreamError(f"the CUDA driver answered {result[0].name}")
    return result[1] if len(result) > 1 else None


def _ask_driver() -> dict[str, Any]:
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
    return {"driver_version": checked(driver.cuDriverGetVersion()), "devices": devices}


if __name__ == "__main__":
    try:
        print(json.dumps(_ask_driver()))
    except Exception as failure:
        is_absent = "NotFound" in type(failure).__name__
        reason = "libcuda.so.1 was not found" if is_absent else describe(failure).splitlines()[0]
        print(json.dumps({"error": reason}))
