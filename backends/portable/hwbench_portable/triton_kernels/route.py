"""route. A warp holds all the logits of a few tokens, and takes out the largest `top_k` times.

Logits are ranked as integers, whose maximum over a warp is one instruction from Ampere on. NaN
ranks highest, so the ids are distinct experts whatever the logits are.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hwbench import Device
from hwbench_portable.operands import aligned, decline_gradients, require
from hwbench_portable.product_operands import require_route
from hwbench_portable.triton_kernels.launching import block_for, grid_of, warps_for
from hwbench_portable.triton_kernels.rows import row_of

_PER_THREAD, _MOST_PER_THREAD = 4, 16
_MOST_EXPERTS = 1024
_TAKEN = tl.constexpr(-0x7FFFFFFF)


@triton.jit
def _as_key(logits: tl.tensor) -> tl.tensor:
    """An integer in the same order. 0 and −0 get the same one."""
    bits = logits.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    return tl.where((bits < 0) & (size <= 0x7F800000), -size, size)


@triton.jit
def _as_logit(keys: tl.tensor) -> tl.tensor:
    return tl.abs(keys).to(tl.float32, bitcast=True) * tl.where(keys < 0, -1.0, 1.0)


@triton.jit(do_not_specialize=["tokens", "experts", "top_k"])
def _kernel(
    logits: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    top_k: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    TURNS: tl.constexpr,
    RENORMALISE: tl.constexpr,
) -> None:
    expert, turns = tl.arange(0, BLOCK)[None, :], tl.arange(0, TURNS)[None, :]
    for tile in range(tl.program_id(0), tl.cdiv(tokens, ROWS), tl.num_programs(0)):
        token = tile * ROWS + tl.arange(0, ROWS)[:, None]
        inside = (token < tokens) & (expert < experts)
        x = tl.load(row_of(logits, token, experts) + expert, mask=inside, other=float("-inf"))
        x = x.to(tl.float32)
        # Padding ties with −inf at worst, and then loses by its index.
        keys = _as_key(x)
        highest = _as_logit(tl.max(keys, 1)[:, None])
        winners, best = tl.zeros((ROWS, TURNS), tl.int32), tl.zeros((ROWS, TURNS), tl.int32)
        for turn in range(top_k):
            key = tl.max(keys, 1)[:, None]
            winner = tl.min(tl.where(keys == key, expert, BLOCK), 1)[:, None]
            winners, best = (
                tl.where(turns == turn, winner, winners),
                tl.where(turns == turn, key, best),
            )
            keys = tl.where(expert == winner, _TAKEN, keys)
        powers = tl.where(turns < top_k, tl.exp(_as_logit(best) - highest), 0.0)
        total = tl.sum(powers if RENORMALISE else tl.exp(x - highest), 1)
        kept = (token < tokens) & (turns < top_k)
        tl.store(row_of(weights, token, top_k) + turns, powers / total[:, None], mask=kept)
        tl.store(row_of(ids, token, top_k) + turns, winners, mask=kept)


def route(device: Device, logits: Tensor, top_k: int, renormalise: bool) -> tuple[Tensor, Tensor]:
    require_route(logits, top_k, renormalise)
    decline_gradients(logits)
    require(device, (logits, logits.shape))
    tokens, experts = logits.shape
    if experts > _MOST_EXPERTS:
        raise NotImplementedError(f"it takes up to {_MOST_EXPERTS} experts")
    block = block_for(device, experts)
    rows = max(1, device.limits["lanes"] * _PER_THREAD // block)
    weights, ids = (
        logits.new_empty((tokens, top_k), dtype=d) for d in (torch.float32, torch.int32)
    )
    _kernel[grid_of(device, triton.cdiv(tokens, rows))](
        *(aligned(logits), weights, ids, tokens, experts, top_k),
        *(rows, block, block_for(device, top_k), renormalise),
        num_warps=warps_for(device, block, _MOST_PER_THREAD),
    )
    return weights, ids
