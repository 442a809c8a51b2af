"""Ways of drawing, summing and rounding that the ops share."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hwbench import Case

LOG2_E = 1.4426950408889634
# The least normal float32. A kernel may flush anything smaller to zero.
FLUSHED = 2.0**-126


def matrix_dtype(case: Case) -> str:
    """Of an op that has the `tf32` option."""
    return "tf32" if case["tf32"] and case["dtype"] == "float32" else case["dtype"]


def running_sum(terms: Tensor) -> Tensor:
    """One float32 total along the last axis, term after term: the least accurate honest order."""
    totals = np.cumsum(terms.detach().cpu().numpy(), axis=-1, dtype=np.float32)[..., -1:]
    # NumPy gives the value, and torch the gradient.
    ordinary = terms.sum(-1, keepdim=True)
    return torch.from_numpy(totals).to(terms.device) + (ordinary - ordinary.detach()).nan_to_num()


def narrow_sum(terms: Tensor, dtype: torch.dtype, block: int = 64) -> Tensor:
    """A sum along the last axis whose running total is kept in `dtype`."""
    total = terms.new_zeros((*terms.shape[:-1], 1), dtype=dtype)
    for part in terms.split(block, -1):
        total = (total + part.sum(-1, keepdim=True)).to(dtype)
    return total.float()


def cut_mantissa(values: Tensor, kept_bits: int) -> Tensor:
    """float32 values rounded towards zero, as a shift or a TF32 tensor core leaves them."""
    cut = values.detach().contiguous().view(torch.int32) & -(1 << (23 - kept_bits))
    return cut.view(torch.float32)


def three_tf32_products(a: Tensor, b: Tensor) -> Tensor:
    """3×TF32: each float32 operand is a TF32 number and a small TF32 remainder."""

    def halves(x: Tensor) -> tuple[Tensor, Tensor]:
        large = cut_mantissa(x * (1 + 2.0**-11), 10)
        return large, cut_mantissa((x - large).nan_to_num(0.0), 10)

    def product(a: Tensor, b: Tensor) -> Tensor:
        (a_large, a_small), (b_large, b_small) = halves(a), halves(b)
        return (a_small @ b_large + a_large @ b_small).nan_to_num(0.0, 0.0, 0.0) + a_large @ b_large

    return with_backward(product(a, b), lambda dc: (product(dc, b.mT), product(a.mT, dc)), a, b)


def with_backward(
    output: Tensor, backward: Callable[[Tensor], Sequence[Tensor]], *inputs: Tensor
) -> Tensor:
    """`output`, with gradients for the inputs that are worked out by hand."""

    class Joined(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *_: Tensor) -> Tensor:
            return output.detach().clone()

        @staticmethod
        def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, ...]:
            return tuple(backward(incoming))

    return Joined.apply(*inputs)


def padded(values: Tensor, multiple: int) -> Tensor:
    """With zeros up to a whole tile, as a masked load gives them."""
    return torch.nn.functional.pad(values, (0, -values.shape[-1] % multiple))


def drawn_below(normal: Tensor, limit: int) -> Tensor:
    """Evenly spread integers from 0 to `limit` − 1, out of the low bits of normal draws."""
    return (normal.abs() * 2**52).long() // 4099 % limit


def very_low(normal: Tensor, index: Tensor) -> Tensor:
    """Below the 0 or the −10,000 that a careless maximum starts from, and still within float16."""
    return normal * 3 - 30000
