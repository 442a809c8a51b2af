"""One decoder for each of ggml's formats.

Work is laid out as [octets, 8], where an octet is eight neighbouring values. A decoder gets the
offset of each octet's block in `data`, and the octet's place in that block, both as columns.
Nothing is masked: callers clamp what lies outside to something that exists.

Bytes come as int8 and all arithmetic is int32, since not every chip has unsigned integers. Every
product is exact, and they are taken in ggml's order, so that zeros get its signs.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hwbench_portable.quant_formats import IQ1_M_DELTA, Format, codebook, sign_patterns

# `tables` holds the sign patterns, and from here on the codebook.
_CODEBOOK = tl.constexpr(128)
_DELTA = tl.constexpr(IQ1_M_DELTA)


@triton.jit
def _byte(data: tl.tensor, at: tl.tensor) -> tl.tensor:
    return tl.load(data + at).to(tl.int32) & 255


@triton.jit
def _word(data: tl.tensor, at: tl.tensor) -> tl.tensor:
    return _byte(data, at) | _byte(data, at + 1) << 8


@triton.jit
def _field(data: tl.tensor, at: tl.tensor, index: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Of fields that are packed from `at` on, lowest first."""
    bit = index * BITS
    return _byte(data, at + (bit >> 3)) >> (bit & 7) & (1 << BITS) - 1


@triton.jit
def _from_bits(word: tl.tensor) -> tl.tensor:
    # Made negative first, for chips whose narrowing saturates.
    return (word - (word >> 15 << 16)).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def half_at(data: tl.tensor, at: tl.tensor) -> tl.tensor:
    return _from_bits(_word(data, at))


@triton.jit
def _entry(tables: tl.tensor, at: tl.tensor) -> tl.tensor:
    return tl.load(tables + (at + _CODEBOOK)).to(tl.float32)


@triton.jit
def _signed(values: tl.tensor, signs: tl.tensor, lane: tl.tensor) -> tl.tensor:
    return values * (1 - 2 * (signs >> lane & 1)).to(tl.float32)


@triton.jit
def _xxs(
    data: tl.tensor,
    tables: tl.tensor,
    at: tl.tensor,
    octet: tl.tensor,
    lane: tl.tensor,
    values: tl.tensor,
) -> tl.tensor:
    """The 32 bits at `at` are four sign patterns of seven bits, and a scale."""
    bit = 7 * (octet & 3)
    signs = _byte(tables, _word(data, at + (bit >> 3)) >> (bit & 7) & 127)
    return ((_byte(data, at + 3) >> 4).to(tl.float32) + 0.5) * _signed(values, signs, lane)


@triton.jit
def _iq2_xxs(
    data: tl.tensor, tables: tl.tensor, block: tl.tensor, octet: tl.tensor, lane: tl.tensor
) -> tl.tensor:
    at = block + 2 + 8 * (octet >> 2)
    values = _entry(tables, 8 * _byte(data, at + (octet & 3)) + lane)
    return half_at(data, block) * 0.25 * _xxs(data, tables, at + 4, octet, lane, values)


@triton.jit
def _iq3_xxs(
    data: tl.tensor, tables: tl.tensor, block: tl.tensor, octet: tl.tensor, lane: tl.tensor
) -> tl.tensor:
    values = _entry(tables, 4 * _byte(data, block + 2 + 2 * octet + (lane >> 2)) + (lane & 3))
    at = block + 66 + 4 * (octet >> 2)
    return half_at(data, block) * 0.5 * _xxs(data, tables, at, octet, lane, values)


@triton.jit
def _iq2_xs(
    data: tl.tensor, tables: tl.tensor, block: tl.tensor, octet: tl.tensor, lane: tl.tensor
) -> tl.tensor:
    word = _word(data, block + 2 + 2 * octet)
    values = _signed(_entry(tables, 8 * (word & 511) + lane), _byte(tables, word >> 9), lane)
    factor = _field(data, block + 66, octet >> 1, 4).to(tl.float32) + 0.5
    return half_at(data, block) * factor * 0.25 * values


@triton.jit
def _iq2_s(
    data: tl.tensor, tables: tl.tensor, block: tl.tensor, octet: tl.tensor, lane: tl.tensor
) -> tl.tensor:
    index = _byte(data, block + 2 + octet) | _field(data, block + 66, octet, 2) << 8
    values = _signed(_entry(tables, 8 * index + lane), _byte(data, block + 34 + octet), lane)
    factor = _field(data, block + 74, octet >> 1, 4).to(tl.float32) + 0.5
    return half_at(data, block) * factor * 0.25 * values


