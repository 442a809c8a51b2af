"""attention, as in FlashAttention: no score is stored, so memory grows linearly with the length."""

import math
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import triton
from torch import Tensor

from hwbench import Device
from hwbench_portable.autograd import differentiable
from hwbench_portable.chips import AttentionTile
from hwbench_portable.operands import aligned, attention_operands
from hwbench_portable.triton_kernels.attention.backward import keys_kernel, queries_kernel
from hwbench_portable.triton_kernels.attention.forward import forward_kernel
from hwbench_portable.triton_kernels.launching import grid_of

_WIDEST = 128
# Triton 3.3, which torch 2.7 brings, has none.
_HAS_DESCRIPTORS = find_spec("triton.tools.tensor_descriptor") is not None


def attention(device: Device, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    operands = attention_operands(device, q, k, v)
    if q.shape[3] > _WIDEST:
        raise NotImplementedError(f"needs a head_dim of at most {_WIDEST}")
    forward, backward = (partial(half, device, bool(causal)) for half in (_forward, _backward))
    return differentiable(device, forward, backward, *operands)


def _forward(device: Device, causal: bool, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    batch, seq, heads, _ = q.shape
    o, log_totals = q.new_empty(q.shape), q.new_empty((batch, heads, seq), dtype=torch.float32)
    tile = _tile(device, "attention_forward", q)
    grid = grid_of(device, batch * heads * triton.cdiv(seq, tile.queries))
    _launch(device, forward_kernel[grid], tile, causal, [q], [k, v], o, log_totals)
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
    kernel = partial(keys_kernel[grid], FROM_ZERO=device.limits["counts_from_zero"])
    _launch(device, kernel, tile, causal, [q, do], [k, v], log_totals, means, dk, dv)
    return dq, dk, dv


def _tile(device: Device, kernel: str, q: Tensor) -> AttentionTile:
    is_small = q.element_size() == 4 or q.shape[3] % 16
    return device.limits["attention_small" if is_small else kernel]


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
    tiled = [(x, tile.queries) for x in by_query] + [(x, tile.keys) for x in by_key]
    use_tma = device.limits["copy_engine"] and dim == width and by_key[0].element_size() == 2
    use_tma &= _HAS_DESCRIPTORS
    kernel(
        *(_descriptor(x, rows, width) if use_tma else x for x, rows in tiled),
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
