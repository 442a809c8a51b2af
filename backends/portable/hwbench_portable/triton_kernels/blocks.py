"""One decoder for each of ggml's formats.

A decoder works on octets, or runs of eight neighbouring values. It gets a pointer to each
octet's block, and the octet's place in that block. It gives the codes as two words of four
bytes, and then `zero`, `scale` and `minimum`: a value is scale·(code − zero) + minimum.
Nothing is masked: callers clamp what lies outside to something that exists.

A pointer is to the widest integers that a block holds a whole number of. All arithmetic is int32,
since not every chip has unsigned integers. Products are exact, and in ggml's order, so that zeros
get its signs.
"""

from functools import cache
from math import gcd
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from hwbench_portable.quant_formats import BlockFormat, codebook, sign_patterns
from hwbench_portable.triton_kernels.fields import (
    bit_planes,
    field_at,
    from_half,
    half_at,
    spread,
    word_at,
)

# `tables` holds the signs that seven stored bits give, those that eight give, and the codebook.
# The sign of value i is bit 0 of byte i, and that of value i + 4 is its bit 4.
_EIGHT_SIGNS, _CODEBOOK = tl.constexpr(128), tl.constexpr(128 + 256)
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
Codes = tuple[tl.tensor, tl.tensor]
Decoded = tuple[tl.tensor, tl.tensor, Any, tl.tensor, Any]