@triton.jit
def _iq3_s(
    data: tl.tensor, tables: tl.tensor, block: tl.tensor, octet: tl.tensor, lane: tl.tensor
) -> tl.tensor:
    high = _field(data, block + 66, octet, 2) >> (lane >> 2) & 1
    index = _byte(data, block + 2 + 2 * octet + (lane >> 2)) | high << 8
    values = _signed(_entry(tables, 4 * index + (lane & 3)), _byte(data, block + 74 + octet), lane)
    factor = 2 * _field(data, block + 106, octet >> 2, 4) + 1
    return half_at(data, block) * factor.to(tl.float32) * values


@triton.jit
def _iq1_m(
    data: tl.tensor, tables: tl.tensor, block: tl.tensor, octet: tl.tensor, lane: tl.tensor
) -> tl.tensor:
    scale = _byte(data, block + 49) >> 4
    for nibble in tl.static_range(1, 4):
        scale |= _byte(data, block + (49 + 2 * nibble)) >> 4 << 4 * nibble
    factor = 2 * (_word(data, block + 48 + 2 * (octet >> 3)) >> 3 * (octet >> 1 & 3) & 7) + 1
    high = _field(data, block + 32, octet, 4)
    values = _entry(tables, 8 * (_byte(data, block + octet) | (high & 7) << 8) + lane)
    delta = (1 - 2 * (high >> 3)).to(tl.float32) * _DELTA
    return _from_bits(scale) * factor.to(tl.float32) * (values + delta)


@triton.jit
def _nibbles(
    data: tl.tensor, tables: tl.tensor, block: tl.tensor, octet: tl.tensor, lane: tl.tensor
) -> tl.tensor:
    """From codes that start at `block`. Of each 16 bytes, the low nibbles come first."""
    codes = _byte(data, block + 16 * (octet >> 2) + 8 * (octet & 1) + lane)
    return _entry(tables, codes >> 2 * (octet & 2) & 15)


@triton.jit
def _iq4_nl(
    data: tl.tensor, tables: tl.tensor, block: tl.tensor, octet: tl.tensor, lane: tl.tensor
) -> tl.tensor:
    return half_at(data, block) * _nibbles(data, tables, block + 2, octet, lane)


@triton.jit
def _iq4_xs(
    data: tl.tensor, tables: tl.tensor, block: tl.tensor, octet: tl.tensor, lane: tl.tensor
) -> tl.tensor:
    factor = _field(data, block + 4, octet >> 2, 4) | _field(data, block + 2, octet >> 2, 2) << 4
    scale = half_at(data, block) * (factor - 32).to(tl.float32)
    return scale * _nibbles(data, tables, block + 8, octet, lane)


@triton.jit
def _q2_0(
    data: tl.tensor, tables: tl.tensor, block: tl.tensor, octet: tl.tensor, lane: tl.tensor
) -> tl.tensor:
    codes = _word(data, block + 2 + 2 * octet) >> 2 * lane & 3
    return half_at(data, block) * (codes - 1).to(tl.float32)


@triton.jit
def decode(
    data: tl.tensor, tables: tl.tensor, block: tl.tensor, octet: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    # By name, because Triton 3.2 cannot launch a kernel with a function for an argument.
    lane = tl.arange(0, 8)[None, :]
    if FORMAT == "IQ2_XXS":
        values = _iq2_xxs(data, tables, block, octet, lane)
    elif FORMAT == "IQ2_XS":
        values = _iq2_xs(data, tables, block, octet, lane)
    elif FORMAT == "IQ3_XXS":
        values = _iq3_xxs(data, tables, block, octet, lane)
    elif FORMAT == "IQ4_NL":
        values = _iq4_nl(data, tables, block, octet, lane)
    elif FORMAT == "IQ3_S":
        values = _iq3_s(data, tables, block, octet, lane)
    elif FORMAT == "IQ2_S":
        values = _iq2_s(data, tables, block, octet, lane)
    elif FORMAT == "IQ4_XS":
        values = _iq4_xs(data, tables, block, octet, lane)
    elif FORMAT == "IQ1_M":
        values = _iq1_m(data, tables, block, octet, lane)
    elif FORMAT == "Q2_0":
        values = _q2_0(data, tables, block, octet, lane)
    return values


@cache
def decoding(format: Format, device: str) -> dict[str, Any]:
    """The keywords that tell a kernel its format."""
    tables = torch.cat([sign_patterns().view(torch.int8), codebook(format.name).flatten()])
    return {
        "tables": tables.to(device),
        "FORMAT": format.name,
        "BLOCK_OCTETS": format.block_values // 8,
        "BLOCK_BYTES": format.block_bytes,
    }


def signed_bytes(blocks: Tensor) -> Tensor:
    return blocks.contiguous().view(torch.int8)
