"""The host's own processor, which is always there."""

import platform
from pathlib import Path

import hwbench

_USUAL_CACHE_BYTES = 32 << 20


class Cpu(hwbench.Backend):
    name = "cpu"
    accelerator = False

    def open(self, index: int | None) -> hwbench.Device:
        if index:
            raise hwbench.Unavailable(f"there is no device {index}: the processor is device 0")
        return CpuDevice()


class CpuDevice(hwbench.Device):
    def __init__(self) -> None:
        import torch

        self.name = _processor_name()
        self.details = {"threads": str(torch.get_num_threads())}
        sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        kibibytes = [int(size.read_text().strip().removesuffix("K")) for size in sizes]
        self.cache_bytes = 1024 * max(kibibytes, default=0) or _USUAL_CACHE_BYTES


def _processor_name() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


@hwbench.hookimpl
def hwbench_backends() -> list[hwbench.Backend]:
    return [Cpu()]
