"""Reads bit fields from packed blocks.

`block` points at a block, and `at` counts bytes from there, in whole elements of its type.
"""

import triton
import triton.language as tl


@triton.jit
def word_at(block: tl.tensor, at: tl.tensor, LATER: tl.constexpr = 0) -> tl.tensor:
    """The 32 bits there, or LATER words on. As a constant, that costs no arithmetic."""
    WIDTH: tl.constexpr = block.dtype.element_ty.primitive_bitwidth
    COUNT: tl.constexpr = 32 // WIDTH
    first = block + at // (WIDTH // 8) + LATER * COUNT
    # The last piece gives the word its sign.
    word = tl.load(first + (COUNT - 1)).to(tl.int32)
    for i in tl.static_range(1, COUNT):
        word = word << WIDTH | tl.load(first + (COUNT - 1 - i)).to(tl.int32) & (1 << WIDTH) - 1
    return word


@triton.jit
def field_at(block: tl.tensor, at: tl.tensor, index: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Of unsigned fields that are packed from `at` on, lowest first. None spans two elements."""
    WIDTH: tl.constexpr = block.dtype.element_ty.primitive_bitwidth
    bit = 8 * at + index * BITS
    return tl.load(block + bit // WIDTH).to(tl.int32) >> bit % WIDTH & (1 << BITS) - 1


@triton.jit
def bit_planes(
    block: tl.tensor,
    at: tl.tensor,
    octet: tl.tensor,
    BITS: tl.constexpr,
    RUN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """An octet's fields, a byte each. Each RUN of bytes gives all its lowest fields first."""
    PLANES: tl.constexpr = 8 // BITS
    MASK: tl.constexpr = 0x01010101 * ((1 << BITS) - 1)
    run = octet // (RUN // 8)
    first, shift = at + run // PLANES * RUN + octet % (RUN // 8) * 8, run % PLANES * BITS
    low, high = word_at(block, first), word_at(block, first, 1)
    return low >> shift & MASK, high >> shift & MASK


@triton.jit
def from_half(word: tl.tensor) -> tl.tensor:
    """The float16 in the low 16 bits."""
    # With its sign extended, for chips whose narrowing saturates.
    return (word << 16 >> 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def half_at(block: tl.tensor, at: tl.tensor) -> tl.tensor:
    return from_half(field_at(block, at, 0, 16))


@triton.jit
def spread(bits: tl.tensor) -> tl.tensor:
    """The lowest four bits, in a byte each."""
    return (bits & 15) * 0x00204081 & 0x01010101
