"""The references' own decoders of ggml's weight formats."""

from functools import cache

import torch
from torch import Tensor


@cache
def _table(name: str, device: torch.device) -> Tensor:
    from gguf import quants

    if name == "signs":
        patterns = torch.tensor(list(quants.IQ2_XXS.ksigns))
        return _signs(patterns[:, None]).to(device)
    if name == "delta":
        return (torch.tensor([[1.0], [-1.0]]) * float(quants.IQ1_M.delta)).to(device)
    source = getattr(quants, name)
    if hasattr(source, "kvalues"):
        return torch.tensor(source.kvalues).float()[:, None].to(device)
    source.init_grid()
    return torch.tensor(source.grid[0, 0]).to(device)


def _looked_up(name: str, indices: Tensor) -> Tensor:
    return torch.nn.functional.embedding(indices, _table(name, indices.device)).flatten(1)


def split(words: Tensor, width: int, count: int) -> Tensor:
    """The lowest `count` fields of `width` bits in each word, lowest first."""
    shifts = torch.arange(0, width * count, width, device=words.device, dtype=words.dtype)
    return (words[..., None] >> shifts & (1 << width) - 1).flatten(1)


def words(data: Tensor, size: int) -> Tensor:
    """Little-endian integers of `size` bytes."""
    shifts = torch.arange(0, 8 * size, 8, device=data.device)
    return (data.flatten(1).unflatten(1, (-1, size)).long() << shifts).sum(-1)


