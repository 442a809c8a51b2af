"""What backends share: the torch kernels, the Triton kernels and the Triton simulator."""

from collections.abc import Callable, Iterator
from functools import partial, wraps
from importlib import import_module
from typing import Any

import hwbench
from hwbench_portable.chips import MODEST_LIMITS, Chip, require_triton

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
    "swin_stage",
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
    return import_module(f"{__name__}.torch_kernels").eager(op, device)


def _compiled(op: str, device: hwbench.Device) -> Callable[..., Any]:
    return import_module(f"{__name__}.torch_kernels").compiled(op)


def _triton(op: str, device: hwbench.Device) -> Callable[..., Any]:
    require_triton(compiled=device.torch_device != "cpu")
    device.limits = {**MODEST_LIMITS, **device.limits}
    return bound_to(device, op, getattr(import_module(f"{__name__}.triton_kernels.{op}"), op))
