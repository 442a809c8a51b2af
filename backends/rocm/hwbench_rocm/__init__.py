"""AMD GPUs, through torch's ROCm build."""

import hwbench
import hwbench_portable
from hwbench_portable.chips import MODEST_LIMITS, Chip, Limits

_LANES = {"gfx1201": 32, "gfx1100": 32, "gfx942": 64, "gfx950": 64}
# HIP counts a launch in threads, in 32 bits, and a program has up to 1024 of them.
_PROGRAMS = 2**32 // 1024 - 1


def limits(lanes: int, cores: int = MODEST_LIMITS["cores"]) -> Limits:
    return MODEST_LIMITS | {
        "programs": _PROGRAMS,
        "cores": cores,
        "row_block": 8192,
        "lanes": lanes,
        # Two stages of this tile fit the 64 KB of LDS.
        "matmul_tile": (128, 128, 32),
    }


class Rocm(hwbench.Backend):
    name = "rocm"
    languages = ("torch", "triton")
    targets = tuple(_LANES)

    def open(self, index: int | None) -> hwbench.Device:
        import torch

        if not torch.version.hip:
            raise hwbench.Unavailable(
                f"torch {torch.__version__} is not a ROCm build: install the one from pytorch.org"
            )
        if not torch.cuda.is_available():
            raise hwbench.Unavailable("torch finds no AMD GPU: check the driver and /dev/kfd")
        from hwbench_portable.accelerator import TritonDevice

        # On ROCm, torch calls the device "cuda".
        device = TritonDevice("cuda", index)
        target = device.properties.gcnArchName.partition(":")[0]
        device.details = {**device.details, "hip": torch.version.hip, "target": target}
        device.limits = limits(
            64 if target.startswith("gfx9") else 32, device.properties.multi_processor_count
        )
        # torch reports only the L2. Behind it lies a cache of up to 256 MB.
        device.cache_bytes = max(device.cache_bytes, 256 << 20)
        return device

    def simulate(self, target: str) -> hwbench.Device:
        return hwbench_portable.simulate(
            Chip(
                target,
                limits(_LANES[target]),
                max_grid=(2**31 - 1, 65535, 65535),
                dot_precisions=("ieee", "tf32") if target == "gfx942" else ("ieee",),
            )
        )


@hwbench.hookimpl
def hwbench_backends() -> list[hwbench.Backend]:
    return [Rocm()]
