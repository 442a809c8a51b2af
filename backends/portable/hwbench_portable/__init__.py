"""What backends share: the torch kernels, the Triton kernels and the Triton simulator.

The names in `__all__` are public. With them a backend gives its chip a simulator target.
"""

from collections.abc import Callable, Iterator
from functools import partial, wraps
from importlib import import_module
from typing import Any

import hwbench
from hwbench_portable.chips import (
    MODEST_LIMITS,
    AttentionTile,
    Chip,
    Limits,
    MatmulTile,
    PagedTiles,
    ProductTile,
    ProductTiles,
    ShortAttention,
    require_triton,
    triton_dtype,
)
from hwbench_portable.compiler import Compiler, Toolchain

__all__ = [
    "MODEST_LIMITS",
    "AttentionTile",
    "Chip",
    "Compiler",
    "Limits",
    "MatmulTile",
    "PagedTiles",
    "ProductTile",
    "ProductTiles",
    "ShortAttention",
    "Toolchain",
    "simulate",
]

_OPS = (
    "sum_lstm",
    "rms_norm",
    "softmax",
    "matmul",
    "embedding",
    "rope",
    "attention",
    "swiglu",
    "cross_entropy",
    "clip_grad_norm",
    "adamw",
    "argmax",
    "sample",
    "dequantize",
    "quantize_q8_1",
    "quant_matvec",
    "expert_grouped",
    "quantize_fp8",
    "scaled_matmul",
    "w4a16_matmul",
    "route",
    "moe",
    "swin_stage",
    "add_rms_norm",
    "append_kv",
    "paged_attention",
)
# The vendors' BLAS libraries are faster than our Triton kernel.
_TORCH_PREFERRED = ("matmul",)


@hwbench.hookimpl
def hwbench_kernels(backend: hwbench.Backend) -> Iterator[hwbench.Kernel]:
    for op in _OPS:
        if "torch" in backend.languages:
            priority = 20 if op in _TORCH_PREFERRED else 0
            yield hwbench.Kernel(
                op=op, name="torch", load=partial(_eager, op), baseline=True, priority=priority
            )
            yield hwbench.Kernel(
                op=op, name="torch-compile", load=partial(_compiled, op), by_default=False
            )
        if "triton" in backend.languages:
            yield hwbench.Kernel(
                op=op, name="triton", load=partial(_triton, op), simulated=True, priority=10
            )


def simulate(chip: Chip) -> hwbench.Device:
    """A device that runs Triton kernels on the CPU, by this chip's rules."""
    require_triton()
    from hwbench_portable.simulator.device import SimulatedDevice

    return SimulatedDevice(chip)


def bound_to(
    device: hwbench.Device, op: str, launcher: Callable[..., Any], **options: Any
) -> Callable[..., Any]:
    """A launcher as a kernel. Empty tensors need no launch, so torch shapes their results."""
    from hwbench_portable.operands import NothingToLaunch

    launch = partial(launcher, device, **options)

    @wraps(launch, updated=())
    def kernel(*positional: Any, **keywords: Any) -> Any:
        try:
            return launch(*positional, **keywords)
        except NothingToLaunch:
            return _eager(op, device)(*positional, **keywords)

    return kernel


def _eager(op: str, device: hwbench.Device) -> Callable[..., Any]:
    return _declining(device, op, import_module(f"{__name__}.torch_kernels").eager(op, device))


def _compiled(op: str, device: hwbench.Device) -> Callable[..., Any]:
    return _declining(device, op, import_module(f"{__name__}.torch_kernels").compiled(op))


def _triton(op: str, device: hwbench.Device) -> Callable[..., Any]:
    from hwbench_portable.accelerator import TritonDevice

    if isinstance(device, hwbench.ExternalDevice):
        raise hwbench.Unavailable("Triton needs a device that torch knows, or --mode sim")
    if isinstance(device, TritonDevice):
        device.require_triton()
    require_triton(compiled=device.torch_device != "cpu")
    device.limits = {**MODEST_LIMITS, **device.limits}
    launcher = getattr(import_module(f"{__name__}.triton_kernels.{op}"), op)
    return _declining(device, op, bound_to(device, op, launcher))


def _dtype_made(op: str, keywords: dict[str, Any]) -> object:
    """One that the op's kernels need, and that none of its arguments may have."""
    import torch

    if op == "quantize_fp8":
        return torch.float8_e4m3fn
    decodes_mxfp4 = op == "w4a16_matmul" and keywords.get("format") == "mxfp4"
    return torch.bfloat16 if decodes_mxfp4 or op in ("scaled_matmul", "moe") else None


def _declining(device: hwbench.Device, op: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, but for arguments or results of a dtype that the chip lacks."""
    import torch

    missing = set(map(triton_dtype, device.limits.get("missing_dtypes", ())))
    if not missing:
        return function
    dtypes = (value for value in vars(torch).values() if isinstance(value, torch.dtype))
    lacking = {dtype for dtype in dtypes if triton_dtype(dtype) in missing}

    @wraps(function, updated=())
    def kernel(*positional: Any, **keywords: Any) -> Any:
        for argument in (*positional, *keywords.values(), _dtype_made(op, keywords)):
            for item in argument if isinstance(argument, list) else (argument,):
                dtype = item.dtype if isinstance(item, torch.Tensor) else item
                if isinstance(dtype, torch.dtype) and dtype in lacking:
                    name = str(dtype).removeprefix("torch.")
                    raise NotImplementedError(f"{device.name} does not have {name}")
        return function(*positional, **keywords)

    return kernel
