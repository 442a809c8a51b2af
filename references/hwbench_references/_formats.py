"""ggml's weight formats: the references' own decoder, and random blocks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from hwbench import Input
from hwbench_references._arithmetic import drawn_below

Draw = Callable[[Input], Tensor]
# The exponent fields of the float16 scales that are drawn. The usual ones are 2^-13 to 2^-6.
USUAL_SCALES, SUBNORMAL_SCALES, ANY_SCALES = range(2, 9), range(1), range(31)


@cache
def _table(name: str, device: torch.device) -> Tensor:
    from gguf import quants

    if name == "signs":
        patterns = torch.tensor(list(quants.IQ2_XXS.ksigns))
        return _signs(patterns[:, None]).to(device)
    if name == "IQ4":
        return torch.tensor(quants.IQ4_NL.kvalues).float()[:, None].to(device)
    if name == "delta":
        return (torch.tensor([[1.0], [-1.0]]) * float(quants.IQ1_M.delta)).to(device)
    source = getattr(quants, name)
    source.init_grid()
    return torch.tensor(source.grid[0, 0]).to(device)


def _looked_up(name: str, indices: Tensor) -> Tensor:
    return torch.nn.functional.embedding(indices, _table(name, indices.device)).flatten(1)


def _split(words: Tensor, width: int, count: int) -> Tensor:
    """The lowest `count` fields of `width` bits in each word, lowest first."""
    shifts = torch.arange(0, width * count, width, device=words.device, dtype=words.dtype)
    return (words[..., None] >> shifts & (1 << width) - 1).flatten(1)


def _words(data: Tensor, size: int) -> Tensor:
    """Little-endian integers of `size` bytes."""
    shifts = torch.arange(0, 8 * size, 8, device=data.device)
    return (data.flatten(1).unflatten(1, (-1, size)).long() << shifts).sum(-1)


def _signs(bits: Tensor) -> Tensor:
    return 1.0 - 2 * _split(bits, 1, 8).float()


def _scaled(values: Tensor, factors: Tensor) -> Tensor:
    """Each factor serves an equal share of a block."""
    return (values.unflatten(1, (factors.shape[1], -1)) * factors[..., None].float()).flatten(1)


# Each takes int32 [blocks, bytes], and gives the values in units of the block's float16 scale.


def _iq2_xxs(b: Tensor) -> Tensor:
    indices, rest = b[:, 2:].unflatten(1, (8, 2, 4)).unbind(2)
    return _with_signs_and_scale(_looked_up("IQ2_XXS", indices), _words(rest, 4)) / 4


def _iq3_xxs(b: Tensor) -> Tensor:
    return _with_signs_and_scale(_looked_up("IQ3_XXS", b[:, 2:66]), _words(b[:, 66:], 4)) / 2


def _with_signs_and_scale(entries: Tensor, words: Tensor) -> Tensor:
    return _scaled(entries * _looked_up("signs", _split(words, 7, 4)), (words >> 28) + 0.5)


def _iq2_xs(b: Tensor) -> Tensor:
    words = _words(b[:, 2:66], 2)
    entries = _looked_up("IQ2_XS", words % 512) * _looked_up("signs", words // 512)
    return _scaled(entries, (_split(b[:, 66:], 4, 2) + 0.5) / 4)


def _iq2_s(b: Tensor) -> Tensor:
    entries = _looked_up("IQ2_S", b[:, 2:34] + 256 * _split(b[:, 66:74], 2, 4))
    return _scaled(entries * _signs(b[:, 34:66]), (_split(b[:, 74:], 4, 2) + 0.5) / 4)


def _iq3_s(b: Tensor) -> Tensor:
    entries = _looked_up("IQ3_S", b[:, 2:66] + 256 * _split(b[:, 66:74], 1, 8))
    return _scaled(entries * _signs(b[:, 74:106]), 2 * _split(b[:, 106:], 4, 2) + 1)


def _iq1_m(b: Tensor) -> Tensor:
    nibbles = _split(b[:, 32:48], 4, 2)
    entries = _looked_up("IQ1_M", b[:, :32] + 256 * (nibbles % 8)).unflatten(1, (32, 8))
    shifted = entries + _looked_up("delta", nibbles // 8)[..., None]
    return _scaled(shifted.flatten(1), 2 * _split(_words(b[:, 48:], 2), 3, 4) + 1)


def _iq4(codes: Tensor) -> Tensor:
    """Of each 16 bytes, the low nibbles come first."""
    runs = codes.unflatten(1, (-1, 16))
    return _looked_up("IQ4", torch.cat([runs & 15, runs >> 4], -1))


def _iq4_xs(b: Tensor) -> Tensor:
    return _scaled(_iq4(b[:, 8:]), _split(b[:, 4:8], 4, 2) + 16 * _split(b[:, 2:4], 2, 4) - 32)


@dataclass(frozen=True)
class Format:
    ggml_id: int
    block_values: int
    block_bytes: int
    steps: Callable[[Tensor], Tensor]
    truncated: bool = False
    """Whether ggml's CUDA kernel applies its fractional sub-block scales by integer division."""
    scattered_scale: bool = False
    """Whether the scale is the top nibbles of the last four words, and not the first word."""

    def row_bytes(self, k: int) -> int:
        return k // self.block_values * self.block_bytes


