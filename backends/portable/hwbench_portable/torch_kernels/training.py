"""Clipping and AdamW, through torch's multi-tensor kernels. The norm stays on the device."""

import math
from typing import Any

import torch
from torch import Tensor

from hwbench_portable.training_operands import require_lists, require_settings

_HAVE_FUSED_ADAMW = ("cpu", "cuda")


def _norm_and_scale(grads: list[Tensor], max_norm: float) -> tuple[Tensor, Tensor]:
    # torch's float32 norm on the CPU loses the small terms of a long sum.
    wide = torch.float64 if grads[0].is_cpu else torch.float32
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads, 2, wide))).float()
    return norm, torch.where(norm > (max_norm or math.inf), max_norm / norm, 1.0)


@torch.no_grad()
def clip_grad_norm(grads: list[Tensor], max_norm: float) -> Tensor:
    require_settings(max_norm=max_norm)
    require_lists(grads)
    norm, scale = _norm_and_scale(grads, max_norm)
    if max_norm and all(grad.dtype == scale.dtype for grad in grads):
        torch._foreach_mul_(grads, scale)
    elif max_norm:
        for grad in grads:
            # A scale with no dimensions would be rounded to the gradient's dtype first.
            torch.atleast_1d(grad).mul_(scale[None])
    return norm


@torch.no_grad()
def adamw(
    params: list[Tensor],
    grads: list[Tensor],
    m: list[Tensor],
    v: list[Tensor],
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    max_norm: float,
) -> Tensor:
    settings = {"beta1": beta1, "beta2": beta2, "eps": eps, "weight_decay": weight_decay}
    require_settings(step, lr=lr, max_norm=max_norm, **settings)
    require_lists(grads, params=params, m=m, v=v)
    norm, scale = _norm_and_scale(grads, max_norm)
    clipped = list(torch._foreach_mul(grads, scale)) if max_norm else grads
    dense = all(tensor.is_contiguous() for tensor in (*params, *clipped, *m, *v))
    if dense and norm.device.type in _HAVE_FUSED_ADAMW and not torch.compiler.is_compiling():
        steps = [torch.full_like(norm, step)] * len(params)
        options: dict[str, Any] = {"amsgrad": False, "maximize": False, **settings}
        torch._fused_adamw_(params, clipped, m, v, [], steps, lr=lr, **options)
        return norm

    torch._foreach_lerp_(m, clipped, 1 - beta1)
    torch._foreach_mul_(v, beta2)
    torch._foreach_addcmul_(v, clipped, clipped, 1 - beta2)
    denominators = torch._foreach_sqrt(v)
    torch._foreach_div_(denominators, math.sqrt(1 - beta2**step))
    torch._foreach_add_(denominators, eps)
    torch._foreach_mul_(params, 1 - lr * weight_decay)
    torch._foreach_addcdiv_(params, m, denominators, -lr / (1 - beta1**step))
    return norm
