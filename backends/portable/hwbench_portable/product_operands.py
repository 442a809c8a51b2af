"""Checks on the arguments of the low-precision products, and of an expert layer."""

import torch
from torch import Tensor

from hwbench import UsageError
from hwbench_portable.serving_operands import FLOATS, FP8, Operands

FP8_BLOCK = 128
"""Values of a row, and rows of weights, that share a scale."""
W4_GROUPS = {"int4": 128, "mxfp4": 32}
# The most bytes of 4-bit codes that a kernel decodes into memory, where they take four times that.
MOST_DECODED_BYTES = 1 << 27
_HALVES = (torch.float16, torch.bfloat16)
_SINGLE = (torch.float32,)


def _groups_in(name: str, size: int, group: int = FP8_BLOCK) -> int:
    if size % group:
        raise UsageError(f"{name} must be a multiple of {group}, which share a scale, not {size}")
    return size // group


def _blocks_in(rows: int) -> int:
    return -(-rows // FP8_BLOCK)


def _add_scales(
    operands: Operands, name: str, scales: Tensor, shape: tuple[int, ...], dtype: torch.dtype
) -> None:
    if isinstance(scales, Tensor) and scales.shape != shape:
        raise UsageError(f"{name} must be {list(shape)}, not {list(scales.shape)}")
    operands.add(name, scales, [f"{name}'s axis {axis}" for axis in range(len(shape))], (dtype,))


def require_quantize_fp8(x: Tensor) -> None:
    Operands().add("x", x, ("rows", "k"), FLOATS)
    _groups_in("k", x.shape[1])


def require_scaled_matmul(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor) -> None:
    operands = Operands()
    operands.add("a", a, ("m", "k"), (FP8,))
    operands.add("b", b, ("n", "k"), (FP8,))
    operands.add("a_scales", a_scales, ("m or 1", "k / 128 or 1"), _SINGLE)
    operands.add("b_scales", b_scales, ("n / 128, n or 1", "k / 128, or 1"), _SINGLE)
    (m, k), n = a.shape, len(b)
    given = [list(a_scales.shape), list(b_scales.shape)]
    if given in ([[1, 1], [1, 1]], [[m, 1], [n, 1]]):
        return
    wanted = f"[{m}, 1] and [{n}, 1] for rows, or [1, 1] and [1, 1] for tensors"
    if k % FP8_BLOCK:
        wanted += f" (for blocks, k must be a multiple of {FP8_BLOCK}, not {k})"
    else:
        by_block = [[m, k // FP8_BLOCK], [_blocks_in(n), k // FP8_BLOCK]]
        if given == by_block:
            return
        wanted = f"{by_block[0]} and {by_block[1]} for blocks, {wanted}"
    raise UsageError(f"a_scales and b_scales must be {wanted}, not {given[0]} and {given[1]}")


def require_w4a16_matmul(a: Tensor, codes: Tensor, scales: Tensor, format: str) -> None:
    if format not in tuple(W4_GROUPS):
        raise UsageError.unknown("4-bit format", format, W4_GROUPS)
    operands = Operands()
    operands.add("a", a, ("m", "k"), _HALVES)
    operands.add("codes", codes, ("n", "k / 2"), (torch.uint8,))
    k = a.shape[1]
    shape = (len(codes), _groups_in(f"k in {format}", k, W4_GROUPS[format]))
    if 2 * codes.shape[1] != k:
        raise UsageError(f"codes must have k / 2 = {k // 2} bytes a row, not {codes.shape[1]}")
    _add_scales(operands, "scales", scales, shape, a.dtype if format == "int4" else torch.uint8)


def require_route(logits: Tensor, top_k: int, renormalise: bool) -> None:
    Operands().add("logits", logits, ("tokens", "experts"), FLOATS)
    if type(top_k) is not int or not 1 <= top_k <= logits.shape[1]:
        raise UsageError(f"top_k must be from 1 to the {logits.shape[1]} experts, not {top_k!r}")
    if not isinstance(renormalise, bool):
        raise UsageError(f"renormalise must be True or False, not {renormalise!r}")


def require_moe(
    x: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    weights: Tensor,
    ids: Tensor,
    x_scales: Tensor | None,
    gate_up_scales: Tensor | None,
    down_scales: Tensor | None,
) -> None:
    operands = Operands()
    operands.add("x", x, ("tokens", "hidden"), (torch.bfloat16, FP8))
    operands.add("w_gate_up", w_gate_up, ("experts", "2·ff", "hidden"), (x.dtype,))
    operands.add("w_down", w_down, ("experts", "hidden", "ff"), (x.dtype,))
    operands.add("weights", weights, ("tokens", "top_k"), _SINGLE)
    operands.add("ids", ids, ("tokens", "top_k"), (torch.int32,))
    experts, hidden, ff = w_down.shape
    if w_gate_up.shape[1] != 2 * ff:
        raise UsageError(f"w_gate_up must have 2·ff = {2 * ff} rows, not {w_gate_up.shape[1]}")
    if not w_down.numel() or not ids.shape[1]:
        raise UsageError("experts, hidden, ff and top_k must each be at least 1")
    if x.dtype != FP8:
        if x_scales is not None or gate_up_scales is not None or down_scales is not None:
            raise UsageError("the three scales must be None for bfloat16")
        return
    if x_scales is None or gate_up_scales is None or down_scales is None:
        raise UsageError("FP8 needs x_scales, gate_up_scales and down_scales")
    across, inside = _groups_in("hidden", hidden), _groups_in("ff", ff)
    for name, scales, shape in (
        ("x_scales", x_scales, (len(x), across)),
        ("gate_up_scales", gate_up_scales, (experts, 2 * inside, across)),
        ("down_scales", down_scales, (experts, across, inside)),
    ):
        _add_scales(operands, name, scales, shape, torch.float32)
