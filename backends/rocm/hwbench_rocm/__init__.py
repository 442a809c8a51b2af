"""AMD GPUs, through torch's ROCm build: the portable kernels, and HIP C++."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import hwbench
import hwbench_portable
from hwbench_portable.chips import require_triton
from hwbench_rocm.targets import SIMULATED, Target

_NATIVE_OPS = ("sum_lstm", "rms_norm", "quant_matvec", "swin_stage")


class Rocm(hwbench.Backend):
    name = "rocm"
    languages = ("torch", "triton", "hip")
    targets = SIMULATED

    def open(self, index: int | None) -> hwbench.Device:
        import torch

        if not torch.version.hip:
            raise hwbench.Unavailable(
                f"torch {torch.__version__} is not a ROCm build: install the one from pytorch.org"
            )
        if not torch.cuda.is_available():
            raise hwbench.Unavailable("torch finds no AMD GPU: check the driver and /dev/kfd")
        from hwbench_rocm.device import RocmDevice

        return RocmDevice(index)

    def simulate(self, target: str) -> hwbench.Device:
        require_triton()
        from hwbench_rocm.simulator.device import SimulatedRocm

        return SimulatedRocm(Target(target))


@hwbench.hookimpl
def hwbench_backends() -> list[hwbench.Backend]:
    return [Rocm()]


@hwbench.hookimpl
def hwbench_kernels(backend: hwbench.Backend) -> list[hwbench.Kernel]:
    # Behind Triton, since no measurement says that they are faster.
    return [
        hwbench.Kernel(op=op, name="hip", load=partial(_load, op), simulated=True, priority=5)
        for op in (_NATIVE_OPS if "hip" in backend.languages else ())
    ]


def _load(op: str, device: hwbench.Device) -> Callable[..., Any]:
    from hwbench_rocm.programs import HipDevice

    if not isinstance(device, HipDevice) or not device.target.has_matrix_tiles:
        raise hwbench.Unavailable("the HIP kernels need a CDNA chip, gfx11 or gfx120x")
    device.require_compiler()
    launcher = getattr(import_module(f"{__name__}.kernels.{op}"), op)
    return hwbench_portable.bound_to(device, op, launcher)
