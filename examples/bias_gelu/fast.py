"""gelu(x + bias) in Triton, once exactly and once with a shortcut that changes the answer."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 2048


@triton.jit
def bias_gelu_kernel(
    x: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    count: tl.tensor,
    cols: tl.tensor,
    EXACT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = index < count
    z = tl.load(x + index, inside).to(tl.float32)
    z += tl.load(bias + index % cols, inside).to(tl.float32)
    gate = 0.5 * (1 + tl.erf(z * 0.7071067811865476)) if EXACT else tl.sigmoid(1.702 * z)
    tl.store(y + index, z * gate, inside)


def launch(x: Tensor, bias: Tensor, exact: bool) -> Tensor:
    x, bias = x.contiguous(), bias.contiguous()
    y = torch.empty_like(x)
    grid = (triton.cdiv(x.numel(), BLOCK),)
    bias_gelu_kernel[grid](x, bias, y, x.numel(), len(bias), exact, BLOCK)
    return y


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return launch(x, bias, exact=True)


def quick_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return launch(x, bias, exact=False)
