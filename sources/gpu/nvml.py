"""Readings from NVML, which needs no CUDA context.

It is called through NVIDIA's ctypes binding, since the versions of cuda-bindings that PyTorch pins
have none.
"""

import contextlib
import uuid
import warnings
from collections.abc import Callable
from typing import Any

_SM_CLOCK = 1
_THROTTLES = {
    "power cap": 0x4,
    "hardware slowdown": 0x8,
    "thermal": 0x20 | 0x40,
    "power brake": 0x80,
}


class Nvml:
    """Raises whatever the binding raises if the library is absent. Every call may block."""

    def __init__(self) -> None:
        import pynvml as nvml

        # An older driver has only the older functions.
        warnings.filterwarnings("ignore", r"Call to deprecated function nvml", DeprecationWarning)
        nvml.nvmlInit()
        self._nvml = nvml
        self.counters: dict[str, Callable[[Any], dict[str, float]]] = {
            "GPU utilisation": self._utilisation,
            "GPU memory": self._memory,
            "GPU power": lambda gpu: {"watts": nvml.nvmlDeviceGetPowerUsage(gpu) / 1000},
            "GPU temperature": self._temperature,
            "GPU throttling": self._throttling,
            "GPU clock": self._clock,
        }

    def read(self, device_uuid: str) -> dict[str, dict[str, float]]:
        """Each counter that this device supports. By UUID, since NVML numbers GPUs its own way."""
        readings = {}
        for prefix in ("GPU", "MIG"):
            with contextlib.suppress(self._nvml.NVMLError):
                gpu = self._nvml.nvmlDeviceGetHandleByUUID(f"{prefix}-{uuid.UUID(device_uuid)}")
                for name, read in self.counters.items():
                    with contextlib.suppress(self._nvml.NVMLError):
                        readings[name] = read(gpu)
                break
        return readings

    def users(self) -> dict[str, set[int]]:
        """The pids that use each GPU, by its UUID. They are those of the host's namespace."""
        nvml, found = self._nvml, {}
        for index in range(nvml.nvmlDeviceGetCount()):
            with contextlib.suppress(nvml.NVMLError):
                gpu, pids = nvml.nvmlDeviceGetHandleByIndex(index), set[int]()
                found[nvml.nvmlDeviceGetUUID(gpu).partition("-")[2].replace("-", "")] = pids
                pids.update(user.pid for user in nvml.nvmlDeviceGetComputeRunningProcesses(gpu))
        return found

    def _either(self, newer: str, older: str, *arguments: object) -> Any:
        try:
            return getattr(self._nvml, newer)(*arguments)
        except (AttributeError, self._nvml.NVMLError_FunctionNotFound):
            return getattr(self._nvml, older)(*arguments)

    def _utilisation(self, gpu: Any) -> dict[str, float]:
        rates = self._nvml.nvmlDeviceGetUtilizationRates(gpu)
        return {"compute %": rates.gpu, "memory %": rates.memory}

    def _memory(self, gpu: Any) -> dict[str, float]:
        memory = self._nvml.nvmlDeviceGetMemoryInfo(gpu, self._nvml.nvmlMemory_v2)
        return {"used bytes": memory.used, "total bytes": memory.total}

    def _temperature(self, gpu: Any) -> dict[str, float]:
        names = "nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature"
        return {"celsius": self._either(*names, gpu, 0)}

    def _clock(self, gpu: Any) -> dict[str, float]:
        now, most = self._nvml.nvmlDeviceGetClockInfo, self._nvml.nvmlDeviceGetMaxClockInfo
        return {"MHz": now(gpu, _SM_CLOCK), "max MHz": most(gpu, _SM_CLOCK)}

    def _throttling(self, gpu: Any) -> dict[str, float]:
        names = "Event", "Throttle"
        newer, older = (f"nvmlDeviceGetCurrentClocks{name}Reasons" for name in names)
        reasons = self._either(newer, older, gpu)
        return {name: int(bool(reasons & bits)) for name, bits in _THROTTLES.items()}
