"""The kernels' launchers. Each names its outputs or gradients, and so receives them allocated."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from hwbench import DeviceArray
from hwbench_opencl.device import GROUP, OpenClDevice


def _matrices(*arrays: DeviceArray) -> Iterator[Any]:
    """The arguments that each MATRIX in kernels.cl stands for. A vector is one row."""
    for array in arrays:
        yield array.memory
        yield from map(np.int64, (array.offset, *(0, *array.strides)[-2:]))


def _transposed(array: DeviceArray) -> DeviceArray:
    return replace(array, shape=array.shape[::-1], strides=array.strides[::-1])


def rms_norm(
    device: OpenClDevice,
    x: DeviceArray,
    weight: DeviceArray,
    eps: float,
    y: DeviceArray,
    saved: dict[str, Any],
) -> None:
    rows, cols = x.shape
    # The backward kernels need each row's scale again.
    scales = saved["scales"] = device.allocate(4 * rows)
    arrays = _matrices(x, weight, y)
    device.launch("rms_norm", x.dtype, rows, *arrays, scales, np.int64(cols), np.float32(eps))


def rms_norm_backward(
    device: OpenClDevice,
    x: DeviceArray,
    weight: DeviceArray,
    saved: dict[str, Any],
    grad_y: DeviceArray,
    grad_x: DeviceArray,
    grad_weight: DeviceArray,
) -> None:
    (rows, cols), scales = map(np.int64, x.shape), saved["scales"]
    arrays = _matrices(x, weight, grad_y, grad_x)
    device.launch("rms_norm_grad_x", x.dtype, x.shape[0], *arrays, scales, cols)
    arrays, groups = _matrices(x, grad_y, grad_weight), -(-x.shape[1] // GROUP)
    device.launch("rms_norm_grad_weight", x.dtype, groups, *arrays, scales, rows, cols)


def softmax(device: OpenClDevice, x: DeviceArray, y: DeviceArray) -> None:
    rows, cols = x.shape
    device.launch("softmax", x.dtype, rows, *_matrices(x, y), np.int64(cols))


def unshifted_softmax(device: OpenClDevice, x: DeviceArray, y: DeviceArray) -> None:
    """It saves a pass, for logits that are known to be small: see known-failures.yaml."""
    rows, cols = x.shape
    device.launch("unshifted_softmax", x.dtype, rows, *_matrices(x, y), np.int64(cols))


def softmax_backward(
    device: OpenClDevice, y: DeviceArray, grad_y: DeviceArray, grad_x: DeviceArray
) -> None:
    rows, cols = y.shape
    device.launch("softmax_grad_x", y.dtype, rows, *_matrices(y, grad_y, grad_x), np.int64(cols))


def matmul(device: OpenClDevice, a: DeviceArray, b: DeviceArray, c: DeviceArray) -> None:
    (m, k), n = a.shape, b.shape[1]
    sizes = map(np.int64, (m, n, k))
    device.launch("matmul", a.dtype, -(-m * n // GROUP), *_matrices(a, b, c), *sizes)


def matmul_backward(
    device: OpenClDevice,
    a: DeviceArray,
    b: DeviceArray,
    grad_c: DeviceArray,
    grad_a: DeviceArray,
    grad_b: DeviceArray,
) -> None:
    matmul(device, grad_c, _transposed(b), grad_a)
    matmul(device, _transposed(a), grad_c, grad_b)
