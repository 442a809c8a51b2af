"""softmax. A row that fits one block is read once; a longer one takes an online softmax.

Long rows that are too few to fill the chip are cut into parts. One launch sums each part, and a
second adds up a row's sums, in a fixed order, and writes its parts.
"""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hwbench import Device
from hwbench_portable.autograd import differentiable
from hwbench_portable.operands import dense_rows, matrix_shape, require
from hwbench_portable.triton_kernels.launching import grid_of, row_launch, warps_for
from hwbench_portable.triton_kernels.rows import exponential_sum, load, load_logits, row_of, store

_PART_BLOCK, _PART_PER_THREAD = 4096, 32
_MOST_PARTS = tl.constexpr(128)


@triton.jit
def _store_shares(
    x: tl.tensor,
    y: tl.tensor,
    cols: tl.tensor,
    highest: tl.tensor,
    total: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    for start in range(0, cols, BLOCK):
        at = start + tl.arange(0, BLOCK)
        store(y, at, cols, tl.exp(load_logits(x, at, cols) - highest) * (1.0 / total))


@triton.jit
def _weighted_sum(dy: tl.tensor, y: tl.tensor, cols: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    products = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, cols, BLOCK):
        at = start + tl.arange(0, BLOCK)
        products += load(y, at, cols) * load(dy, at, cols)
    return tl.sum(products)


@triton.jit
def _store_gradient(
    dy: tl.tensor,
    y: tl.tensor,
    dx: tl.tensor,
    cols: tl.tensor,
    mean: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    for start in range(0, cols, BLOCK):
        at = start + tl.arange(0, BLOCK)
        store(dx, at, cols, load(y, at, cols) * (load(dy, at, cols) - mean))


@triton.jit
def _forward_kernel(
    x: tl.tensor,
    y: tl.tensor,
    x_stride: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    BLOCK: tl.constexpr,
    WHOLE_ROW: tl.constexpr,
) -> None:
    offsets = tl.arange(0, BLOCK)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        x_row, y_row = row_of(x, row, x_stride), row_of(y, row, cols)
        if WHOLE_ROW:
            logits = load_logits(x_row, offsets, cols)
            powers = tl.exp(logits - tl.max(logits))
            store(y_row, offsets, cols, powers * (1.0 / tl.sum(powers)))
        else:
            highest, total = exponential_sum(x_row, cols, BLOCK)
            _store_shares(x_row, y_row, cols, highest, total, BLOCK)


@triton.jit
def _backward_kernel(
    dy: tl.tensor,
    y: tl.tensor,
    dx: tl.tensor,
    dy_stride: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    BLOCK: tl.constexpr,
    WHOLE_ROW: tl.constexpr,
) -> None:
    offsets = tl.arange(0, BLOCK)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        dy_row, y_row = row_of(dy, row, dy_stride), row_of(y, row, cols)
        dx_row = row_of(dx, row, cols)
        if WHOLE_ROW:
            shares, incoming = load(y_row, offsets, cols), load(dy_row, offsets, cols)
            store(dx_row, offsets, cols, shares * (incoming - tl.sum(shares * incoming)))
        else:
            mean = _weighted_sum(dy_row, y_row, cols, BLOCK)
            _store_gradient(dy_row, y_row, dx_row, cols, mean, BLOCK)


@triton.jit
def _part_of(piece: tl.tensor, cols: tl.tensor, span: tl.tensor) -> tl.tensor:
    """Its row, its first column and its length."""
    parts = tl.cdiv(cols, span)
    first = piece % parts * span
    return piece // parts, first, tl.minimum(span, cols - first)


@triton.jit(do_not_specialize=["pieces"])
def _forward_parts_kernel(
    x: tl.tensor,
    y: tl.tensor,
    sums: tl.tensor,
    x_stride: tl.tensor,
    cols: tl.tensor,
    pieces: tl.tensor,
    span: tl.tensor,
    BLOCK: tl.constexpr,
    SUMMED: tl.constexpr,
) -> None:
    """`sums` is [2, rows, parts]: each part's maximum, and its sum of exp(x − maximum)."""
    parts, each = tl.cdiv(cols, span), tl.arange(0, _MOST_PARTS)
    for piece in range(tl.program_id(0), pieces, tl.num_programs(0)):
        row, first, length = _part_of(piece, cols, span)
        x_part = row_of(x, row, x_stride) + first
        if SUMMED:
            maxima = load_logits(sums + row * parts, each, parts)
            totals = load(sums + pieces + row * parts, each, parts)
            highest = tl.max(maxima)
            total = tl.sum(totals * tl.exp(maxima - highest))
            _store_shares(x_part, row_of(y, row, cols) + first, length, highest, total, BLOCK)
        else:
            highest, total = exponential_sum(x_part, length, BLOCK)
            tl.store(sums + piece, highest)
            tl.store(sums + pieces + piece, total)


@triton.jit(do_not_specialize=["pieces"])
def _backward_parts_kernel(
    dy: tl.tensor,
    y: tl.tensor,
    dx: tl.tensor,
    sums: tl.tensor,
    dy_stride: tl.tensor,
    cols: tl.tensor,
    pieces: tl.tensor,
    span: tl.tensor,
    BLOCK: tl.constexpr,
    SUMMED: tl.constexpr,
) -> None:
    parts = tl.cdiv(cols, span)
    for piece in range(tl.program_id(0), pieces, tl.num_programs(0)):
        row, first, length = _part_of(piece, cols, span)
        dy_part, y_part = row_of(dy, row, dy_stride) + first, row_of(y, row, cols) + first
        if SUMMED:
            mean = tl.sum(load(sums + row * parts, tl.arange(0, _MOST_PARTS), parts))
            _store_gradient(dy_part, y_part, row_of(dx, row, cols) + first, length, mean, BLOCK)
        else:
            tl.store(sums + piece, _weighted_sum(dy_part, y_part, length, BLOCK))


def softmax(device: Device, x: Tensor) -> Tensor:
    require(device, (x, matrix_shape(x)))
    forward, backward = partial(_forward, device), partial(_backward, device)
    return differentiable(device, forward, backward, dense_rows(x))


def _forward(device: Device, x: Tensor) -> tuple[Tensor, Tensor]:
    y = x.new_empty(x.shape)
    grid, options = row_launch(device, x.shape)
    if options["WHOLE_ROW"] or len(x) >= device.limits["cores"]:
        _forward_kernel[grid](x, y, x.stride(0), *x.shape, **options)
    else:
        _launch_in_parts(device, _forward_parts_kernel, [x, y], options["BLOCK"], sums_each=2)
    return y, y


def _backward(device: Device, dy: Tensor, y: Tensor) -> tuple[Tensor]:
    dy, dx = dense_rows(dy), y.new_empty(y.shape)
    grid, options = row_launch(device, y.shape, tensors_held=2)
    if options["WHOLE_ROW"] or len(y) >= device.limits["cores"]:
        _backward_kernel[grid](dy, y, dx, dy.stride(0), *y.shape, **options)
    else:
        _launch_in_parts(device, _backward_parts_kernel, [dy, y, dx], options["BLOCK"], sums_each=1)
    return (dx,)


def _launch_in_parts(
    device: Device, kernel: Any, tensors: list[Tensor], most_held: int, sums_each: int
) -> None:
    """Only the first of the tensors may have gaps between its rows."""
    (rows, cols), block = tensors[0].shape, min(most_held, _PART_BLOCK)
    span = triton.cdiv(cols, block * _MOST_PARTS.value) * block
    pieces = rows * triton.cdiv(cols, span)
    sums = tensors[0].new_empty(sums_each * pieces, dtype=torch.float32)
    for summed in (False, True):
        kernel[grid_of(device, pieces)](
            *(*tensors, sums, tensors[0].stride(0), cols, pieces, span, block, summed),
            num_warps=warps_for(device, block, _PART_PER_THREAD),
        )
