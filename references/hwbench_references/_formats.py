"""ggml's weight formats: their layouts, their values, and random blocks."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor

from hwbench import Input
from hwbench_references import _decoders as read
from hwbench_references._arithmetic import drawn_below

Draw = Callable[[Input], Tensor]
Decoder = Callable[[Tensor], Tensor]
# The exponent fields of the float16 scales that are drawn. The usual ones are 2^-13 to 2^-6.
USUAL_SCALES, SUBNORMAL_SCALES, ANY_SCALES = range(2, 9), range(1), range(31)
# Up to 2^-11, as in real models, for formats whose values reach thousands of times the scale.
_SMALL_SCALES = range(4)


class Scale(Enum):
    FLOAT16 = auto()
    SCATTERED = auto()
    """A float16 in the top nibbles of the last four 16-bit words."""
    E8M0 = auto()
    """A byte e for 2^(e − 127), which is halved because the levels are stored doubled."""


@dataclass(frozen=True)
class Format:
    ggml_id: int
    block_values: int
    block_bytes: int
    steps: Decoder
    minimums: Decoder | None = None
    """Their own float16 scale follows the block's."""
    scale: Scale = Scale.FLOAT16
    scale_at: int = 0
    usual_scales: range = USUAL_SCALES
    lowest: Decoder | None = None
    """For each 32 values, the step from which ggml's CUDA kernel counts their codes."""
    truncated: bool = False
    """Whether ggml's CUDA kernel applies its fractional sub-block scales by integer division."""
    float16_products: bool = False
    """Whether it multiplies the block's two scales by q8_1's d and s in float16."""

    def row_bytes(self, k: int) -> int:
        return k // self.block_values * self.block_bytes

    @property
    def uses_sums(self) -> bool:
        """Whether a kernel of ggml's takes q8_1's s. Q2_K's minimums serve too few values."""
        return bool(self.lowest) or self.minimums not in (None, read.q2_k_minimums)


def _centred(ggml_id: int, block_bytes: int, codes: Decoder, middle: int) -> Format:
    def lowest(b: Tensor) -> Tensor:
        return -middle * read.one_minimum(b)

    return Format(ggml_id, 32, block_bytes, lambda b: codes(b) - middle, lowest=lowest)


RARE_FORMATS = {
    "IQ2_XXS": Format(16, 256, 66, read.iq2_xxs, truncated=True),
    "IQ2_XS": Format(17, 256, 74, read.iq2_xs, truncated=True),
    "IQ3_XXS": Format(18, 256, 98, read.iq3_xxs, truncated=True),
    "IQ4_NL": Format(20, 32, 18, read.iq4_nl),
    "IQ3_S": Format(21, 256, 110, read.iq3_s),
    "IQ2_S": Format(22, 256, 82, read.iq2_s, truncated=True),
    "IQ4_XS": Format(23, 256, 136, read.iq4_xs),
    "IQ1_M": Format(29, 256, 56, read.iq1_m, scale=Scale.SCATTERED),
    "Q2_0": Format(42, 64, 18, read.q2_0),
}
COMMON_FORMATS = {
    "Q4_0": _centred(2, 18, read.q4, 8),
    "Q4_1": Format(3, 32, 20, read.q4, read.one_minimum, float16_products=True),
    "Q5_0": _centred(6, 22, read.q5, 16),
    "Q5_1": Format(7, 32, 24, read.q5, read.one_minimum, float16_products=True),
    "Q8_0": Format(8, 32, 34, read.q8_0),
    "Q2_K": Format(10, 256, 84, read.q2_k, read.q2_k_minimums, scale_at=80),
    "Q3_K": Format(11, 256, 110, read.q3_k, scale_at=108),
    "Q4_K": Format(12, 256, 144, read.q4_k, read.six_bit_minimums, usual_scales=_SMALL_SCALES),
    "Q5_K": Format(13, 256, 176, read.q5_k, read.six_bit_minimums, usual_scales=_SMALL_SCALES),
    "Q6_K": Format(14, 256, 210, read.q6_k, scale_at=208, usual_scales=_SMALL_SCALES),
    "IQ1_S": Format(19, 256, 50, read.iq1_s, lowest=read.iq1_s_lowest),
    "MXFP4": Format(39, 32, 17, read.mxfp4, scale=Scale.E8M0),
}
FORMATS = RARE_FORMATS | COMMON_FORMATS


def format_named(name: str) -> Format:
    if name not in FORMATS:
        raise ValueError(f"unknown format {name!r}. Valid: {', '.join(FORMATS)}")
    return FORMATS[name]


def in_blocks(data: Tensor, name: str, block_bytes: int) -> Tensor:
    if data.dtype != torch.uint8 or data.dim() != 2 or data.shape[1] % block_bytes:
        raise ValueError(
            f"rows of {name} are uint8, in blocks of {block_bytes}: "
            f"{data.dtype} {list(data.shape)} is not"
        )
    return data.reshape(-1, block_bytes)


