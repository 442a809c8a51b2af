"""The serving ops. No shape depends on a tensor's values, so nothing waits for the device."""

import torch
from torch import Tensor
from torch.nn import functional

from hwbench_portable.operands import is_differentiated
from hwbench_portable.serving_operands import (
    FP8,
    FP8_MAX,
    require_add_rms_norm,
    require_append_kv,
    require_paged_attention,
)

_MOST_TILE_TOKENS = 512
# Of the keys or the scores that are held at once.
_MOST_ELEMENTS = 1 << 28


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    require_add_rms_norm(x, residual, weight, eps)
    if is_differentiated(x, residual, weight):
        # Autograd refuses writes to some tensors. An empty one asks before the residual is changed.
        x[:0].copy_(x[:0] + residual[:0] + weight)
    x.copy_(functional.rms_norm(residual.add_(x), x.shape[-1:], weight, eps))


def append_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    k_scale: float,
    v_scale: float,
) -> None:
    require_append_kv(k, v, k_cache, v_cache, slots, k_scale, v_scale)
    if not len(slots):
        return
    pages, page_size = k_cache.shape[:2]
    kept = (slots >= 0) & (slots < pages * page_size)
    # A skipped row repeats a kept one. If none is kept, slot 0 gets what it already holds.
    source = torch.arange(len(slots), device=slots.device).where(kept, kept.byte().argmax())
    at, any_kept = slots.where(kept, 0)[source], kept.any()
    for rows, cache, scale in ((k, k_cache, k_scale), (v, v_cache, v_scale)):
        if cache.dtype == FP8:
            rows = (rows.float() / scale).clamp(-FP8_MAX, FP8_MAX).to(FP8)
        rows, cache = indexable(rows), indexable(cache)
        cache[at // page_size, at % page_size] = rows[source].where(any_kept, cache[0, 0])


def indexable(x: Tensor) -> Tensor:
    """torch 2.7 cannot index FP8 on a CPU."""
    return x.view(torch.uint8) if x.dtype == FP8 else x


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lengths: Tensor,
    q_starts: Tensor,
    scale: float,
    k_scale: float,
    v_scale: float,
    window: int,
) -> tuple[Tensor, Tensor]:
    """In float32. Each tile of a sequence's tokens meets all that its row of the table names."""
    require_paged_attention(
        q, k_cache, v_cache, page_table, kv_lengths, q_starts, scale, k_scale, v_scale, window
    )
    (tokens, heads, width), (pages, page_size, kv_heads, _) = q.shape, k_cache.shape
    # Padding is written to a spare row.
    o = q.new_zeros((tokens + 1, heads, width))
    lse = q.new_full((tokens + 1, heads), -torch.inf, dtype=torch.float32)
    if not tokens:
        return o[:0], lse[:0]
    owners, rows, positions = _tiles(tokens, kv_lengths, q_starts)
    key = torch.arange(page_table.shape[1] * page_size, device=q.device)
    together = max(1, _MOST_ELEMENTS // (len(key) * max(rows.shape[1] * heads, kv_heads * width)))
    for first in range(0, len(owners), together):
        owner, row, position = (x[first : first + together] for x in (owners, rows, positions))
        table, behind = page_table[owner], position[..., None] - key
        visible = (behind >= 0) & (behind < window) if window else behind >= 0
        gathered = (indexable(x)[table.clamp(0, pages - 1)] for x in (k_cache, v_cache))
        k, v = (x.view(k_cache.dtype).flatten(1, 2).float() for x in gathered)
        v = v.where(visible.any(1)[..., None, None], 0)
        queries = q[row.clamp(max=tokens - 1)].float().unflatten(2, (kv_heads, -1))
        scores = torch.einsum("tqhgd,tkhd->tqhgk", queries * (scale * k_scale), k)
        scores = scores.where(visible[:, :, None, None], -torch.inf)
        shares = scores.softmax(-1).where((position >= 0)[..., None, None, None], 0)
        mixed = torch.einsum("tqhgk,tkhd->tqhgd", shares, v).flatten(2, 3) * v_scale
        outside = ((table < 0) | (table >= pages)).repeat_interleave(page_size, 1)
        lost = ((visible & outside[:, None]).any(-1) | (position >= len(key)))[..., None]
        o[row] = mixed.masked_fill(lost[..., None], torch.nan).to(q.dtype)
        lse[row] = scores.logsumexp(-1).flatten(2).masked_fill(lost, torch.nan)
    return o[:-1], lse[:-1]


def _tiles(tokens: int, kv_lengths: Tensor, q_starts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each tile's sequence, and its tokens' rows of q and positions. Padding has row `tokens`."""
    sequences, starts = len(kv_lengths), q_starts.long().clamp(0, tokens)
    size = min(-(-tokens // sequences), _MOST_TILE_TOKENS)
    counts = (starts.diff().clamp(min=0) + size - 1) // size
    tile = torch.arange((tokens + sequences * (size - 1)) // size, device=starts.device)
    ends = counts.cumsum(0)
    owner = torch.searchsorted(ends, tile, right=True).clamp(max=sequences - 1)
    first = starts[owner] + (tile - (ends - counts)[owner]) * size
    row, end = first[:, None] + torch.arange(size, device=starts.device), starts[owner + 1, None]
    position = kv_lengths[owner, None] - (end - row)
    return owner, row.where(row < end, tokens), position.where(row < end, -1)
