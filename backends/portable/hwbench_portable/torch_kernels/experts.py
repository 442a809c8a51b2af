"""Routing and the expert layer. No shape depends on the ids, so nothing waits for the device."""

import torch
from torch import Tensor
from torch.nn import functional

from hwbench_portable.product_operands import require_moe, require_route
from hwbench_portable.torch_kernels.low_precision import decoded_fp8, quantize_fp8
from hwbench_portable.torch_kernels.serving import indexable

# Of the weights that are gathered at once.
_MOST_ELEMENTS = 1 << 27


def route(logits: Tensor, top_k: int, renormalise: bool) -> tuple[Tensor, Tensor]:
    require_route(logits, top_k, renormalise)
    wide = logits.float()
    # topk does not say which of two equal values comes first. Adding 0 makes −0 equal to 0.
    best, ids = (part[:, :top_k] for part in (wide + 0).sort(dim=1, descending=True, stable=True))
    return best.softmax(1) if renormalise else wide.softmax(1).gather(1, ids), ids.int()


def moe(
    x: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    weights: Tensor,
    ids: Tensor,
    x_scales: Tensor | None,
    gate_up_scales: Tensor | None,
    down_scales: Tensor | None,
) -> Tensor:
    """Batched products of tiles of one expert's tokens, each with a copy of that expert."""
    require_moe(x, w_gate_up, w_down, weights, ids, x_scales, gate_up_scales, down_scales)
    (tokens, top_k), (experts, hidden, _) = ids.shape, w_down.shape
    if not tokens:
        return x.new_empty(x.shape, dtype=torch.bfloat16)
    owners, entries = _tiles(ids.flatten(), experts)
    rows = x if x_scales is None else decoded_fp8(x, x_scales)
    # Padding is written to a spare row.
    parts = rows.new_zeros((tokens * top_k + 1, hidden))
    together = max(1, _MOST_ELEMENTS // w_gate_up[0].numel())
    for owner, entry in zip(owners.split(together), entries.split(together), strict=True):
        tile = rows[(entry // top_k).clamp(max=tokens - 1)]
        gate, up = (tile @ _gathered(w_gate_up, gate_up_scales, owner).mT).chunk(2, -1)
        middle = functional.silu(gate) * up
        if x_scales is not None:
            middle = decoded_fp8(*quantize_fp8(middle.flatten(0, 1))).reshape(middle.shape)
        parts[entry] = middle @ _gathered(w_down, down_scales, owner).mT
    factors = weights.where(ids != -1, 0).masked_fill((ids < -1) | (ids >= experts), torch.nan)
    return (parts[:-1].view(tokens, top_k, hidden) * factors[..., None]).sum(1).bfloat16()


def _gathered(matrices: Tensor, scales: Tensor | None, owner: Tensor) -> Tensor:
    chosen = indexable(matrices)[owner].view(matrices.dtype)
    return chosen if scales is None else decoded_fp8(chosen, scales[owner])


def _tiles(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Each tile's expert, and its entries: positions in `ids`, or their count for padding."""
    count, device = len(ids), ids.device
    size = -(-count // experts)
    ranked, order = ids.sort(stable=True)
    starts = torch.searchsorted(ranked, torch.arange(experts + 1, dtype=ids.dtype, device=device))
    tiles = (starts.diff() + size - 1) // size
    tile, ends = torch.arange(min(count, count // size + experts), device=device), tiles.cumsum(0)
    owner = torch.searchsorted(ends, tile, right=True).clamp(max=experts - 1)
    first = starts[owner] + (tile - (ends - tiles)[owner]) * size
    place = first[:, None] + torch.arange(size, device=device)
    return owner, order[place.clamp(max=count - 1)].where(place < starts[owner + 1, None], count)
