"""softmax. A row that fits one block is read once; a longer one takes an online softmax."""

from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from hwbench import Device
from hwbench_portable.autograd import differentiable
from hwbench_portable.operands import dense_rows, matrix_shape, require
from hwbench_portable.triton_kernels.launching import row_launch
from hwbench_portable.triton_kernels.rows import exponential_sum, load, load_logits, row_of, store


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
            for start in range(0, cols, BLOCK):
                powers = tl.exp(load_logits(x_row, start + offsets, cols) - highest)
                store(y_row, start + offsets, cols, powers * (1.0 / total))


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
            products = tl.zeros((BLOCK,), tl.float32)
            for start in range(0, cols, BLOCK):
                products += load(y_row, start + offsets, cols) * load(dy_row, start + offsets, cols)
            mean = tl.sum(products)
            for start in range(0, cols, BLOCK):
                at = start + offsets
                store(dx_row, at, cols, load(y_row, at, cols) * (load(dy_row, at, cols) - mean))


def softmax(device: Device, x: Tensor) -> Tensor:
    require(device, (x, matrix_shape(x)))
    forward, backward = partial(_forward, device), partial(_backward, device)
    return differentiable(device, forward, backward, dense_rows(x))


def _forward(device: Device, x: Tensor) -> tuple[Tensor, Tensor]:
    y = x.new_empty(x.shape)
    grid, options = row_launch(device, x.shape)
    _forward_kernel[grid](x, y, x.stride(0), *x.shape, **options)
    return y, y


def _backward(device: Device, dy: Tensor, y: Tensor) -> tuple[Tensor]:
    dy, dx = dense_rows(dy), y.new_empty(y.shape)
    grid, options = row_launch(device, y.shape, tensors_held=2)
    _backward_kernel[grid](dy, y, dx, dy.stride(0), *y.shape, **options)
    return (dx,)
