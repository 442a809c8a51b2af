"""What the kernels' Python halves share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from hwbench import Device


def row_launch(
    device: Device, shape: Sequence[int], tensors_held: int = 1
) -> tuple[tuple[int], dict[str, Any]]:
    """The grid and options for a kernel that holds this many blocks of a row at once."""
    limits, (rows, cols) = device.limits, shape
    block = min(triton.next_power_of_2(cols), limits["row_block"] // tensors_held)
    threads = min(max(block * tensors_held // 16, limits["lanes"]), 1024)
    options = {"BLOCK": block, "WHOLE_ROW": cols <= block, "num_warps": threads // limits["lanes"]}
    return (min(rows, limits["programs"]),), options


def differentiable(
    device: Device,
    forward: Callable[..., Tensor],
    backward: Callable[..., tuple[Tensor, ...]],
    *inputs: Tensor,
    keeps_output: bool = False,
) -> Tensor:
    """`backward` gets the incoming gradient, then the inputs, or the output if that is kept."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
        return _Differentiable.apply(device, forward, backward, keeps_output, *inputs)
    return forward(*inputs)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        ctx.device, forward, ctx.kernel, keeps_output, *inputs = arguments
        output = forward(*inputs)
        ctx.save_for_backward(*([output] if keeps_output else inputs))
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        # Autograd calls this later, and a simulator has to be watching then too.
        with ctx.device.observe():
            return None, None, None, None, *ctx.kernel(gradient, *ctx.saved_tensors)