@triton.jit
def _entry(tables: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.load(tables + index + _CODEBOOK)


@triton.jit
def _wide_entry(tables: tl.tensor, index: tl.tensor) -> "Codes":
    first = tables + 2 * index + _CODEBOOK
    return tl.load(first), tl.load(first + 1)


@triton.jit
def _signed(tables: tl.tensor, low: tl.tensor, high: tl.tensor, signs: tl.tensor) -> "Codes":
    """No byte is zero, so negating one never carries into the next."""
    ones = tl.load(tables + signs)
    low_ones, high_ones = ones & 0x01010101, ones >> 4 & 0x01010101
    return (low ^ low_ones * 255) + low_ones, (high ^ high_ones * 255) + high_ones


@triton.jit
def _odd(number: tl.tensor) -> tl.tensor:
    return (2 * number + 1).to(tl.float32)


@triton.jit
def _xxs(
    tables: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    word: tl.tensor,
    octet: tl.tensor,
    d: tl.tensor,
) -> "Decoded":
    """`word` is four sign patterns of seven bits, and a scale."""
    low, high = _signed(tables, low, high, word >> 7 * (octet & 3) & 127)
    return low, high, 0, d * _odd(word >> 28 & 15), 0.0


@triton.jit
def _iq2_xxs(tables: tl.tensor, block: tl.tensor, octet: tl.tensor) -> "Decoded":
    at = 2 + 8 * (octet >> 2)
    low, high = _wide_entry(tables, field_at(block, at, octet & 3, 8))
    word, d = word_at(block, at + 4), half_at(block, 0)
    return _xxs(tables, low, high, word, octet, d * 0.125)


@triton.jit
def _iq3_xxs(tables: tl.tensor, block: tl.tensor, octet: tl.tensor) -> "Decoded":
    two = field_at(block, 2, octet, 16)
    word, d = word_at(block, 66 + 4 * (octet >> 2)), half_at(block, 0)
    return _xxs(tables, _entry(tables, two & 255), _entry(tables, two >> 8), word, octet, d * 0.25)


@triton.jit
def _iq2_xs(tables: tl.tensor, block: tl.tensor, octet: tl.tensor) -> "Decoded":
    both = field_at(block, 2, octet, 16)
    low, high = _wide_entry(tables, both & 511)
    low, high = _signed(tables, low, high, both >> 9)
    scale = half_at(block, 0) * 0.125 * _odd(field_at(block, 66, octet >> 1, 4))
    return low, high, 0, scale, 0.0


@triton.jit
def _iq2_s(tables: tl.tensor, block: tl.tensor, octet: tl.tensor) -> "Decoded":
    index = field_at(block, 2, octet, 8) | field_at(block, 66, octet, 2) << 8
    low, high = _wide_entry(tables, index)
    low, high = _signed(tables + _EIGHT_SIGNS, low, high, field_at(block, 34, octet, 8))
    scale = half_at(block, 0) * 0.125 * _odd(field_at(block, 74, octet >> 1, 4))
    return low, high, 0, scale, 0.0


@triton.jit
def _iq3_s(tables: tl.tensor, block: tl.tensor, octet: tl.tensor) -> "Decoded":
    two, ninth = field_at(block, 2, octet, 16), field_at(block, 66, octet, 2)
    low = _entry(tables, two & 255 | (ninth & 1) << 8)
    high = _entry(tables, two >> 8 | (ninth & 2) << 7)
    low, high = _signed(tables + _EIGHT_SIGNS, low, high, field_at(block, 74, octet, 8))
    scale = half_at(block, 0) * _odd(field_at(block, 106, octet >> 2, 4))
    return low, high, 0, scale, 0.0


@triton.jit
def _iq1_entry(tables: tl.tensor, index: tl.tensor) -> "Codes":
    """In eighths, from −9. The index's twelfth bit says that an eighth is taken, not added."""
    nibbles, offset = _entry(tables, index & 2047), (2 - (index >> 10 & 2)) * 0x01010101
    return (nibbles & 0x03030303) * 8 + offset, nibbles >> 1 & 0x18181818 | offset


@triton.jit
def _iq1_s(tables: tl.tensor, block: tl.tensor, octet: tl.tensor) -> "Decoded":
    rest = field_at(block, 34, octet >> 2, 16)
    top = rest >> 3 * (octet & 3) & 7 | rest >> 12 & 8
    low, high = _iq1_entry(tables, field_at(block, 2, octet, 8) | top << 8)
    return low, high, 9, half_at(block, 0) * 0.125 * _odd(rest >> 12 & 7), 0.0


@triton.jit
def _iq1_m(tables: tl.tensor, block: tl.tensor, octet: tl.tensor) -> "Decoded":
    index = field_at(block, 0, octet, 8) | field_at(block, 32, octet, 4) << 8
    low, high = _iq1_entry(tables, index)
    first, second = word_at(block, 48), word_at(block, 48, 1)
    d = first >> 12 & 15 | first >> 24 & 0xF0 | second >> 4 & 0xF00 | second >> 16 & 0xF000
    number = tl.where(octet < 16, first, second) >> 2 * (octet & 8) + 3 * (octet >> 1 & 3) & 7
    return low, high, 9, from_half(d) * 0.125 * _odd(number), 0.0


@triton.jit
def _levels(tables: tl.tensor, nibbles: tl.tensor) -> tl.tensor:
    """The table gives two levels at once."""
    pairs = nibbles | nibbles >> 4
    return _entry(tables, pairs & 255) | _entry(tables, pairs >> 16 & 255) << 16


@triton.jit
def _looked_up(
    tables: tl.tensor,
    block: tl.tensor,
    octet: tl.tensor,
    at: int,
    scale: tl.tensor,
) -> "Decoded":
    low, high = bit_planes(block, at, octet, 4, 16)
    return _levels(tables, low), _levels(tables, high), 0, scale, 0.0


@triton.jit
def _iq4_xs(tables: tl.tensor, block: tl.tensor, octet: tl.tensor) -> "Decoded":
    first, part = word_at(block, 0), octet >> 2
    number = field_at(block, 4, part, 4) | (first >> 16 + 2 * part & 3) << 4
    return _looked_up(tables, block, octet, 8, from_half(first) * (number - 32).to(tl.float32))


@triton.jit
def _e2m1_doubled(nibbles: tl.tensor) -> tl.tensor:
    """From −12. Sizes 0 to 7 stand for 0, 1, 2, 3, 4, 6, 8 and 12."""
    over_four = nibbles & (nibbles >> 2 & 0x01010101) * 3
    sizes = (nibbles & 0x07070707) + over_four + (over_four & over_four << 1 & 0x02020202)
    negative = nibbles >> 3 & 0x01010101
    return (sizes ^ negative * 15) + 0x0C0C0C0C - negative * 15


@triton.jit
def _mxfp4(block: tl.tensor, octet: tl.tensor) -> "Decoded":
    e = tl.load(block).to(tl.int32) & 255
    # 2^(e − 128), which is subnormal for the two smallest.
    scale = tl.maximum((e - 1) * (1 << 23), e + 1 << 21).to(tl.float32, bitcast=True)
    low, high = bit_planes(block, 1, octet, 4, 16)
    return _e2m1_doubled(low), _e2m1_doubled(high), 12, scale, 0.0


@triton.jit
def _two_bit_codes(byte: tl.tensor) -> tl.tensor:
    halves = byte | byte << 12
    return (halves | halves << 6) & 0x03030303


@triton.jit
def _q2_0(block: tl.tensor, octet: tl.tensor) -> "Decoded":
    codes = field_at(block, 2, octet, 16)
    return _two_bit_codes(codes & 255), _two_bit_codes(codes >> 8), 1, half_at(block, 0), 0.0


@triton.jit
def _q4_or_q5(
    block: tl.tensor, octet: tl.tensor, BITS: tl.constexpr, AT: tl.constexpr
) -> "Decoded":
    """The codes start AT byte 2, or at 4 after a minimum."""
    low, high = bit_planes(block, AT + 4 * (BITS - 4), octet, 4, 16)
    if BITS == 5:
        fifth = field_at(block, AT, octet, 8)
        low, high = low | spread(fifth) << 4, high | spread(fifth >> 4) << 4
    zero = (AT == 2) * (1 << BITS - 1)
    return low, high, zero, half_at(block, 0), half_at(block, AT - 2)


@triton.jit
def _q8_0(block: tl.tensor, octet: tl.tensor) -> "Decoded":
    low, high = word_at(block, 2 + 8 * octet), word_at(block, 2 + 8 * octet, 1)
    return low, high, 0, half_at(block, 0), 0.0


@triton.jit
def _q2_k(block: tl.tensor, octet: tl.tensor) -> "Decoded":
    low, high = bit_planes(block, 16, octet, 2, 32)
    both = field_at(block, 0, octet >> 1, 8)
    scale = half_at(block, 80) * (both & 15).to(tl.float32)
    return low, high, 0, scale, half_at(block, 82) * (both >> 4).to(tl.float32) * -1.0


@triton.jit
def _q3_k(block: tl.tensor, octet: tl.tensor) -> "Decoded":
    low, high = bit_planes(block, 32, octet, 2, 32)
    low_top, high_top = bit_planes(block, 0, octet, 1, 32)
    i = octet >> 1
    number = field_at(block, 96, (i & 7) * 2 + (i >> 3), 4)
    number |= field_at(block, 104, (i & 3) * 4 + (i >> 2), 2) << 4
    scale = half_at(block, 108) * (number - 32).to(tl.float32)
    return low | low_top << 2, high | high_top << 2, 4, scale, 0.0


@triton.jit
def _six_bit_number(block: tl.tensor, part: tl.tensor, which: int) -> tl.tensor:
    """A part's scale, or with `which` as 1 its minimum."""
    first = field_at(block, 4 + 4 * which, part & 3, 8)
    nibble = word_at(block, 12) >> 8 * (part & 3) + 4 * which & 15
    return tl.where(part < 4, first & 63, first >> 6 << 4 | nibble).to(tl.float32)


@triton.jit
def _q4_k_or_q5_k(block: tl.tensor, octet: tl.tensor, BITS: tl.constexpr) -> "Decoded":
    low, high = bit_planes(block, 16 + 32 * (BITS - 4), octet, 4, 32)
    if BITS == 5:
        low_top, high_top = bit_planes(block, 16, octet, 1, 32)
        low, high = low | low_top << 4, high | high_top << 4
    scale = half_at(block, 0) * _six_bit_number(block, octet >> 2, 0)
    minimum = half_at(block, 2) * _six_bit_number(block, octet >> 2, 1) * -1.0
    return low, high, 0, scale, minimum


@triton.jit
def _q6_k(block: tl.tensor, octet: tl.tensor) -> "Decoded":
    low, high = bit_planes(block, 0, octet, 4, 64)
    low_top, high_top = bit_planes(block, 128, octet, 2, 32)
    number = (field_at(block, 192, octet >> 1, 8) ^ 128) - 128
    scale = half_at(block, 208) * number.to(tl.float32)
    return low | low_top << 4, high | high_top << 4, 32, scale, 0.0


@triton.jit
def decode(
    tables: tl.tensor, block: tl.tensor, octet: tl.tensor, FORMAT: tl.constexpr
) -> "Decoded":
    # By name, because Triton 3.2 cannot launch a kernel with a function for an argument.
    if FORMAT == "IQ2_XXS":
        low, high, zero, scale, minimum = _iq2_xxs(tables, block, octet)
    elif FORMAT == "IQ2_XS":
        low, high, zero, scale, minimum = _iq2_xs(tables, block, octet)
    elif FORMAT == "IQ2_S":
        low, high, zero, scale, minimum = _iq2_s(tables, block, octet)
    elif FORMAT == "IQ3_XXS":
        low, high, zero, scale, minimum = _iq3_xxs(tables, block, octet)
    elif FORMAT == "IQ3_S":
        low, high, zero, scale, minimum = _iq3_s(tables, block, octet)
    elif FORMAT == "IQ1_S":
        low, high, zero, scale, minimum = _iq1_s(tables, block, octet)
    elif FORMAT == "IQ1_M":
        low, high, zero, scale, minimum = _iq1_m(tables, block, octet)
    elif FORMAT == "IQ4_XS":
        low, high, zero, scale, minimum = _iq4_xs(tables, block, octet)
    elif FORMAT == "MXFP4":
        low, high, zero, scale, minimum = _mxfp4(block, octet)
    elif FORMAT == "IQ4_NL":
        low, high, zero, scale, minimum = _looked_up(tables, block, octet, 2, half_at(block, 0))
    elif FORMAT == "Q2_0":
        low, high, zero, scale, minimum = _q2_0(block, octet)
    elif FORMAT == "Q8_0":
        low, high, zero, scale, minimum = _q8_0(block, octet)
    elif FORMAT == "Q2_K":
        low, high, zero, scale, minimum = _q2_k(block, octet)
    elif FORMAT == "Q3_K":
        low, high, zero, scale, minimum = _q3_k(block, octet)
    elif FORMAT == "Q6_K":
        low, high, zero, scale, minimum = _q6_k(block, octet)
    elif FORMAT == "Q4_0":
        low, high, zero, scale, minimum = _q4_or_q5(block, octet, 4, 2)
    elif FORMAT == "Q4_1":
        low, high, zero, scale, minimum = _q4_or_q5(block, octet, 4, 4)
    elif FORMAT == "Q5_0":
        low, high, zero, scale, minimum = _q4_or_q5(block, octet, 5, 2)
    elif FORMAT == "Q5_1":
        low, high, zero, scale, minimum = _q4_or_q5(block, octet, 5, 4)
    elif FORMAT == "Q4_K":
        low, high, zero, scale, minimum = _q4_k_or_q5_k(block, octet, 4)
    elif FORMAT == "Q5_K":
        low, high, zero, scale, minimum = _q4_k_or_q5_k(block, octet, 5)
    return low, high, zero, scale, minimum


@cache
def decoding(format: BlockFormat, device: str) -> dict[str, Any]:
    """The keywords that tell a kernel its format."""
    entries = codebook(format.name).numpy()
    if format.name.startswith("IQ1"):
        entries = entries[:, :4] + 1 | entries[:, 4:] + 1 << 4
    elif entries.shape == (16, 1):
        pair = np.arange(256)
        entries = np.pad(np.c_[entries[pair % 16], entries[pair // 16]], ((0, 0), (0, 2)))
    bits = np.r_[sign_patterns().numpy(), np.arange(256)][:, None] >> np.arange(8) & 1
    signs = (bits[:, :4] | bits[:, 4:] << 4).astype(np.uint8).view(np.int32)[:, 0]
    words = np.r_[signs, np.resize(entries, entries.size // 4 * 4).view(np.int32)]
    return {
        "tables": torch.from_numpy(words).to(device),
        "FORMAT": format.name,
        "HAS_MINIMUMS": format.has_minimums,
        "BLOCK_OCTETS": format.block_values // 8,
        "BLOCK_LENGTH": format.block_bytes // gcd(format.block_bytes, 4),
    }


def has_signed_codes(format: BlockFormat) -> bool:
    """Whether its decoder may give a negative byte."""
    return format.name.startswith(("IQ2", "IQ3", "IQ4", "Q8"))


def as_integers(blocks: Tensor, format: BlockFormat) -> Tensor:
    """The bytes as the decoders take them. They are copied if scattered or misaligned."""
    size, flat = gcd(format.block_bytes, 4), blocks.contiguous().view(-1)
    aligned = flat.data_ptr() % size == flat.storage_offset() % size == 0
    return (flat if aligned else flat.clone()).view(_INTEGERS[size])
