"""What the launchers of Hopper's kernels share: TMA's tensor maps, scales and counters."""

import ctypes
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hwbench_cuda.device import CudaDevice, driver

TYPES = {torch.float16: "F16", torch.bfloat16: "BF16", torch.float8_e4m3fn: "E4M3"}
ROW_BYTES, WARPGROUP, BAND = 128, 128, 64
MOST_SHARED_BYTES = 227 << 10
MOST_INT32 = 2**31 - 1

_TENSOR_MAP = np.dtype([("opaque", np.uint64, 16)])
_SCALES = np.dtype([("first", np.uint64), ("row_stride", np.int32), ("step_stride", np.int32)])
# Values of the driver's enumerations. Its types of one and of two bytes are 0 and 1.
_NOT_INTERLEAVED, _PROMOTE_128, _FILL_WITH_ZEROS, _SWIZZLES = 0, 2, 0, {64: 2, 128: 3}
_COUNTERS = 1024


class Scaled(NamedTuple):
    values: Tensor
    scales: Tensor | None = None


def int32s(*numbers: int) -> list[np.int32]:
    if max(numbers) > MOST_INT32:
        raise NotImplementedError("its sizes have to be counted in 32 bits")
    return list(map(np.int32, numbers))


def tensor_map(x: Tensor, *box: int) -> np.ndarray:
    """For boxes of this shape, which are swizzled tiles. The last side is 64 or 128 bytes."""
    return _encoded(x.device.index, x.data_ptr(), x.itemsize, x.shape, x.stride(), box)


@lru_cache(maxsize=4096)
def _encoded(
    device_index: int,
    address: int,
    itemsize: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    box: tuple[int, ...],
) -> np.ndarray:
    import cupy

    rank = len(shape)
    # torch leaves any stride on an axis of one.
    steps = [
        stride * itemsize if size > 1 else 16 for size, stride in zip(shape, strides, strict=True)
    ]
    room = np.zeros(2 * _TENSOR_MAP.itemsize, np.uint8)
    encoded = room[-room.ctypes.data % 64 :][: _TENSOR_MAP.itemsize].view(_TENSOR_MAP)
    with torch.cuda.device(device_index):
        # A new thread has no context yet, and the driver makes none.
        cupy.cuda.runtime.setDevice(device_index)
        error = driver().cuTensorMapEncodeTiled(
            *(ctypes.c_void_p(encoded.ctypes.data), itemsize - 1, rank, ctypes.c_void_p(address)),
            (ctypes.c_uint64 * rank)(*shape[::-1]),
            (ctypes.c_uint64 * rank)(*steps[-2::-1]),
            (ctypes.c_uint32 * rank)(*box[::-1]),
            (ctypes.c_uint32 * rank)(*[1] * rank),
            *(_NOT_INTERLEAVED, _SWIZZLES[box[-1] * itemsize], _PROMOTE_128, _FILL_WITH_ZEROS),
        )
    if error:
        raise NotImplementedError(
            f"TMA does not take {list(shape)} with strides {list(strides)} (CUDA error {error})"
        )
    return encoded


def scales_of(scales: Tensor | None) -> np.ndarray:
    """The `Scales` of scales.cuh."""
    if scales is None:
        return np.zeros(1, _SCALES)
    sides = zip(scales.shape, scales.stride(), strict=True)
    strides = int32s(*(stride * (size > 1) for size, stride in sides))
    return np.array([(scales.data_ptr(), *strides)], _SCALES)


def counters(device: CudaDevice) -> Tensor:
    """Zeros, which a kernel must leave as zeros. Keeping them saves the launch that clears them.

    Streams run side by side, so each has its own. A graph may be replayed on any, so a call that is
    captured clears some of its own.
    """
    if torch.cuda.is_current_stream_capturing():
        return _counters_of.__wrapped__(device.index, 0)
    return _counters_of(device.index, torch.cuda.current_stream(device.index).cuda_stream)


@cache
def _counters_of(index: int, stream: int) -> Tensor:
    return torch.zeros(_COUNTERS, dtype=torch.int32, device=torch.device("cuda", index))
