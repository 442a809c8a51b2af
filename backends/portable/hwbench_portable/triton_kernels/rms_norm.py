"""rms_norm. A row that fits one block is read once; a longer one, twice."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from hwbench import Device
from hwbench_portable.operands import dense_rows, matrix_shape, require
from hwbench_portable.triton_kernels.launching import differentiable, row_launch
from hwbench_portable.triton_kernels.rows import load, row_of, store

# Each backward program keeps a float32 row of the weight's gradient.
_BACKWARD_PROGRAMS = 256


@triton.jit
def _forward_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    y: tl.tensor,
    x_stride: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    eps: tl.tensor,
    BLOCK: tl.constexpr,
    WHOLE_ROW: tl.constexpr,
) -> None:
    lanes = tl.arange(0, BLOCK)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        x_row, y_row = row_of(x, row, x_stride), row_of(y, row, cols)
        if WHOLE_ROW:
            values = load(x_row, lanes, cols)
            scale = tl.rsqrt(tl.sum(values * values) / cols + eps)
            store(y_row, lanes, cols, values * scale * load(weight, lanes, cols))
        else:
            squares = tl.zeros((BLOCK,), tl.float32)
            for start in range(0, cols, BLOCK):
                values = load(x_row, start + lanes, cols)
                squares += values * values
            scale = tl.rsqrt(tl.sum(squares) / cols + eps)
            for start in range(0, cols, BLOCK):
                at = start + lanes
                store(y_row, at, cols, load(x_row, at, cols) * scale * load(weight, at, cols))


@triton.jit
def _backward_kernel(
    dy: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    dx: tl.tensor,
    partial_dw: tl.tensor,
    dy_stride: tl.tensor,
    x_stride: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    eps: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    lanes = tl.arange(0, BLOCK)
    dw_row = row_of(partial_dw, tl.program_id(0), cols)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        dy_row, x_row = row_of(dy, row, dy_stride), row_of(x, row, x_stride)
        squares = tl.zeros((BLOCK,), tl.float32)
        products = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, cols, BLOCK):
            at = start + lanes
            values = load(x_row, at, cols)
            squares += values * values
            products += values * load(dy_row, at, cols) * load(weight, at, cols)
        scale = tl.rsqrt(tl.sum(squares) / cols + eps)
        projection = tl.sum(products) * scale / cols
        for start in range(0, cols, BLOCK):
            at = start + lanes
            normed, incoming = load(x_row, at, cols) * scale, load(dy_row, at, cols)
            gradient = (incoming * load(weight, at, cols) - normed * projection) * scale
            store(row_of(dx, row, cols), at, cols, gradient)
            so_far = load(dw_row, at, cols)
            # Where a block is shorter than the program, several threads read each of these.
            tl.debug_barrier()
            store(dw_row, at, cols, so_far + incoming * normed)


def rms_norm(device: Device, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    rows, cols = matrix_shape(x)
    require(device, (x, (rows, cols)), (weight, (cols,)))
    forward, backward = (
        partial(_forward, device, float(eps)),
        partial(_backward, device, float(eps)),
    )
    return differentiable(device, forward, backward, dense_rows(x), dense_rows(weight))


def _forward(device: Device, eps: float, x: Tensor, weight: Tensor) -> Tensor:
    y = x.new_empty(x.shape)
    grid, options = row_launch(device, x.shape)
    _forward_kernel[grid](x, weight, y, x.stride(0), *x.shape, eps, **options)
    return y


def _backward(
    device: Device, eps: float, dy: Tensor, x: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor]:
    rows, cols = x.shape
    dy, dx = dense_rows(dy), x.new_empty(x.shape)
    grid, options = row_launch(device, (min(rows, _BACKWARD_PROGRAMS), cols), tensors_held=4)
    del options["WHOLE_ROW"]
    partial_dw = x.new_zeros((*grid, cols), dtype=torch.float32)
    _backward_kernel[grid](
        dy, x, weight, dx, partial_dw, dy.stride(0), x.stride(0), rows, cols, eps, **options
    )
    return dx, partial_dw.sum(0).to(weight.dtype)
