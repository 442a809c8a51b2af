"""Joins a forward and a backward kernel for autograd."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hwbench import Device
from hwbench_portable.operands import is_differentiated


def differentiable(
    device: Device,
    forward: Callable[..., tuple[Tensor, ...]],
    backward: Callable[..., tuple[Tensor | None, ...]],
    *inputs: Tensor,
) -> Tensor:
    """`forward` gives the output, then the tensors that `backward` gets after the gradient."""
    if is_differentiated(*inputs):
        return _Differentiable.apply(device, forward, backward, *inputs)
    return forward(*inputs)[0]


def differentiable_product(
    device: Device, product: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor
) -> Tensor:
    def backward(dc: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor | None, ...]:
        da = product(dc, b.mT) if a.requires_grad else None
        return da, product(a.mT, dc) if b.requires_grad else None

    return differentiable(device, lambda a, b: (product(a, b), a, b), backward, a, b)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        ctx.device, forward, ctx.kernel, *inputs = arguments
        output, *kept = forward(*inputs)
        ctx.save_for_backward(*kept)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("the Triton kernels have no second-order gradients")
        # Autograd calls this later, and a simulator has to be watching then too.
        with ctx.device.observe():
            return None, None, None, *ctx.kernel(gradient, *ctx.saved_tensors)
