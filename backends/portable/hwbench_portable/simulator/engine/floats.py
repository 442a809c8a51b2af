"""Converts between number formats as a device does."""

from functools import cache
from typing import Any

import numpy as np
import torch
import triton.language as tl

from hwbench_portable.simulator.engine.blocks import UNSIGNED, Array, Block, Kind, kind_of

# Bits of mantissa, the exponent's bias, and the code of the largest finite number.
_FP8 = {
    "fp8e4nv": (3, 7, 0x7E),
    "fp8e5": (2, 15, 0x7B),
    "fp8e4b8": (3, 8, 0x7F),
    "fp8e5b16": (2, 16, 0x7F),
    "fp8e4b15": (3, 15, 0x7E),
}
# These have one zero, and the other's code is their NaN.
_UNSIGNED_ZERO = ("fp8e4b8", "fp8e5b16")
# From about this many, torch converts float16 several times as fast as NumPy.
_MANY = 2048


def numbers(block: Block) -> Array:
    """Its data in a dtype that NumPy computes with."""
    return widened(block.data, block.kind.name) if block.kind.is_narrow else block.data


def widened(data: Array, name: str) -> Array:
    if name == "fp16":
        if data.size < _MANY or not data.flags.writeable or min(data.strides) < 0:
            return data.astype(np.float32)
        return torch.from_numpy(data).float().numpy()
    if name == "bf16":
        return (data.astype(np.uint32) << 16).view(np.float32)
    return _fp8_values(name)[data]


def converted(values: Array, kind: Kind, towards_zero: bool = False) -> Array:
    """Numbers as `kind` holds them. Floats are rounded to nearest, ties to even."""
    if kind.name in _FP8:
        return _to_fp8(values, kind.name, towards_zero)
    if kind.name == "bf16":
        wide = values.astype(np.float32, copy=False)
        bits = wide.view(np.uint32)
        result = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)
        result[np.isnan(wide)] = 0x7FFF
    elif values.dtype.kind == "f" and kind.storage.kind in "iu":
        return _saturated(values, kind.storage)
    else:
        result = values.astype(kind.storage, copy=False)
    if towards_zero:
        rounded = widened(result, kind.name) if kind.is_narrow else result
        too_far = np.abs(rounded) > np.abs(values)
        return (result.view(UNSIGNED[result.itemsize]) - too_far).view(kind.storage)
    return result


def constant(value: Any, dtype: Any) -> Block:
    kind = kind_of(dtype)
    if dtype.is_floating():
        return Block(kind, converted(np.array([value], np.float64), kind))
    return Block(kind, np.array([int(value) % 2**64], np.uint64).astype(kind.storage))


def scalar(value: bool | int | float) -> Block:
    """A Python number, with the dtype that Triton gives it in a kernel."""
    if isinstance(value, float):
        fits = not 0 < abs(value) < np.inf or 2.0**-126 <= abs(value) <= (2 - 2**-23) * 2.0**127
        return constant(value, tl.float32 if fits else tl.float64)
    if isinstance(value, bool):
        return constant(value, tl.int1)
    if -(2**31) <= value < 2**32:
        return constant(value, tl.int32 if value < 2**31 else tl.uint32)
    return constant(value, tl.int64 if value < 2**63 else tl.uint64)


def _saturated(values: Array, storage: np.dtype[Any]) -> Array:
    """NaN gives zero. A chip converts to 32 bits at least, and then drops the high ones."""
    limits = np.iinfo(storage if storage.itemsize >= 4 else np.dtype(np.int32))
    above, below = values >= float(limits.max + 1), values < limits.min
    result = np.where(above | below | np.isnan(values), 0, values).astype(limits.dtype)
    result[above], result[below] = limits.max, limits.min
    return result.astype(storage, copy=False)


@cache
def _fp8_values(name: str) -> Array:
    mantissa_bits, bias, largest = _FP8[name]
    exponent, mantissa = np.divmod(np.arange(128), 1 << mantissa_bits)
    significand = mantissa / (1 << mantissa_bits) + (exponent > 0)
    positive = significand * 2.0 ** (np.maximum(exponent, 1) - bias)
    if name != "fp8e4b15":
        positive[largest + 1 :] = np.nan
    if name == "fp8e5":
        positive[largest + 1] = np.inf
    values = np.concatenate([positive, -positive]).astype(np.float32)
    if name in _UNSIGNED_ZERO:
        values[0x80] = np.nan
    return values


def _to_fp8(values: Array, name: str, towards_zero: bool) -> Array:
    """What is too large saturates, even infinity, as in Triton and unlike in torch."""
    finite = _fp8_values(name)[: _FP8[name][2] + 1].astype(np.float64)
    size = np.abs(values.astype(np.float64))
    if towards_zero:
        code = np.searchsorted(finite, size, "right") - 1
    else:
        halfway = (finite[1:] + finite[:-1]) / 2
        down, up = np.searchsorted(halfway, size, "left"), np.searchsorted(halfway, size, "right")
        code = np.where(down % 2, up, down)
    negative, nan = np.signbit(values), 0x7F
    if name in _UNSIGNED_ZERO:
        negative, nan = negative & (code != 0), 0x80
    return np.where(np.isnan(size), nan, code + 0x80 * negative).astype(np.uint8)
