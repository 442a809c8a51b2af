"""NVIDIA GPUs: the portable kernels, and CUDA C++ launched through CuPy."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import hwbench
import hwbench_portable
from hwbench_portable.chips import Chip, Limits

_NATIVE_OPS = ("sum_lstm", "rms_norm")
_TARGETS = {"sm_90": (9, 0), "sm_80": (8, 0)}


def limits(capability: tuple[int, int]) -> Limits:
    # Only the data-centre chips have the shared memory for the large tile.
    large = capability in ((8, 0), (9, 0))
    return Limits(
        programs=2**31 - 1,
        row_block=16384,
        lanes=32,
        matmul_tile=(128, 256, 64) if large else (128, 128, 32),
        matmul_stages=3,
    )


class Cuda(hwbench.Backend):
    name = "cuda"
    languages = ("torch", "triton", "cuda")
    targets = tuple(_TARGETS)

    def open(self, index: int | None) -> hwbench.Device:
        import torch

        if torch.version.hip or not torch.version.cuda:
            raise hwbench.Unavailable(
                f"torch {torch.__version__} is not a CUDA build: install the one from pytorch.org"
            )
        if not torch.cuda.is_available():
            raise hwbench.Unavailable("torch finds no NVIDIA GPU: check the driver with nvidia-smi")
        from hwbench_cuda.device import CudaDevice

        device = CudaDevice(index)
        device.limits = limits(device.capability)
        return device

    def simulate(self, target: str) -> hwbench.Device:
        return hwbench_portable.simulate(
            Chip(
                target,
                limits(_TARGETS[target]),
                max_grid=(2**31 - 1, 65535, 65535),
                dot_precisions=("tf32", "tf32x3", "ieee"),
            )
        )


@hwbench.hookimpl
def hwbench_backends() -> list[hwbench.Backend]:
    return [Cuda()]


@hwbench.hookimpl
def hwbench_kernels(backend: hwbench.Backend) -> list[hwbench.Kernel]:
    ops = _NATIVE_OPS if "cuda" in backend.languages else ()
    return [hwbench.Kernel(op=op, name="cuda", load=partial(_load, op), priority=30) for op in ops]


def _load(op: str, device: hwbench.Device) -> Callable[..., Any]:
    from hwbench_cuda.launch import require_cupy

    require_cupy(device)
    return partial(getattr(import_module(f"{__name__}.kernels.{op}"), op), device)
