"""cross_entropy. The logits are read once forwards and once backwards, and never changed.

A target outside the vocabulary makes the loss NaN: checking it would stall the device.
"""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from hwbench import Device
from hwbench_portable.autograd import differentiable
from hwbench_portable.operands import dense_rows, matrix_shape, require, require_indices
from hwbench_portable.triton_kernels.launching import grid_of, warps_for
from hwbench_portable.triton_kernels.rows import exponential_sum, load, row_of, store

_IGNORED = tl.constexpr(-100)
_FORWARD_BLOCK, _BACKWARD_BLOCK, _MEAN_BLOCK = 8192, 4096, 4096


@triton.jit
def _rows_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    losses: tl.tensor,
    maxima: tl.tensor,
    totals: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        target = tl.load(targets + row)
        if target != _IGNORED:
            start = row_of(logits, row, stride)
            highest, total = exponential_sum(start, vocab, BLOCK)
            known = (target >= 0) & (target < vocab)
            picked = tl.load(start + target, mask=known, other=0.0).to(tl.float32)
            tl.store(losses + row, tl.where(known, highest - picked + tl.log(total), float("nan")))
            # Kept apart: a large maximum would swallow the logarithm.
            tl.store(maxima + row, highest)
            tl.store(totals + row, total)


@triton.jit
def _mean_kernel(
    losses: tl.tensor,
    targets: tl.tensor,
    loss: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    sums, counts = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, rows, BLOCK):
        at = start + tl.arange(0, BLOCK)
        kept = tl.load(targets + at, mask=at < rows, other=_IGNORED) != _IGNORED
        sums += tl.load(losses + at, mask=kept, other=0.0)
        counts += kept.to(tl.int32)
    kept_rows = tl.sum(counts).to(tl.float32)
    tl.store(count, kept_rows)
    tl.store(loss, tl.sum(sums) / kept_rows)


@triton.jit
def _backward_kernel(
    d_loss: tl.tensor,
    logits: tl.tensor,
    targets: tl.tensor,
    maxima: tl.tensor,
    totals: tl.tensor,
    count: tl.tensor,
    d_logits: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    blocks = tl.cdiv(vocab, BLOCK)
    scale = tl.load(d_loss) / tl.load(count)
    for done in range(tl.program_id(0), rows * blocks, tl.num_programs(0)):
        # Last rows first: the forward pass has left those in the cache.
        row, at = rows - 1 - done // blocks, done % blocks * BLOCK + tl.arange(0, BLOCK)
        target = tl.load(targets + row)
        kept = target != _IGNORED
        values = load(row_of(logits, row, stride), at, vocab)
        powers = tl.exp(values - tl.load(maxima + row))
        gradient = powers * (scale / tl.load(totals + row)) - tl.where(at == target, scale, 0.0)
        store(row_of(d_logits, row, vocab), at, vocab, tl.where(kept, gradient, 0.0))


def cross_entropy(device: Device, logits: Tensor, targets: Tensor) -> Tensor:
    require(device, (logits, matrix_shape(logits)))
    require_indices(device, targets, len(logits))
    forward, backward = partial(_forward, device), partial(_backward, device)
    return differentiable(device, forward, backward, dense_rows(logits), targets.contiguous())


def _forward(device: Device, logits: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
    rows, vocab = logits.shape
    block = min(_FORWARD_BLOCK, device.limits["row_block"], triton.next_power_of_2(vocab))
    floats = partial(logits.new_empty, dtype=torch.float32)
    losses, maxima, totals, loss, count = *floats((3, rows)), floats(()), floats(())
    _rows_kernel[grid_of(device, rows)](
        *(logits, targets, losses, maxima, totals, logits.stride(0), rows, vocab),
        block,
        num_warps=warps_for(device, block, per_thread=32),
    )
    _mean_kernel[(1,)](losses, targets, loss, count, rows, _MEAN_BLOCK, num_warps=16)
    return loss, logits, targets, maxima, totals, count


def _backward(device: Device, d_loss: Tensor, logits: Tensor, *kept: Tensor) -> tuple[Tensor, None]:
    rows, vocab = logits.shape
    block = min(_BACKWARD_BLOCK, triton.next_power_of_2(vocab))
    warps = warps_for(device, block, per_thread=16)
    d_logits = logits.new_empty(logits.shape)
    _backward_kernel[grid_of(device, rows * triton.cdiv(vocab, block))](
        d_loss, logits, *kept, d_logits, logits.stride(0), rows, vocab, block, num_warps=warps
    )
    return d_logits, None
