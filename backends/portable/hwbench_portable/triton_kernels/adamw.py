"""adamw, in three launches: two for the norm, and one that clips as it updates.

The gradients are read twice. Everything else is read once and written once.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from hwbench import Device
from hwbench_portable.training_operands import require_lists, require_settings
from hwbench_portable.triton_kernels.clip_grad_norm import norm_and_scale
from hwbench_portable.triton_kernels.launching import warps_for
from hwbench_portable.triton_kernels.rows import load, store
from hwbench_portable.triton_kernels.tensor_lists import TensorLists, find_chunk, pointer_at

_BLOCK = 2048


@triton.jit
def _update(
    grad: tl.tensor,
    param: tl.tensor,
    m: tl.tensor,
    v: tl.tensor,
    at: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,
    beta1: tl.tensor,
    rest1: tl.tensor,
    beta2: tl.tensor,
    rest2: tl.tensor,
    rate: tl.tensor,
    eps: tl.tensor,
    decay: tl.tensor,
) -> None:
    g, p = load(grad, at, length) * scale, load(param, at, length)
    mean = beta1 * load(m, at, length) + rest1 * g
    square = beta2 * load(v, at, length) + rest2 * g * g
    store(m, at, length, mean)
    store(v, at, length, square)
    store(param, at, length, p - (rate * mean / (tl.sqrt(square) + eps) + decay * p))


@triton.jit(do_not_specialize=["chunks"])
def _kernel(
    scale: tl.tensor,
    beta1: tl.tensor,
    rest1: tl.tensor,
    beta2: tl.tensor,
    rest2: tl.tensor,
    rate: tl.tensor,
    eps: tl.tensor,
    decay: tl.tensor,
    owners: tl.tensor,
    table: tl.tensor,
    chunks: tl.tensor,
    DTYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    factor, at = tl.load(scale), tl.arange(0, BLOCK)
    for done in range(tl.program_id(0), chunks, tl.num_programs(0)):
        # Last chunks first: the norm has left their gradients in the cache.
        addresses, start, length = find_chunk(owners, table, chunks - 1 - done)
        g = pointer_at(addresses, DTYPE, ALIGNED) + start
        p = pointer_at(addresses + 1, DTYPE, ALIGNED) + start
        m = pointer_at(addresses + 2, DTYPE, ALIGNED) + start
        v = pointer_at(addresses + 3, DTYPE, ALIGNED) + start
        # A load is vectorised only if its length is known to be a multiple of the vector.
        whole = length // BLOCK * BLOCK
        for first in range(0, whole, BLOCK):
            _update(
                g, p, m, v, first + at, whole, factor, beta1, rest1, beta2, rest2, rate, eps, decay
            )
        if whole < length:
            _update(
                g, p, m, v, whole + at, length, factor, beta1, rest1, beta2, rest2, rate, eps, decay
            )


def adamw(
    device: Device,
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
    require_settings(
        step, lr=lr, beta1=beta1, beta2=beta2, eps=eps, weight_decay=weight_decay, max_norm=max_norm
    )
    require_lists(grads, params=params, m=m, v=v)
    lists = TensorLists(device, grads, params, m, v)
    norm, scale = norm_and_scale(device, lists, max_norm)
    # Both corrections are folded into the rate and eps here, in float64.
    root = math.sqrt(1 - beta2**step)
    rate = lr * root / (1 - beta1**step)
    numbers = (beta1, 1 - beta1, beta2, 1 - beta2, rate, eps * root, lr * weight_decay)
    warps = warps_for(device, _BLOCK, per_thread=8)
    _kernel[lists.grid](
        scale, *map(float, numbers), **lists.arguments, BLOCK=_BLOCK, num_warps=warps
    )
    lists.write_back(1, 2, 3)
    return norm
