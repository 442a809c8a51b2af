"""An NVIDIA device, with its clocks read through NVML where that is installed."""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from hwbench import Clocks
from hwbench_portable.accelerator import TritonDevice

# NVML's bits for the reasons that slow a busy GPU. Idleness and a user's own clock setting do not.
_THROTTLES = {
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x20: "temperature",
    0x40: "temperature",
    0x80: "power brake",
}


@cache
def driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


class CudaDevice(TritonDevice):
    def __init__(self, index: int | None) -> None:
        super().__init__("cuda", index)
        self.capability = (self.properties.major, self.properties.minor)
        self.multiprocessors: int = self.properties.multi_processor_count
        self.shared_bytes: int = self.properties.shared_memory_per_block_optin
        details = {"cuda": str(torch.version.cuda), "target": "sm_{}{}".format(*self.capability)}
        self._nvml_handle = None
        with suppress(Exception):
            import pynvml

            pynvml.nvmlInit()
            details["driver"] = pynvml.nvmlSystemGetDriverVersion()
            # By UUID, because NVML's numbering ignores CUDA_VISIBLE_DEVICES.
            self._nvml_handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{self.properties.uuid}")
        self.details = {**self.details, **details}

    def flush_cache(self) -> None:
        # No amount of reading evicts lines that a kernel has marked as persisting. The reset is not
        # in stream order, and it fails only where there are no such lines, as under MIG.
        self.synchronize()
        driver().cuCtxResetPersistingL2Cache()
        super().flush_cache()

    def load_source(self, path: Path, entry: str) -> Callable[..., None]:
        if path.suffix != ".cu":
            return super().load_source(path, entry)
        from hwbench_cuda.launch import import_cupy
        from hwbench_cuda.source import EntryPoint

        import_cupy()
        return EntryPoint(path, entry, self.index)

    def clocks(self) -> Clocks | None:
        if self._nvml_handle is None:
            return None
        import pynvml

        try:
            core, memory = (
                pynvml.nvmlDeviceGetClockInfo(self._nvml_handle, clock)
                for clock in (pynvml.NVML_CLOCK_SM, pynvml.NVML_CLOCK_MEM)
            )
            reasons = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(self._nvml_handle)
        except pynvml.NVMLError:
            return None
        return Clocks(
            core, memory, tuple(name for bit, name in _THROTTLES.items() if reasons & bit)
        )
