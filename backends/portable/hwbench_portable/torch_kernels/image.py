"""The image ops, as a careful PyTorch user would write them."""

import torch
from torch import Tensor
from torch.nn import functional

from hwbench_portable.operands import aligned

_EPS = 1e-6


def swin_stage(
    x: Tensor,
    colour: Tensor,
    attn_norm: Tensor,
    w_qk: Tensor,
    w_v: Tensor,
    bias: Tensor,
    w_out: Tensor,
    mlp_norm: Tensor,
    w1: Tensor,
    w2: Tensor,
    w_merge: Tensor,
    w_filter: Tensor,
    shift: tuple[int, int],
) -> tuple[Tensor, ...]:
    height, width, _ = x.shape
    # Gathering before the projection moves fewer bytes than gathering keys and values after it.
    windows = _windows(x, shift)
    projected = functional.rms_norm(windows, (64,), attn_norm, _EPS) @ torch.cat([w_qk, w_v], 1)
    k, v = projected.view(-1, 96, 2, 2, 32).permute(2, 0, 3, 1, 4)
    mask = bias.contiguous() if torch.compiler.is_compiling() else aligned(bias)
    mixed = functional.scaled_dot_product_attention(k[:, :, :64], k, v, mask[None])
    attended = mixed.transpose(1, 2).flatten(2) @ w_out
    padded = attended.view(*windows.shape[:2], 8, 8, 64).transpose(1, 2).flatten(2, 3).flatten(0, 1)
    x = x + padded[shift[0] : shift[0] + height, shift[1] : shift[1] + width]

    hidden = functional.rms_norm(x, (64,), mlp_norm, _EPS) @ w1
    tokens = x + functional.gelu(hidden, approximate="tanh") @ w2
    groups = tokens.reshape(height // 2, 2, width // 2, 128).transpose(1, 2).flatten(2)
    # BLAS libraries have their fast kernels for rows of whole 16-byte vectors.
    logits = tokens @ functional.pad(w_filter, (0, 4))
    return tokens, groups @ w_merge, *_filtered(colour, logits.float())


def _mirrored(at: Tensor, size: int) -> Tensor:
    """torch's own reflection refuses padding that is wider than the image."""
    # No `abs`, which in an index trips an assertion in torch 2.13's compiler.
    period = 2 * size - 2
    folded = at % period
    return torch.minimum(folded, period - folded)


def _windows(x: Tensor, shift: tuple[int, int]) -> Tensor:
    """[windows down, windows across, 96, 64]"""
    height, width, _ = x.shape
    key = torch.arange(96, device=x.device)
    line, along = key // 8, key % 8
    across = torch.where(key < 64, line, line % 2 * 9 - 1)
    down, right = torch.where(key < 80, across, along), torch.where(key < 80, along, across)
    tops, lefts = (torch.arange(-shift[i], x.shape[i], 8, device=x.device) for i in (0, 1))
    return x[
        _mirrored(tops[:, None, None] + down, height), _mirrored(lefts[:, None] + right, width)
    ]


def _filtered(colour: Tensor, logits: Tensor) -> tuple[Tensor, ...]:
    height, width, _ = colour.shape
    rows, columns = (
        _mirrored(torch.arange(-1, size + 1, device=colour.device), size)
        for size in (height, width)
    )
    around, weights = colour[rows[:, None], columns], logits[..., :9].softmax(-1)
    # Slices, which the compiler fuses, where `unfold` would write nine copies of the image.
    filtered = sum(
        weights[..., tap, None] * around[tap // 3 :, tap % 3 :][:height, :width] for tap in range(9)
    )
    passed = logits[..., 9:13].sigmoid() * filtered
    rest = colour - passed
    half = rest.reshape(height // 2, 2, width // 2, 2, 4).mean((1, 3))
    return tuple(image.to(colour.dtype) for image in (passed, rest, half))