def _planes(data: Tensor, width: int, run: int) -> Tensor:
    """Fields of `width` bits. Of each `run` bytes, all the lowest come first, then the next."""
    fields = split(data, width, 8 // width).unflatten(1, (-1, run, 8 // width))
    return fields.transpose(2, 3).flatten(1)


def _signs(bits: Tensor) -> Tensor:
    return 1.0 - 2 * split(bits, 1, 8).float()


def _scaled(values: Tensor, factors: Tensor) -> Tensor:
    """Each factor serves an equal share of a block."""
    return (values.unflatten(1, (factors.shape[1], -1)) * factors[..., None].float()).flatten(1)


# Each takes int32 [blocks, bytes], and gives the values in units of the block's scale.


def iq2_xxs(b: Tensor) -> Tensor:
    indices, rest = b[:, 2:].unflatten(1, (8, 2, 4)).unbind(2)
    return _with_signs_and_scale(_looked_up("IQ2_XXS", indices), words(rest, 4)) / 4


def iq3_xxs(b: Tensor) -> Tensor:
    return _with_signs_and_scale(_looked_up("IQ3_XXS", b[:, 2:66]), words(b[:, 66:], 4)) / 2


def _with_signs_and_scale(entries: Tensor, words: Tensor) -> Tensor:
    return _scaled(entries * _looked_up("signs", split(words, 7, 4)), (words >> 28) + 0.5)


def iq2_xs(b: Tensor) -> Tensor:
    halves = words(b[:, 2:66], 2)
    entries = _looked_up("IQ2_XS", halves % 512) * _looked_up("signs", halves // 512)
    return _scaled(entries, (split(b[:, 66:], 4, 2) + 0.5) / 4)


def iq2_s(b: Tensor) -> Tensor:
    entries = _looked_up("IQ2_S", b[:, 2:34] + 256 * split(b[:, 66:74], 2, 4))
    return _scaled(entries * _signs(b[:, 34:66]), (split(b[:, 74:], 4, 2) + 0.5) / 4)


def iq3_s(b: Tensor) -> Tensor:
    entries = _looked_up("IQ3_S", b[:, 2:66] + 256 * split(b[:, 66:74], 1, 8))
    return _scaled(entries * _signs(b[:, 74:106]), 2 * split(b[:, 106:], 4, 2) + 1)


def iq1_m(b: Tensor) -> Tensor:
    nibbles = split(b[:, 32:48], 4, 2)
    entries = _looked_up("IQ1_M", b[:, :32] + 256 * (nibbles % 8)).unflatten(1, (32, 8))
    shifted = entries + _looked_up("delta", nibbles // 8)[..., None]
    return _scaled(shifted.flatten(1), 2 * split(words(b[:, 48:], 2), 3, 4) + 1)


def _iq1_s_parts(b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The codebook's entries, and for each 32 of them a small offset and a scale."""
    high = words(b[:, 34:], 2)
    entries = _looked_up("IQ1_S", b[:, 2:34] + 256 * split(high, 3, 4))
    return entries, _looked_up("delta", high >> 15), 2 * (high >> 12 & 7) + 1


def iq1_s(b: Tensor) -> Tensor:
    entries, deltas, scales = _iq1_s_parts(b)
    return _scaled(entries + deltas.repeat_interleave(32, 1), scales)


def iq1_s_lowest(b: Tensor) -> Tensor:
    _, deltas, scales = _iq1_s_parts(b)
    return (deltas - 1) * scales


def iq4_nl(b: Tensor) -> Tensor:
    return _looked_up("IQ4_NL", _planes(b[:, 2:], 4, 16))


def iq4_xs(b: Tensor) -> Tensor:
    scales = split(b[:, 4:8], 4, 2) + 16 * split(b[:, 2:4], 2, 4) - 32
    return _scaled(_looked_up("IQ4_NL", _planes(b[:, 8:], 4, 16)), scales)


def mxfp4(b: Tensor) -> Tensor:
    return _looked_up("MXFP4", _planes(b[:, 1:], 4, 16))


def q2_0(b: Tensor) -> Tensor:
    return split(b[:, 2:], 2, 4).float() - 1


def q4(b: Tensor) -> Tensor:
    return _planes(b[:, -16:], 4, 16).float()


def q5(b: Tensor) -> Tensor:
    return q4(b) + 16 * split(b[:, -20:-16], 1, 8)


def q8_0(b: Tensor) -> Tensor:
    return _signed_bytes(b[:, 2:]).float()


def _signed_bytes(data: Tensor) -> Tensor:
    return (data ^ 128) - 128


def q2_k(b: Tensor) -> Tensor:
    return _scaled(_planes(b[:, 16:80], 2, 32).float(), b[:, :16] & 15)


def q3_k(b: Tensor) -> Tensor:
    codes = _planes(b[:, 32:96], 2, 32) + 4 * _planes(b[:, :32], 1, 32) - 4
    scales = _planes(b[:, 96:104], 4, 8) + 16 * _planes(b[:, 104:108], 2, 4) - 32
    return _scaled(codes.float(), scales)


def _six_bit_numbers(b: Tensor, which: int) -> Tensor:
    """The eight scales of Q4_K and Q5_K, or with `which` as 1 their eight minimums."""
    first, nibbles = b[:, 4 + 4 * which : 8 + 4 * which], b[:, 12:16] >> 4 * which & 15
    return torch.cat([first % 64, nibbles + 16 * (first // 64)], 1)


def q4_k(b: Tensor) -> Tensor:
    return _scaled(_planes(b[:, 16:], 4, 32).float(), _six_bit_numbers(b, 0))


def q5_k(b: Tensor) -> Tensor:
    codes = _planes(b[:, 48:], 4, 32) + 16 * _planes(b[:, 16:48], 1, 32)
    return _scaled(codes.float(), _six_bit_numbers(b, 0))


def q6_k(b: Tensor) -> Tensor:
    codes = _planes(b[:, :128], 4, 64) + 16 * _planes(b[:, 128:192], 2, 32) - 32
    return _scaled(codes.float(), _signed_bytes(b[:, 192:208]))


# Each gives what is added to equal shares of a block, in units of the block's second scale.


def one_minimum(b: Tensor) -> Tensor:
    return torch.ones(len(b), 1, device=b.device)


def q2_k_minimums(b: Tensor) -> Tensor:
    return -(b[:, :16] >> 4).float()


def six_bit_minimums(b: Tensor) -> Tensor:
    return -_six_bit_numbers(b, 1).float()
