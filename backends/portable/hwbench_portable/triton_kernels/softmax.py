"""softmax. A row that fits one block is read once; a longer one keeps a running maximum."""

from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from hwbench import Device
from hwbench_portable.operands import dense_rows, matrix_shape, require
from hwbench_portable.triton_kernels.launching import differentiable, row_launch
from hwbench_portable.triton_kernels.rows import load, row_of, store


@triton.jit
def _load_logits(row: tl.tensor, columns: tl.tensor, cols: tl.tensor) -> tl.tensor:
    return tl.load(row + columns, mask=columns < cols, other=float("-inf")).to(tl.float32)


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
    lanes = tl.arange(0, BLOCK)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        x_row, y_row = row_of(x, row, x_stride), row_of(y, row, cols)
        if WHOLE_ROW:
            logits = _load_logits(x_row, lanes, cols)
            powers = tl.exp(logits - tl.max(logits))
            store(y_row, lanes, cols, powers * (1.0 / tl.sum(powers)))
        else:
            # The lowest finite float32: from -inf, a first block of -inf would give inf - inf.
            highest = tl.full((), -3.4028234663852886e38, tl.float32)
            total = tl.full((), 0.0, tl.float32)
            for start in range(0, cols, BLOCK):
                logits = _load_logits(x_row, start + lanes, cols)
                raised = tl.maximum(highest, tl.max(logits))
                total = total * tl.exp(highest - raised) + tl.sum(tl.exp(logits - raised))
                highest = raised
            for start in range(0, cols, BLOCK):
                powers = tl.exp(_load_logits(x_row, start + lanes, cols) - highest)
                store(y_row, start + lanes, cols, powers * (1.0 / total))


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
    lanes = tl.arange(0, BLOCK)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        dy_row, y_row = row_of(dy, row, dy_stride), row_of(y, row, cols)
        dx_row = row_of(dx, row, cols)
        if WHOLE_ROW:
            shares, incoming = load(y_row, lanes, cols), load(dy_row, lanes, cols)
            store(dx_row, lanes, cols, shares * (incoming - tl.sum(shares * incoming)))
        else:
            products = tl.zeros((BLOCK,), tl.float32)
            for start in range(0, cols, BLOCK):
                products += load(y_row, start + lanes, cols) * load(dy_row, start + lanes, cols)
            mean = tl.sum(products)
            for start in range(0, cols, BLOCK):
                at = start + lanes
                store(dx_row, at, cols, load(y_row, at, cols) * (load(dy_row, at, cols) - mean))


def softmax(device: Device, x: Tensor) -> Tensor:
    require(device, (x, matrix_shape(x)))
    forward, backward = partial(_forward, device), partial(_backward, device)
    return differentiable(device, forward, backward, dense_rows(x), keeps_output=True)


def _forward(device: Device, x: Tensor) -> Tensor:
    y = x.new_empty(x.shape)
    grid, options = row_launch(device, x.shape)
    _forward_kernel[grid](x, y, x.stride(0), *x.shape, **options)
    return y


def _backward(device: Device, dy: Tensor, y: Tensor) -> tuple[Tensor]:
    dy, dx = dense_rows(dy), y.new_empty(y.shape)
    grid, options = row_launch(device, y.shape, tensors_held=2)
    _backward_kernel[grid](dy, y, dx, dy.stride(0), *y.shape, **options)
    return (dx,)
