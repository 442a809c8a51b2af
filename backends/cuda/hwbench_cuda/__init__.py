"""NVIDIA GPUs: the portable kernels, and CUDA C++ launched through CuPy."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import hwbench
import hwbench_portable
from hwbench_portable.chips import MODEST_LIMITS, AttentionTile, Chip, Limits

_PRODUCTS = ("quant_matvec", "expert_grouped")
_NATIVE_OPS = (
    "sum_lstm",
    "rms_norm",
    "argmax",
    "sample",
    "dequantize",
    "quantize_q8_1",
    *_PRODUCTS,
)
_TARGETS = {"sm_90": (9, 0), "sm_80": (8, 0)}


def limits(capability: tuple[int, int], cores: int = MODEST_LIMITS["cores"]) -> Limits:
    common = MODEST_LIMITS | {
        "programs": 2**31 - 1,
        "cores": cores,
        "row_block": 16384,
        "matmul_tile": (128, 128, 32),
        "matmul_stages": 3,
    }
    # Only the data-centre chips have the shared memory for large tiles.
    if capability == (9, 0):
        return common | {
            "matmul_tile": (128, 256, 64),
            # Two programs of four warps share an SM, so that one can use the tensor cores while
            # the other takes its exponentials.
            "attention_forward": AttentionTile(128, 64, warps=4, stages=2),
            "attention_dq": AttentionTile(128, 64, warps=8, stages=3),
            "attention_dkv": AttentionTile(64, 64, warps=4, stages=2),
            "copy_engine": True,
        }
    if capability == (8, 0):
        return common | {
            "matmul_tile": (128, 256, 64),
            "attention_forward": AttentionTile(128, 64, warps=8, stages=3),
        }
    return common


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
        device.limits = limits(device.capability, device.multiprocessors)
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
    if "cuda" not in backend.languages:
        return []
    return [
        *(
            hwbench.Kernel(op=op, name="cuda", load=partial(_load, op), priority=30)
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
        hwbench.Kernel(op="attention", name="cudnn", load=_load_cudnn, priority=30),
    ]


def _load_cudnn(device: hwbench.Device) -> Callable[..., Any]:
    return partial(import_module(f"{__name__}.cudnn").attention, device)


def _load(op: str, device: hwbench.Device, **options: bool) -> Callable[..., Any]:
    from hwbench_cuda.launch import require_cupy

    require_cupy(device)
    launcher = getattr(import_module(f"{__name__}.kernels.{op}"), op)
    return hwbench_portable.bound_to(device, op, launcher, **options)
