"""NVIDIA GPUs: the portable kernels, and CUDA C++ launched through CuPy."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import hwbench
import hwbench_portable
from hwbench_cuda.targets import CARDS, chip, limits

_PRODUCTS = ("quant_matvec", "expert_grouped")
HOPPER_OPS = ("attention", "paged_attention", "scaled_matmul", "w4a16_matmul", "moe")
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
# The CUDA C++ dequantize starts sooner than Triton's and streams a little slower. With a codebook
# it takes 5 µs longer to start.
_MOST_DEQUANTIZED_BYTES = 1 << 20


def _triton_dequantizes_faster(blocks: Any, format: Any) -> bool:
    from hwbench_portable.quant_formats import FORMATS

    is_packed = any(name == format and layout.packed for name, layout in FORMATS.items())
    return not is_packed or getattr(blocks, "nbytes", 0) > _MOST_DEQUANTIZED_BYTES


_YIELDS = {"dequantize": _triton_dequantizes_faster}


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
                op=op, name="cuda", load=partial(_load, op), priority=30, yields=_YIELDS.get(op)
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
