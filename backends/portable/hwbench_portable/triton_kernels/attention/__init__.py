"""attention, as in FlashAttention: no score is stored, so memory grows linearly with the length."""

import math
from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor

from hwbench import Device
from hwbench_portable.autograd import differentiable
from hwbench_portable.chips import AttentionTile, ShortAttention
from hwbench_portable.operands import aligned, attention_operands
from hwbench_portable.triton_kernels.attention.backward import keys_kernel, queries_kernel
from hwbench_portable.triton_kernels.attention.forward import forward_kernel
from hwbench_portable.triton_kernels.launching import grid_of, has_tma

_WIDEST = 128


def attention(device: Device, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    operands = attention_operands(device, q, k, v)
    if q.shape[3] > _WIDEST:
        raise NotImplementedError(f"needs a head_dim of at most {_WIDEST}")
    forward, backward = (partial(half, device, bool(causal)) for half in (_forward, _backward))
    return differentiable(device, forward, backward, *operands)


def _forward(device: Device, causal: bool, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    batch, seq, heads, _ = q.shape
    o, log_totals = q.new_empty(q.shape), q.new_empty((batch, heads, seq), dtype=torch.float32)
    plan = _forward_plan(device, q)
    tiles = batch * heads * triton.cdiv(seq, plan.tile.queries)
    kernel = partial(
        forward_kernel[grid_of(device, tiles)],
        TOGETHER=plan.sequences,
        ONE_LOOP=plan.one_loop,
        ONE_TILE=tiles <= device.limits["programs"],
    )
    _launch(device, kernel, plan.tile, causal, [q], [k, v], o, log_totals)
    return o, q, k, v, o, log_totals


def _backward(
    device: Device,
    causal: bool,
    do: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    o: Tensor,
    log_totals: Tensor,
) -> tuple[Tensor, ...]:
    (batch, seq, heads, _), do = q.shape, aligned(do)
    dq, dk, dv, means = (x.new_empty(x.shape) for x in (q, k, v, log_totals))
    tile = _tile(device, "attention_dq", q)
    grid = grid_of(device, batch * heads * triton.cdiv(seq, tile.queries))
    _launch(device, queries_kernel[grid], tile, causal, [q, do, o], [k, v], log_totals, means, dq)
    tile = _tile(device, "attention_dkv", q)
    grid = grid_of(device, batch * k.shape[2] * triton.cdiv(seq, tile.keys))
    kernel = partial(
        keys_kernel[grid], FROM_ZERO=device.limits["counts_from_zero"], CORES=device.limits["cores"]
    )
    _launch(device, kernel, tile, causal, [q, do], [k, v], log_totals, means, dk, dv)
    return dq, dk, dv


def _is_small(q: Tensor) -> bool:
    return q.element_size() == 4 or q.shape[3] % 16 != 0


def _tile(device: Device, kernel: str, q: Tensor) -> AttentionTile:
    return device.limits["attention_small" if _is_small(q) else kernel]


def _forward_plan(device: Device, q: Tensor) -> ShortAttention:
    short, seq = device.limits["attention_short"], q.shape[1]
    if short and seq <= short.up_to and not _is_small(q):
        return short
    return ShortAttention(_tile(device, "attention_forward", q), up_to=seq)


def _launch(
    device: Device,
    kernel: Any,
    tile: AttentionTile,
    causal: bool,
    by_query: list[Tensor],
    by_key: list[Tensor],
    *rest: Tensor,
) -> None:
    batch, seq, heads, dim = by_query[0].shape
    width = max(16, triton.next_power_of_2(dim))
    use_tma = has_tma(device) and dim == width and by_key[0].element_size() == 2
    kernel(
        *(_descriptor(x, tile.queries, width) if use_tma else x for x in by_query),
        *(_descriptor(x, tile.keys, width) if use_tma else x for x in by_key),
        *(*rest, batch, seq, heads, by_key[0].shape[2], 1 / math.sqrt(dim)),
        *(causal, use_tma, dim, width, tile.queries, tile.keys, tile.depth),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def _descriptor(x: Tensor, rows: int, width: int) -> Any:
    from triton.tools.tensor_descriptor import TensorDescriptor

    batch, seq, heads, _ = x.shape
    row = heads * width
    return TensorDescriptor(x, [batch, seq, row], [seq * row, row, 1], [1, rows, width])
