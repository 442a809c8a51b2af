"""The kernels' launchers. Each names its output, and so receives it allocated."""

from typing import Any

import numpy as np

from hwbench import DeviceArray
from hwbench_opencl.device import GROUP, OpenClDevice


def _matrix(array: DeviceArray) -> tuple[Any, ...]:
    """The arguments that MATRIX in kernels.cl stands for. A vector is one row."""
    return array.memory, *map(np.int64, (array.offset, *(0, *array.strides)[-2:]))


def rms_norm(
    device: OpenClDevice, x: DeviceArray, weight: DeviceArray, eps: float, y: DeviceArray
) -> None:
    rows, cols = x.shape
    arrays = (*_matrix(x), *_matrix(weight), *_matrix(y))
    device.launch("rms_norm", x.dtype, rows, *arrays, np.int64(cols), np.float32(eps))


def softmax(device: OpenClDevice, x: DeviceArray, y: DeviceArray) -> None:
    rows, cols = x.shape
    device.launch("softmax", x.dtype, rows, *_matrix(x), *_matrix(y), np.int64(cols))


def matmul(device: OpenClDevice, a: DeviceArray, b: DeviceArray, c: DeviceArray) -> None:
    (m, k), n = a.shape, b.shape[1]
    arrays = (*_matrix(a), *_matrix(b), *_matrix(c))
    device.launch("matmul", a.dtype, -(-m * n // GROUP), *arrays, *map(np.int64, (m, n, k)))