FORMATS = {
    "IQ2_XXS": Format(16, 256, 66, _iq2_xxs, truncated=True),
    "IQ2_XS": Format(17, 256, 74, _iq2_xs, truncated=True),
    "IQ3_XXS": Format(18, 256, 98, _iq3_xxs, truncated=True),
    "IQ4_NL": Format(20, 32, 18, lambda b: _iq4(b[:, 2:])),
    "IQ3_S": Format(21, 256, 110, _iq3_s),
    "IQ2_S": Format(22, 256, 82, _iq2_s, truncated=True),
    "IQ4_XS": Format(23, 256, 136, _iq4_xs),
    "IQ1_M": Format(29, 256, 56, _iq1_m, scattered_scale=True),
    "Q2_0": Format(42, 64, 18, lambda b: _split(b[:, 2:], 2, 4).float() - 1),
}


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


def factored(blocks: Tensor, name: str) -> tuple[Tensor, Tensor]:
    """float32 scales [rows, k/32, 1] and steps [rows, k/32, 32], whose product is exact."""
    format = format_named(name)
    b = in_blocks(blocks, name, format.block_bytes).int()
    if format.scattered_scale:
        nibbles = b[:, -7::2] >> 4
        scales = half_from(_words(nibbles[:, ::2] + 16 * nibbles[:, 1::2], 2))
    else:
        scales = half_from(_words(b[:, :2], 2))
    scales = scales.expand(-1, format.block_values // 32)
    units = len(blocks), blocks.shape[1] // format.block_bytes * format.block_values // 32
    return scales.reshape(*units, 1), format.steps(b).reshape(*units, 32)


def decoded(blocks: Tensor, name: str) -> Tensor:
    scales, steps = factored(blocks, name)
    return (scales * steps).flatten(1)


def misfit(size: str, k: int, name: str) -> str | None:
    values = FORMATS[name].block_values
    return f"{size} must be a multiple of {values}, the block of {name}" if k % values else None


def stored_matrix(ggml_id: int, rows: int, k: int) -> dict[str, int | str]:
    for name, format in FORMATS.items():
        if format.ggml_id == ggml_id:
            return {"rows": rows, "k": k, "format": name}
    raise NotImplementedError(f"its format is not one of {', '.join(FORMATS)}")


def random_blocks(draw: Draw, name: str, rows: int, k: int, exponents: range) -> Tensor:
    """Random codes. A quarter of the scales are negative."""

    def word(normal: Tensor, _: Tensor) -> Tensor:
        return drawn_below(normal, 1 << 16) - (1 << 15)

    def scale(normal: Tensor, _: Tensor) -> Tensor:
        number = drawn_below(normal, 4096 * len(exponents))
        magnitude = 1024 * exponents.start + number // 4
        # Zero is a scale too, and one that chance would hardly give.
        magnitude *= (number // 4 % 16 != 0) | (exponents.start > 0)
        return magnitude + (number % 4 == 0) * (1 << 15)

    format = FORMATS[name]
    count = rows * k // format.block_values
    blocks = draw(Input((count, format.block_bytes // 2), "int16", word)).view(torch.uint8)
    scales = draw(Input((count, 1), "int32", scale))
    if format.scattered_scale:
        blocks[:, -7::2] = blocks[:, -7::2] % 16 + 16 * _split(scales, 4, 4)
    else:
        blocks[:, :2] = _split(scales, 8, 2)
    return blocks.view(rows, -1)


def weights_input(name: str, rows: int, k: int, exponents: range) -> Input:
    return Input(
        (rows, FORMATS[name].row_bytes(k)),
        "uint8",
        made_by=lambda draw: random_blocks(draw, name, rows, k, exponents),
    )
