"""The ops on ggml's blocks. Weights are decoded to float32, and then multiplied."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from hwbench_portable import quant_formats
from hwbench_portable.quant_formats import IQ1_DELTA, Q8_1, format_named
from hwbench_portable.torch_kernels import _full_precision

# Eager decoding holds several temporaries of this many values.
_MOST_AT_ONCE = 1 << 25


# These two are constants to torch.compile, which cannot trace the code that makes them.
@torch.compiler.assume_constant_result
def _codebook(name: str, device: str) -> Tensor:
    return quant_formats.codebook(name, device)


@torch.compiler.assume_constant_result
def _sign_patterns(device: str) -> Tensor:
    return quant_formats.sign_patterns(device)


class _Blocks:
    """Reads a field for each octet, or run of eight values, of every block."""

    def __init__(self, blocks: Tensor, name: str) -> None:
        format = format_named(name)
        self.name, self.bytes = name, blocks.reshape(-1, format.block_bytes).int()
        self.octet = torch.arange(format.block_values // 8, device=blocks.device)[:, None]
        self.lane = torch.arange(8, device=blocks.device)

    def field(self, bit: Tensor, width: int) -> Tensor:
        """The unsigned number that starts at this bit of each block."""
        byte = bit // 8
        following = (byte + 1).clamp(max=self.bytes.shape[1] - 1)
        word = self.bytes[:, byte] | self.bytes[:, following] << 8
        return word >> (bit % 8).int() & (1 << width) - 1

    def scale(self, at: int = 0) -> Tensor:
        return _half(self.bytes[:, at, None, None] | self.bytes[:, at + 1, None, None] << 8)

    def codes(self, start: int, width: int, run: int) -> Tensor:
        """Each value's field. Bytes come in runs, which give all their lowest fields first."""
        value, fields = 8 * self.octet + self.lane, 8 // width
        byte = start + value // (run * fields) * run + value % run
        return self.bytes[:, byte] >> (value // run % fields * width).int() & (1 << width) - 1

    def entry(self, index: Tensor) -> Tensor:
        return _codebook(self.name, str(index.device))[index].flatten(2).float()

    def signed(self, entry: Tensor, signs: Tensor) -> Tensor:
        # Ascend's shifts give the shape and dtype of their left operand, and do not broadcast it.
        bits = signs.expand_as(entry) >> self.lane.int()
        return torch.where(bits & 1 == 1, -entry, entry)

    def pattern(self, bit: Tensor) -> Tensor:
        return _sign_patterns(str(bit.device))[self.field(bit, 7)].int()


def _half(word: Tensor) -> Tensor:
    return word.short().view(torch.float16).float()


def _xxs(b: _Blocks, index: Tensor, word: Tensor, unit: float) -> Tensor:
    entry = b.signed(b.entry(index), b.pattern(word + 7 * (b.octet % 4)))
    return b.scale() * (b.field(word + 28, 4) + 0.5) * unit * entry


def _iq2_xxs(b: _Blocks) -> Tensor:
    start = 16 + 64 * (b.octet // 4)
    return _xxs(b, b.field(start + 8 * (b.octet % 4), 8), start + 32, 0.25)


def _iq3_xxs(b: _Blocks) -> Tensor:
    index = b.field(16 + 16 * b.octet + 8 * b.lane[:2], 8)
    return _xxs(b, index, 8 * 66 + 32 * (b.octet // 4), 0.5)


def _iq2_xs(b: _Blocks) -> Tensor:
    entry = b.signed(b.entry(b.field(16 + 16 * b.octet, 9)), b.pattern(25 + 16 * b.octet))
    return b.scale() * (b.field(8 * 66 + 4 * (b.octet // 2), 4) + 0.5) * 0.25 * entry


def _iq2_s(b: _Blocks) -> Tensor:
    index = b.field(16 + 8 * b.octet, 8) | b.field(8 * 66 + 2 * b.octet, 2) << 8
    entry = b.signed(b.entry(index), b.field(8 * (34 + b.octet), 8))
    return b.scale() * (b.field(8 * 74 + 4 * (b.octet // 2), 4) + 0.5) * 0.25 * entry


def _iq3_s(b: _Blocks) -> Tensor:
    quartet = 2 * b.octet + b.lane[:2]
    index = b.field(16 + 8 * quartet, 8) | b.field(8 * 66 + quartet, 1) << 8
    entry = b.signed(b.entry(index), b.field(8 * (74 + b.octet), 8))
    return b.scale() * (2 * b.field(8 * 106 + 4 * (b.octet // 4), 4) + 1) * entry


def _iq1_m(b: _Blocks) -> Tensor:
    nibbles = b.field(8 * 48 + 12 + 16 * b.lane[None, :4], 4)
    scale = _half((nibbles << 4 * b.lane[:4].int()).sum(-1, keepdim=True))
    high = b.field(8 * 32 + 4 * b.octet, 4)
    entry = b.entry(b.field(8 * b.octet, 8) | (high & 7) << 8)
    factor = 2 * b.field(8 * 48 + 16 * (b.octet // 8) + 3 * (b.octet // 2 % 4), 3) + 1
    return scale * factor * (entry + torch.where(high < 8, IQ1_DELTA, -IQ1_DELTA))


def _iq1_s(b: _Blocks) -> Tensor:
    word = 8 * 34 + 16 * (b.octet // 4)
    entry = b.entry(b.field(16 + 8 * b.octet, 8) | b.field(word + 3 * (b.octet % 4), 3) << 8)
    delta = torch.where(b.field(word + 15, 1) == 0, IQ1_DELTA, -IQ1_DELTA)
    return b.scale() * (2 * b.field(word + 12, 3) + 1) * (entry + delta)


def _iq4(b: _Blocks, start: int) -> Tensor:
    return b.entry(b.codes(start, 4, 16))


def _iq4_xs(b: _Blocks) -> Tensor:
    factor = b.field(32 + 4 * (b.octet // 4), 4) | b.field(16 + 2 * (b.octet // 4), 2) << 4
    return b.scale() * (factor - 32) * _iq4(b, 8)


def _mxfp4(b: _Blocks) -> Tensor:
    e = b.bytes[:, :1, None]
    # 2^(e − 128), which is subnormal for the two smallest.
    return torch.maximum(e - 1 << 23, e + 1 << 21).view(torch.float32) * _iq4(b, 1)


def _q5(b: _Blocks, start: int) -> Tensor:
    return b.codes(start + 4, 4, 16) | b.codes(start, 1, 1) << 4


def _signed_byte(byte: Tensor) -> Tensor:
    return byte - (byte >> 7 << 8)


def _q2_k(b: _Blocks) -> Tensor:
    both = b.bytes[:, b.octet // 2]
    return b.scale(80) * (both & 15) * b.codes(16, 2, 32) - b.scale(82) * (both >> 4)


def _q3_k(b: _Blocks) -> Tensor:
    i = b.octet // 2
    low = b.field(8 * (96 + i % 8) + 4 * (i // 8), 4)
    factor = (low | b.field(8 * (104 + i % 4) + 2 * (i // 4), 2) << 4) - 32
    return b.scale(108) * factor * ((b.codes(32, 2, 32) | b.codes(0, 1, 32) << 2) - 4)


def _with_six_bit_scales(b: _Blocks, codes: Tensor) -> Tensor:
    part = b.octet // 4
    nibbles = b.bytes[:, 12 + part % 4]
    scale, minimum = (
        torch.where(part < 4, first & 63, first >> 6 << 4 | low)
        for first, low in (
            (b.bytes[:, 4 + part % 4], nibbles & 15),
            (b.bytes[:, 8 + part % 4], nibbles >> 4),
        )
    )
    return b.scale() * scale * codes - b.scale(2) * minimum


def _q6_k(b: _Blocks) -> Tensor:
    codes = b.codes(0, 4, 64) | b.codes(128, 2, 32) << 4
    return b.scale(208) * _signed_byte(b.bytes[:, 192 + b.octet // 2]) * (codes - 32)


_DECODERS: dict[str, Callable[[_Blocks], Tensor]] = {
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ3_XXS": _iq3_xxs,
    "IQ4_NL": lambda b: b.scale() * _iq4(b, 2),
    "IQ3_S": _iq3_s,
    "IQ2_S": _iq2_s,
    "IQ4_XS": _iq4_xs,
    "IQ1_M": _iq1_m,
    "Q2_0": lambda b: b.scale() * (b.codes(2, 2, 1) - 1),
    "Q4_0": lambda b: b.scale() * (b.codes(2, 4, 16) - 8),
    "Q4_1": lambda b: b.scale() * b.codes(4, 4, 16) + b.scale(2),
    "Q5_0": lambda b: b.scale() * (_q5(b, 2) - 16),
    "Q5_1": lambda b: b.scale() * _q5(b, 4) + b.scale(2),
    "Q8_0": lambda b: b.scale() * _signed_byte(b.codes(2, 8, 1)),
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": lambda b: _with_six_bit_scales(b, b.codes(16, 4, 32)),
    "Q5_K": lambda b: _with_six_bit_scales(b, b.codes(48, 4, 32) | b.codes(16, 1, 32) << 4),
    "Q6_K": _q6_k,
    "IQ1_S": _iq1_s,
    "MXFP4": _mxfp4,
}


def _by_rows(blocks: Tensor, format: str, use: Callable[[Tensor], Tensor], axis: int) -> Tensor:
    k = quant_formats.decoded_shape(blocks, format_named(format))[1]
    step = len(blocks) if torch.compiler.is_compiling() else _MOST_AT_ONCE // max(k, 1) + 1
    parts = [
        use(_DECODERS[format](_Blocks(rows, format)).reshape(len(rows), k))
        for rows in blocks.split(step)
    ]
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def dequantize(blocks: Tensor, format: str) -> Tensor:
    return _by_rows(blocks, format, lambda values: values, 0)


def quantize_q8_1(x: Tensor) -> Tensor:
    shape = quant_formats.quantised_shape(x)
    values = x.reshape(-1, Q8_1.block_values)
    d = values.abs().amax(1) / 127
    codes = torch.where(d[:, None] > 0, values / d[:, None], 0).round().to(torch.int8)
    head = torch.stack([d, values.sum(1)], 1).half().view(torch.int8)
    return torch.cat([head, codes], 1).view(torch.uint8).reshape(shape)


def _activations(x: Tensor) -> Tensor:
    blocks = x.reshape(-1, Q8_1.block_bytes)
    d = _half(blocks[:, :1].int() | blocks[:, 1:2].int() << 8)
    values = x.shape[1] // Q8_1.block_bytes * Q8_1.block_values
    return (d * blocks[:, 4:].view(torch.int8)).reshape(len(x), values)


def _product(x: Tensor, weights: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        return x @ weights.T
    with _full_precision():
        return x @ weights.T


def quant_matvec(weights: Tensor, x: Tensor, format: str) -> Tensor:
    quant_formats.matvec_shape(weights, x, format_named(format))
    return _by_rows(weights, format, partial(_product, _activations(x)), 1)


def expert_grouped(
    blobs: list[Tensor],
    starts: Tensor,
    n_groups: Tensor,
    tokens: Tensor,
    dest: Tensor,
    x: Tensor,
    out: Tensor,
    gate_format: str,
    down_format: str,
) -> Tensor:
    """It waits for the group counts, as a loop over experts in PyTorch does."""
    gate = format_named(gate_format)
    hidden, ff = quant_formats.expert_shape(blobs, x, out, gate, format_named(down_format))
    edges, split = starts.tolist(), 2 * ff * gate.row_bytes(hidden)
    for blob, first, end in zip(blobs[: int(n_groups)], edges, edges[1:], strict=False):
        if first < end:
            rows = x[tokens[first:end]]
            g, u = quant_matvec(blob[:split].view(2 * ff, -1), rows, gate_format).chunk(2, 1)
            middle = quantize_q8_1(functional.silu(g) * u)
            out[dest[first:end]] = quant_matvec(blob[split:].view(hidden, -1), middle, down_format)
    return out
