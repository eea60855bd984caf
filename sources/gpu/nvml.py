"""Readings from NVML, which needs no CUDA context."""

import contextlib
import uuid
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
    """Raises whatever cuda-python raises if the library is absent. Every call may block."""

    def __init__(self) -> None:
        from cuda.bindings import nvml

        nvml.init_v2()
        self._nvml = nvml
        self._counters: dict[str, Callable[[Any], dict[str, float]]] = {
            "GPU utilisation": self._utilisation,
            "GPU memory": self._memory,
            "GPU power": lambda gpu: {"watts": nvml.device_get_power_usage(gpu) / 1000},
            "GPU temperature": lambda gpu: {"celsius": nvml.device_get_temperature_v(gpu, 0)},
            "GPU throttling": self._throttling,
            "GPU clock": self._clock,
        }

    def read(self, device_uuid: str) -> dict[str, dict[str, float]]:
        """Each counter that this device supports. By UUID, since NVML numbers GPUs its own way."""
        readings = {}
        for prefix in ("GPU", "MIG"):
            with contextlib.suppress(self._nvml.NvmlError):
                gpu = self._nvml.device_get_handle_by_uuid(f"{prefix}-{uuid.UUID(device_uuid)}")
                for name, read in self._counters.items():
                    with contextlib.suppress(self._nvml.NvmlError):
                        readings[name] = read(gpu)
                break
        return readings

    def _utilisation(self, gpu: Any) -> dict[str, float]:
        rates = self._nvml.device_get_utilization_rates(gpu)
        return {"compute %": rates.gpu, "memory %": rates.memory}

    def _memory(self, gpu: Any) -> dict[str, float]:
        memory = self._nvml.device_get_memory_info_v2(gpu)
        return {"used bytes": memory.used, "total bytes": memory.total}

    def _clock(self, gpu: Any) -> dict[str, float]:
        now, most = self._nvml.device_get_clock_info, self._nvml.device_get_max_clock_info
        return {"MHz": now(gpu, _SM_CLOCK), "max MHz": most(gpu, _SM_CLOCK)}

    def _throttling(self, gpu: Any) -> dict[str, float]:
        reasons = self._nvml.device_get_current_clocks_event_reasons(gpu)
        return {name: int(bool(reasons & bits)) for name, bits in _THROTTLES.items()}
