"""The activations' format: each 32 values are float16 d, float16 s, and 32 int8 codes."""

from collections.abc import Callable

import torch
from torch import Tensor

from hwbench import Arithmetic, Input
from hwbench_references._formats import half_from, in_blocks

VALUES, BYTES, LARGEST_CODE = 32, 36, 127
FLOAT32_STEP = 2.0**-23


def code_error(arithmetic: Arithmetic) -> float:
    """Relative, of x / d in float32: d is rounded, and either step may go through a reciprocal."""
    return 4 * FLOAT32_STEP + arithmetic.extra_error("division", "division")


def summing_error(arithmetic: Arithmetic) -> float:
    """Of a block's sum, relative to the sum of its sizes."""
    return VALUES * FLOAT32_STEP / 2 + arithmetic.truncation(VALUES)


def row_bytes(k: int) -> int:
    return k // VALUES * BYTES


def grouped(x: Tensor) -> Tensor:
    if x.dim() != 2 or x.shape[1] % VALUES:
        raise ValueError(f"x must be [rows, a multiple of {VALUES}], not {list(x.shape)}")
    return x.unflatten(1, (-1, VALUES))


def as_half(values: Tensor) -> Tensor:
    """Rounded to float16 by way of float32, as a kernel does it."""
    return values.float().half().to(values.dtype)


def scale_of(groups: Tensor) -> Tensor:
    return groups.abs().amax(-1, keepdim=True) / LARGEST_CODE


def in_steps(groups: Tensor, d: Tensor) -> Tensor:
    return groups / d.masked_fill(d == 0, 1)


def rounded_away(values: Tensor) -> Tensor:
    """C's `roundf`."""
    whole = values.trunc()
    return whole + (2 * (values - whole)).trunc()


def packed(d: Tensor, s: Tensor, codes: Tensor) -> Tensor:
    head = torch.cat([d, s], -1).float().half().view(torch.uint8)
    return torch.cat([head, codes.nan_to_num().to(torch.int8).view(torch.uint8)], -1).flatten(1)


def unpacked(blocks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """In float32: d and s [rows, k/32, 1], and codes [rows, k/32, 32]."""
    b = in_blocks(blocks, "q8_1", BYTES).unflatten(0, (len(blocks), blocks.shape[1] // BYTES))
    d, s = half_from(b[..., 0:4:2].int() + 256 * b[..., 1:4:2].int()).split(1, -1)
    return d, s, b[..., 4:].view(torch.int8).float()


def quantised(x: Tensor, rounded: Callable[[Tensor], Tensor] = rounded_away) -> Tensor:
    """In x's own dtype. As in ggml, the codes come from d before it is rounded to float16."""
    groups = grouped(x)
    d = scale_of(groups)
    return packed(d, groups.sum(-1, keepdim=True), rounded(in_steps(groups, d)))


def dequantised(blocks: Tensor) -> Tensor:
    d, _, codes = unpacked(blocks)
    return (d * codes).flatten(1)


def with_zero_blocks(normal: Tensor, index: Tensor) -> Tensor:
    return normal.masked_fill(index // VALUES % 3 == 1, 0)


def activations_input(rows: int, k: int, values: str) -> Input:
    drawn = Input((rows, k), "float32", with_zero_blocks if values == "zeros" else values)
    return Input(
        (rows, row_bytes(k)), "uint8", made_by=lambda draw: quantised(draw(drawn).double())
    )
