"""NVIDIA GPUs: the portable kernels, and CUDA C++ launched through CuPy."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import hwbench
import hwbench_portable
from hwbench_cuda.targets import CARDS, chip, limits
from hwbench_cuda.yielding import YIELDS

_PRODUCTS = ("quant_matvec", "expert_grouped")
HOPPER_OPS = ("attention", "paged_attention", "append_kv", "scaled_matmul", "w4a16_matmul", "moe")
_NATIVE_OPS = (
    "sum_lstm",
    "rms_norm",
    "argmax",
    "sample",
    "dequantize",
    "quantize_q8_1",
    *_PRODUCTS,
    *HOPPER_OPS,
)


class Cuda(hwbench.Backend):
    name = "cuda"
    languages = ("torch", "triton", "cuda")
    targets = tuple(CARDS)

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
        device.limits = limits(device.capability, device.shared_bytes, device.multiprocessors)
        return device

    def simulate(self, target: str) -> hwbench.Device:
        return hwbench_portable.simulate(chip(target))


@hwbench.hookimpl
def hwbench_backends() -> list[hwbench.Backend]:
    return [Cuda()]


@hwbench.hookimpl
def hwbench_kernels(backend: hwbench.Backend) -> list[hwbench.Kernel]:
    if "cuda" not in backend.languages:
        return []
    return [
        *(
            hwbench.Kernel(
                op=op, name="cuda", load=partial(_load, op), priority=30, yields=YIELDS.get(op)
            )
            for op in _NATIVE_OPS
        ),
        *(
            hwbench.Kernel(
                op=op,
                name="cuda-per-column",
                load=partial(_load, op, per_column=True),
                by_default=False,
            )
            for op in _PRODUCTS
        ),
        hwbench.Kernel(op="attention", name="cudnn", load=_load_cudnn, priority=25),
    ]


def _load_cudnn(device: hwbench.Device) -> Callable[..., Any]:
    return partial(import_module(f"{__name__}.cudnn").attention, device)


def _load(op: str, device: hwbench.Device, **options: bool) -> Callable[..., Any]:
    from hwbench_cuda.launch import require_cupy, require_hopper

    require_cupy(device)
    if op in HOPPER_OPS:
        require_hopper(device)
    launcher = getattr(import_module(f"{__name__}.kernels.{op}"), op)
    return hwbench_portable.bound_to(device, op, launcher, **options)
