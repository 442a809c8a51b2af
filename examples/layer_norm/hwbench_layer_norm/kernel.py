"""layer_norm in Triton: one program a row, in three passes."""

import triton
import triton.language as tl
from torch import Tensor

# Ascend's grid ends here.
_MOST_PROGRAMS = 65535


@triton.jit
def _kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    cols: tl.tensor,
    eps: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    offset = tl.program_id(0).to(tl.int64) * cols
    totals = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, cols, BLOCK):
        at = start + tl.arange(0, BLOCK)
        totals += tl.load(x + offset + at, mask=at < cols, other=0.0)
    mean = tl.sum(totals) / cols

    squares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, cols, BLOCK):
        at = start + tl.arange(0, BLOCK)
        centred = tl.load(x + offset + at, mask=at < cols, other=0.0) - mean
        squares += tl.where(at < cols, centred * centred, 0.0)
    scale = tl.rsqrt(tl.sum(squares) / cols + eps)

    for start in range(0, cols, BLOCK):
        at = start + tl.arange(0, BLOCK)
        normed = (tl.load(x + offset + at, mask=at < cols) - mean) * scale
        normed *= tl.load(weight + at, mask=at < cols)
        if bias is not None:
            normed += tl.load(bias + at, mask=at < cols)
        tl.store(y + offset + at, normed, mask=at < cols)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, y: Tensor) -> None:
    rows, cols = x.shape
    x, block = x.contiguous(), min(triton.next_power_of_2(cols), 4096)
    vectors = weight.contiguous(), None if bias is None else bias.contiguous()
    for first in range(0, rows, _MOST_PROGRAMS):
        grid = (min(rows - first, _MOST_PROGRAMS),)
        _kernel[grid](x[first:], *vectors, y[first:], cols, eps, block)