def half_from(words: Tensor) -> Tensor:
    """The float32 value of float16 bit patterns."""
    return words.to(torch.int16).view(torch.float16).float()


@dataclass(frozen=True)
class Factors:
    """A value is scale·step + minimum, in float32. Only the sum is rounded."""

    scales: Tensor
    """[rows, k/32, 1]"""
    steps: Tensor
    """[rows, k/32, 32]"""
    minimums: Tensor | None
    """[rows, k/32, 1 or 2], for equal shares of the 32."""
    offsets: Tensor | None
    """[rows, k/32, 1]: the part of all 32 values that ggml multiplies by q8_1's s."""

    def values(self) -> Tensor:
        values = self.scales * self.steps
        if self.minimums is not None:
            shares = values.unflatten(2, (self.minimums.shape[2], -1))
            values = shares + self.minimums[..., None]
        return values.flatten(1)


def factored(blocks: Tensor, name: str) -> Factors:
    format = format_named(name)
    b = in_blocks(blocks, name, format.block_bytes).int()

    def by_32(numbers: Tensor) -> Tensor:
        parts = blocks.shape[1] // format.block_bytes * format.block_values // 32
        return numbers.reshape(len(blocks), parts, numbers.shape[1] * 32 // format.block_values)

    scales, minimums, offsets = _scales(b, format), None, None
    if format.minimums:
        minimums = by_32(_half_at(b, format.scale_at + 2) * format.minimums(b))
    if format.uses_sums:
        offsets = by_32(scales * format.lowest(b)) if format.lowest else minimums
    scales = scales.expand(-1, format.block_values // 32)
    return Factors(by_32(scales), by_32(format.steps(b)), minimums, offsets)


def _half_at(b: Tensor, at: int) -> Tensor:
    return half_from(read.words(b[:, at : at + 2], 2))


def _scales(b: Tensor, format: Format) -> Tensor:
    if format.scale is Scale.E8M0:
        # By way of float64's bits, because the two smallest are subnormal in float32.
        return (b[:, :1].long() + 1023 - 128 << 52).view(torch.float64).float()
    if format.scale is Scale.SCATTERED:
        nibbles = b[:, -7::2] >> 4
        return _half_at(nibbles[:, ::2] + 16 * nibbles[:, 1::2], 0)
    return _half_at(b, format.scale_at)


def decoded(blocks: Tensor, name: str) -> Tensor:
    return factored(blocks, name).values()


def misfit(size: str, k: int, name: str) -> str | None:
    values = FORMATS[name].block_values
    return f"{size} must be a multiple of {values}, the block of {name}" if k % values else None


def stored_matrix(ggml_id: int, rows: int, k: int) -> dict[str, int | str]:
    for name, format in FORMATS.items():
        if format.ggml_id == ggml_id:
            return {"rows": rows, "k": k, "format": name}
    raise NotImplementedError(f"its format is not one of {', '.join(FORMATS)}")


def random_blocks(draw: Draw, name: str, rows: int, k: int, scales: range | None = None) -> Tensor:
    """Random codes. A quarter of the scales are negative."""
    format = FORMATS[name]
    exponents = scales or format.usual_scales

    def word(normal: Tensor, _: Tensor) -> Tensor:
        return drawn_below(normal, 1 << 16) - (1 << 15)

    def scale(normal: Tensor, _: Tensor) -> Tensor:
        number = drawn_below(normal, 4096 * len(exponents))
        magnitude = 1024 * exponents.start + number // 4
        # Zero is a scale too, and one that chance would hardly give.
        magnitude *= (number // 4 % 16 != 0) | (exponents.start > 0)
        return magnitude + (number % 4 == 0) * (1 << 15)

    count = rows * k // format.block_values
    words = draw(Input((count, (format.block_bytes + 1) // 2), "int16", word))
    blocks = words.view(torch.uint8)[:, : format.block_bytes].contiguous()
    halves = draw(Input((count, 2 if format.minimums else 1), "int32", scale))
    if format.scale is Scale.FLOAT16:
        blocks.narrow(1, format.scale_at, 2 * halves.shape[1])[:] = read.split(halves, 8, 2)
    elif format.scale is Scale.SCATTERED:
        blocks[:, -7::2] = blocks[:, -7::2] % 16 + 16 * read.split(halves, 4, 4)
    elif exponents != ANY_SCALES:
        # The float16's own power of two. Any byte is a scale already.
        blocks[:, :1] = half_from(halves).frexp().exponent.where(halves % (1 << 15) > 0, -24) + 127
    return blocks.view(rows, -1)


def weights_input(name: str, rows: int, k: int, scales: range | None) -> Input:
    return Input(
        (rows, FORMATS[name].row_bytes(k)),
        "uint8",
        made_by=lambda draw: random_blocks(draw, name, rows, k, scales),
    )
